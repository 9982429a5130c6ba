"""The page, in Chromium, against real pipelines."""

import itertools
import re
import time

import pytest
from playwright.sync_api import expect

from duto.control.catalog import Catalog
from duto.control.holds import change_hold
from duto.model.holds import Hold
from duto.model.plan import FilterSpec
from tests.project import eventually

MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"


def card(page, name):
    return page.locator(".filter").filter(has=page.get_by_text(name, exact=True))


def record(project, specs):
    """Leave the records of a runner, without the cost of its workers."""
    locator = project.app._locator
    locator.call(lambda broker: Catalog(broker).publish(locator.plan(specs), set()))


def test_the_constraint_is_marked_and_can_be_tuned(project, reach, new_page):
    project.write("""
        @app.filter("in", to="middle", workers=1)
        def quick(n):
            return n

        @app.filter("middle", to="out", workers=1)
        def slow(n):
            time.sleep(0.05)
            return n
    """)
    project.send("in", range(6000))
    page = new_page()
    page.goto(str(reach(project.start("--dashboard", "0")).base_url))

    expect(card(page, "slow").locator(".badge")).to_have_text("constraint")
    expect(page.locator(".filter.constraint")).to_have_count(1)
    expect(page.locator(".verdict h2")).to_contain_text("slow is the constraint")
    expect(page.locator(".pipe.loaded", has_text="middle")).to_contain_text(re.compile(r"\d,\d{3}"))
    expect(page.locator("figure path.line.limit")).to_have_count(4)

    card(page, "slow").press("Enter")
    page.get_by_role("slider").fill("3")
    expect(page.locator("output")).to_contain_text("With slow=3: expect about")

    # What is typed, and the focus, outlast the updates.
    workers = page.get_by_label("Workers per runner")
    workers.fill("2")
    processed = page.get_by_role("row", name="slow").get_by_role("cell").nth(8)
    expect(processed).not_to_have_text(processed.inner_text())
    page.keyboard.press("Enter")
    expect(card(page, "slow")).to_contain_text("2 workers")

    page.get_by_role("button", name="Pause", exact=True).click()
    expect(card(page, "slow").locator(".badge")).to_have_text("paused")
    assert project.app.status().filters["slow"].paused


def test_dead_letters_stay_text_and_are_retried_traced_and_deleted(project, reach, new_page):
    project.write("""
        @app.filter("in", to="out", attempts=1, name="<b>check</b>")
        def check(text):
            if text.startswith("order"):
                raise duto.Reject(f"no customer for {text}")
            if not Path("mended").exists():
                raise ValueError(text)
            return text
    """)
    sent = project.app.pipe("in").send(MARKUP, key=MARKUP, headers={MARKUP: MARKUP})
    project.send("in", ["order 1", "order 22", "order 333"])
    page = new_page()
    page.goto(str(reach(project.start("--dashboard", "0")).base_url))
    expect(card(page, "<b>check</b>")).to_be_visible()

    page.get_by_role("link", name="4 dead", exact=True).click()
    expect(page.locator(".group h3")).to_have_text(
        [re.compile("no customer for order …$"), f"ValueError: {MARKUP}"]
    )
    page.get_by_text(sent).click()
    expect(page.locator("pre")).to_have_text(
        [MARKUP, MARKUP, f"{MARKUP}: {MARKUP}", re.compile(r"raise ValueError\(text\)")]
    )
    expect(page.locator("main script, main img")).to_have_count(0)

    project.touch("mended")
    page.get_by_role("button", name="Retry", exact=True).click()
    assert eventually(lambda: project.bodies("out")) == [MARKUP]
    expect(page.locator(".group")).to_have_count(1)

    page.once("dialog", lambda question: question.dismiss())
    page.get_by_role("button", name="Delete group").click()
    assert project.app.status().pipes["in"].dead == 3
    page.once("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Delete group").click()
    expect(page.get_by_role("heading", name="No dead letters")).to_be_visible()
    assert project.app.status().pipes["in"].dead == 0

    page.get_by_role("link", name="Trace").click()
    page.get_by_role("searchbox").fill(sent)
    page.keyboard.press("Enter")
    expect(page.locator("li.hop")).to_have_class(["hop dead", "hop done"])
    expect(page.locator(".hop .error")).to_have_text(f"ValueError: {MARKUP}")
    expect(page.locator(".whereabouts")).to_contain_text("waits in out")
    assert page.evaluate("window.ran") is None


def test_thirty_filters_fit_any_width_behind_a_token(project, reach, new_page, monkeypatch):
    branches = tuple(f"b{n}" for n in range(6))
    outputs = {f"p{n}": (f"p{n + 1}",) for n in range(24)} | dict.fromkeys(branches, ("p4",))
    outputs |= {"p3": branches, "p18": ("p19", "p15", "p18")}
    record(project, [FilterSpec(name=f"reads_{p}" * 3, pipe=p, to=to) for p, to in outputs.items()])
    monkeypatch.setenv("DUTO_DASHBOARD_TOKEN", "sésame")
    dashboard = project.spawn("dashboard", "0")
    page = new_page(http_credentials={"username": "anyone", "password": "sésame"})

    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(str(reach(dashboard).base_url))
        expect(page.locator(".filter")).to_have_count(30)
        boxes = page.locator(".node").evaluate_all("all => all.map(n => n.getBoundingClientRect())")
        assert all(box["width"] >= 130 and 0 < box["left"] < box["right"] < width for box in boxes)
        for a, b in itertools.combinations(boxes, 2):
            is_beside = a["right"] <= b["left"] or b["right"] <= a["left"]
            assert is_beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    dashboard.stop()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(page.locator(".filter")).to_have_count(30)


def test_a_hold_is_shown_and_can_be_probed(project, reach, new_page):
    record(project, [FilterSpec(name="call", pipe="in", to=())])
    hold = Hold(cause="outage", error=MARKUP, since=time.time(), until=time.time() + 3600)
    project.app._locator.call(lambda broker: change_hold(broker, "in", lambda _: hold))
    page = new_page()
    page.goto(str(reach(project.spawn("dashboard", "0")).base_url))

    expect(card(page, "call").locator(".badge")).to_have_text("held")
    expect(page.locator(".hold .error")).to_have_text(MARKUP)
    page.get_by_role("button", name="Probe now").click()
    eventually(lambda: project.app.status().filters["call"].hold.until.timestamp() <= time.time())


@pytest.fixture
def url(servers):
    return servers.shared("azure").new_url()


def test_a_plain_queue_says_what_is_missing_and_shows_the_rest(anywhere, reach, new_page):
    anywhere.write("""
        @app.filter("in", to="out")
        def check(text):
            if text == "bad":
                raise duto.Reject("not wanted")
            return text
    """)
    anywhere.send("in", ["good", "bad"])
    client, page = reach(anywhere.start("--dashboard", "0")), new_page()
    page.goto(str(client.base_url))

    expect(page.locator(".verdict")).to_contain_text("keeps no measurements")
    expect(card(page, "check")).to_be_visible()
    expect(page.locator(".pipe", has_text="out").locator("b")).to_have_text("1")
    page.get_by_role("link", name="1 dead", exact=True).click()
    expect(page.locator(".group h3")).to_contain_text("not wanted")
    page.get_by_role("link", name="Trace").click()
    expect(page.locator("main")).to_contain_text("keeps no history")

    assert client.get("/healthz").status_code == 200
    metrics = client.get("/metrics").text
    assert 'duto_pipe_messages{pipe="out",state="ready"} 1.0' in metrics
    assert "duto_filter_workers" not in metrics
