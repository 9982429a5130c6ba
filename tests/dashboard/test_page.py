"""The page, in Chromium, against real pipelines."""

import itertools
import json
import re
import time

import pytest
from playwright.sync_api import expect

import duto
from duto.control.holds import change_hold
from duto.control.sources import begin_schedules
from duto.model.holds import Hold
from duto.model.plan import FilterSpec
from duto.model.schedules import Schedule
from duto.model.sources import SourceSpec
from tests.dashboard.seeding import MARKUP, answer, card, record
from tests.project import eventually

OVERFLOWING = "all => all.filter(n => n.scrollWidth > n.clientWidth + 1).length"
BEHIND_A_NODE = """paths => paths.filter(path => {
    const nodes = [...path.closest(".graph").querySelectorAll(".node")];
    return Array.from({length: 50}, (_, i) => path.getPointAtLength(path.getTotalLength() * i / 50))
        .some(({x, y}) => nodes.some(n => x > n.offsetLeft + 8 && y > n.offsetTop + 8
            && x < n.offsetLeft + n.offsetWidth - 8 && y < n.offsetTop + n.offsetHeight - 8));
}).length"""


def test_the_constraint_is_marked_and_can_be_tuned(project, reach, new_page):
    project.write("""
        @app.filter("in", to="middle", workers=1)
        def quick(n):
            return n

        @app.filter("middle", to="out", workers=1)
        def slow(n):
            time.sleep(0.05)
            return n

        @app.filter("other")
        def unused(n):
            pass
    """)
    project.send("in", range(6000))
    page = new_page()
    runner = project.start("--dashboard", "0", "--only", "quick", "--only", "slow")
    page.goto(str(reach(runner).base_url))

    expect(card(page, "slow").locator(".badge")).to_have_text("constraint")
    expect(page.locator(".filter.constraint")).to_have_count(1)
    expect(page.locator(".verdict h2")).to_contain_text("slow is the constraint")
    expect(page.locator(".pipe.loaded", has_text="middle")).to_contain_text(re.compile(r"\d,\d{3}"))
    expect(page.locator("figure path.line.limit")).to_have_count(4)

    card(page, "slow").press("Enter")
    page.get_by_role("slider").fill("3")
    expect(page.locator("output")).to_contain_text("With slow=3: expect")
    # One that cannot be answered leaves the others standing.
    card(page, "unused").click()
    page.get_by_role("slider").fill("2")
    expect(page.locator("output")).to_contain_text(re.compile("With slow=3: .*unused did not run"))
    card(page, "slow").click()

    # What is typed, and the focus, outlast the updates.
    workers = page.get_by_label("Workers per runner")
    expect(workers).to_have_attribute("placeholder", "1, fixed")
    workers.fill("2")
    processed = page.get_by_role("row", name="slow").get_by_role("cell").nth(8)
    expect(processed).not_to_have_text(processed.inner_text())
    page.keyboard.press("Enter")
    expect(card(page, "slow")).to_contain_text("2 workers")

    # A what-if that was left open is asked again.
    asked = []
    page.on("request", lambda request: "what-if" in request.url and asked.append(request))
    page.wait_for_event("request", lambda _: len(asked) > 1)

    page.get_by_role("link", name="See where it spends its time").click()
    expect(page.locator("tbody tr").first).to_contain_text("time.sleep(0.05)")
    page.get_by_role("link", name="Runs").click()
    expect(page.get_by_role("row", name=str(runner.pid)).first).to_contain_text("slow: 2")
    assert json.loads(project.duto("runners", "--json").stdout)["pid"] == runner.pid
    page.get_by_role("link", name="Pipeline").click()

    card(page, "slow").click()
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

    delete = page.get_by_role("button", name="Delete group")
    assert "Delete 3 dead letters" in answer(page, delete, accept=False)
    assert project.app.status().pipes["in"].dead == 3
    answer(page, delete, accept=True)
    expect(page.get_by_role("heading", name="No dead letters")).to_be_visible()
    assert project.app.status().pipes["in"].dead == 0

    page.get_by_role("link", name="Trace").click()
    page.get_by_role("searchbox").fill(sent)
    page.keyboard.press("Enter")
    expect(page.locator("li.hop")).to_have_class(["hop dead", "hop done"])
    expect(page.locator(".hop .error")).to_have_text(f"ValueError: {MARKUP}")
    expect(page.locator(".whereabouts")).to_contain_text("waits in out")
    assert page.evaluate("window.ran") is None


def test_thirty_filters_and_their_names_fit_any_width(project, visit):
    branches = tuple(f"b{n}" for n in range(6))
    outputs = {f"p{n}": (f"p{n + 1}",) for n in range(24)} | dict.fromkeys(branches, ("p4",))
    outputs |= {"p3": branches, "p18": ("p19", "p15", "p18")}
    record(
        project.app, [FilterSpec(name=f"reads_{p}" * 3, pipe=p, to=to) for p, to in outputs.items()]
    )
    record(
        duto.Pipeline(name="billing", url=project.url), [FilterSpec(name="constructor", pipe="q")]
    )
    page = visit(project, has_touch=True)

    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        expect(page.locator(".filter")).to_have_count(31)
        assert sorted(page.locator(".pipeline .label").all_inner_texts()) == ["billing", "default"]
        expect(page.locator(".verdict .label")).to_have_text(["billing", "default"])
        boxes = page.locator(".node").evaluate_all("all => all.map(n => n.getBoundingClientRect())")
        for a, b in itertools.combinations(boxes, 2):
            is_beside = a["right"] <= b["left"] or b["right"] <= a["left"]
            assert is_beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
        assert not page.locator(".node strong, .pipe span, table").evaluate_all(OVERFLOWING)
        assert not page.locator(".graph path").evaluate_all(BEHIND_A_NODE)
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    assert not page.locator("section.scrolls").evaluate_all(OVERFLOWING)

    (tapped := card(page, "reads_p9" * 3)).evaluate("n => n.scrollIntoView({block: 'center'})")
    before = page.evaluate("scrollY")
    tapped.tap()
    expect(page.get_by_label(f"Controls of {'reads_p9' * 3}")).to_be_in_viewport()
    assert page.evaluate("scrollY") == before


def test_a_hold_can_be_probed_and_a_source_ticked(project, visit):
    nightly = FilterSpec(name="poll", pipe="source.poll", source=SourceSpec(Schedule(every=3600)))
    record(project.app, specs := [FilterSpec(name="call", pipe="in"), nightly])
    project.app._locator.call(lambda broker: begin_schedules(broker, specs, time.time() + 3600))
    hold = Hold(cause="outage", error=MARKUP, since=time.time(), until=time.time() + 3600)
    project.app._locator.call(lambda broker: change_hold(broker, "in", lambda _: hold))
    page = visit(project)

    expect(card(page, "call").locator(".badge")).to_have_text("held")
    expect(page.locator(".hold .error")).to_have_text(MARKUP)
    page.get_by_role("button", name="Probe now").click()
    eventually(lambda: project.app.status().filters["call"].hold.until.timestamp() <= time.time())

    next_tick = page.locator("[data-label='Next tick']")
    expect(next_tick).to_have_text(re.compile(r"^\d+ \w+ \d{4}, [\d:]+, but it has no worker now"))
    page.get_by_role("button", name="Tick now").click()
    expect(page.locator(".pipe", has_text="source.poll").locator("b")).to_have_text("1")
    reset = page.get_by_role("button", name="Reset cursor")
    assert "may send everything again" in answer(page, reset, accept=True)
    expect(page.locator("#toast")).to_contain_text("poll starts afresh")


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
