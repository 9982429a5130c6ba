"""Dead letters, traces and jobs on the page."""

import json
import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from duto.brokers import open_broker
from duto.model import history
from duto.model.envelope import MIB, pack
from duto.model.jobs import group_of
from duto.model.plan import FilterSpec
from duto.model.records import Entry
from tests.brokers.conformance.holder import Holder
from tests.brokers.transports import test_msmq
from tests.dashboard.seeding import MARKUP, answer, bury, record
from tests.project import Project

host, mono = test_msmq.host, test_msmq.mono

SEED = """
import os, sys
sys.path.insert(0, sys.argv[1])
from tests.dashboard.seeding import bury
from tests.project import Project

project = Project(None, os.environ["DUTO_URL"])
project.send("in", ["mend me", "drop me", "again"])
bury(project, "in", ["broken"] * 3)
"""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")


def test_every_dead_letter_can_be_reached_and_an_action_is_on_what_was_shown(project, visit):
    large = "long " * 20_000
    project.send("in", [*({"order": n} for n in range(1999)), large])
    errors = ["HTTPError: 404 Client Error: Not Found"] * 1900 + ["HTTPError: 503"] * 30
    errors += [f"KeyError: '{'k' * n}'" for n in range(1, 51)] + [
        f"{'x' * n}" for n in range(1, 21)
    ]
    bury(project, "in", errors)
    page = visit(project, "dead")
    groups = page.locator(".group")
    expect(page.locator("main")).to_contain_text("2,000 dead letters in 72 groups.")
    expect(groups).to_have_count(50)
    other_tab = page.context.browser.new_page()
    other_tab.goto(page.url)

    button(groups.first, "Show more").click()
    button(groups.first, "Last").click()
    expect(groups.first.locator(".preview").last).to_have_text('{"order":1899}')
    button(page.get_by_label("Pages of groups"), "Next").click()
    expect(groups).to_have_count(22)
    groups.last.locator("summary").click()
    expect(groups.last).to_contain_text("This is only the start")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the body").click()
    assert download.value.path().read_text() == large

    search(page, '"order": 189')
    expect(page.locator("main")).to_contain_text("11 matching letters in 1 group.")
    assert "Delete 11 dead letters" in answer(page, button(page, "Delete matches"), accept=True)
    expect(page.get_by_role("heading", name="No dead letter matches")).to_be_visible()

    search(page, "")
    expect(groups.first.locator(".badge")).to_have_text("1,889")
    button(groups.first, "Retry group").dblclick(delay=150)
    expect(groups.first.locator("h3")).to_have_text("HTTPError: 503")
    expect(button(groups.first, "Retry group")).to_be_enabled()
    assert project.app.status().pipes["in"].dead == 100
    expect(other_tab.locator("main")).to_contain_text("100 dead letters in 71 groups.")
    other_tab.close()

    # One more dies of the same error while the question is open.
    def die_meanwhile(question):
        bury(project, "in", ["HTTPError: 503"])
        question.accept()

    page.once("dialog", die_meanwhile)
    button(groups.first, "Delete group").click()
    expect(page.locator("#toast")).to_have_text("Deleted 30 dead letters.")
    assert project.app.status().pipes["in"].dead == 71


def test_a_failed_part_is_found_and_corrected_or_deleted_with_a_warning(project, visit):
    project.write("""
        @app.filter("in", to="parts", workers=1)
        def split(size):
            yield from ({"n": n} for n in range(size - 1))
            yield {"n": "last"}

        @app.filter("parts", to="done", attempts=1, workers=1)
        def work(part):
            return part["n"] + 1

        @app.join("done", of="in", to="out", workers=1)
        def total(numbers):
            return [len(numbers), numbers[-1]]
    """)
    large, small = project.app.pipe("in").send(600), project.app.pipe("in").send(2)
    project.drain(code=3)
    page = visit(project)
    page.locator("[data-label='Open groups'] a").click()
    page.get_by_role("row", name=large).get_by_role("link", name="1 missing").click()
    pages = page.get_by_label("Pages of hops")
    expect(page.locator("li.hop.dead")).to_contain_text("TypeError")
    button(pages, "Next").click()
    expect(pages).to_contain_text("of 601 hops")
    expect(button(pages, "Next")).to_be_disabled()
    expect(page.locator("li.hop.dead")).to_contain_text("TypeError")

    page.locator(".whereabouts").get_by_role("link", name="parts").click()
    button(page, "Edit").click()
    page.get_by_label("Corrected body").fill('{"n": ')
    button(page, "Retry with this body").click()
    expect(page.locator("#toast")).to_contain_text("is not JSON")
    page.get_by_label("Corrected body").fill('{"n": 999}')
    button(page, "Retry with this body").click()
    expect(page.get_by_role("heading", name="No dead letter matches")).to_be_visible()

    page.goto(page.url.split("#")[0] + "#/groups/total")
    page.get_by_role("row", name=small).get_by_role("link", name="TypeError").click()
    question = answer(page, button(page, "Delete"), accept=True)
    assert "other parts of the same split are then discarded" in question
    page.get_by_role("link", name="Trace", exact=True).click()
    search(page, small)
    expect(page.locator(".whereabouts li")).to_have_text(
        [re.compile("was deleted from the dead letters of parts"), re.compile("was discarded")]
    )

    # A trace that is kept open follows what happens.
    search(page, large)
    expect(page.locator(".edits pre")).to_have_text('{"n":"last"}')
    project.drain()
    expect(page.locator(".whereabouts")).to_contain_text("waits in out")
    project.assert_once("out", [[600, 1000]])
    expect(page.locator(".whereabouts")).to_contain_text("was received")

    page.get_by_role("link", name="Runs").click()
    expect(page.get_by_label("Runs").get_by_role("row").last).to_contain_text(
        re.compile(r"\d{4}, \d\d:\d\d.*work: 600 done, 0 retried, 2 dead")
    )


def test_jobs_keys_and_messages_that_have_had_no_hop(project, visit):
    pipe = project.app.pipe("in")
    record(project.app, [FilterSpec(name="work", pipe="in")])
    job, expired = pipe.submit("first"), project.app.pipe("old").send("done long ago")
    pipe.send_many(range(25_000))
    deep, delayed = pipe.send("deep", key=MARKUP), pipe.send("later", delay=3600)
    purged = pipe.send("unwanted")
    assert pipe.purge([purged]) == 1

    with closing(open_broker(project.url)) as store:
        runner = Holder(store, seconds=600)
        runner.claim(1)
        step = history.Step(expired, 0.0, 0.1, [])
        hop = pack([history.StepBatch("old", "ancient", 1.0, True, False, [step])])
        runner.finish(runner.claim(1, "old"), pipe="old")
        runner.exchange(
            jobs={group_of(job.id): json.dumps([3, 8])},
            entries=[Entry(history.JOURNAL, hop, 600, MIB)],
        )
        page = visit(project, "trace")
        for id, words in (
            (deep, "waits in in"),
            (delayed, "is delayed in in"),
            (job.id, "is in flight"),
            (purged, "was purged from in"),
            ("typo", "Check the id"),
            (expired, "ancient"),
        ):
            search(page, id)
            expect(page.locator(".view")).to_contain_text(words)
        runner.exchange(entries=[Entry(history.JOURNAL, pack([]), 0.001, MIB)])
        expect(page.locator(".view")).to_contain_text("its history was lost, has expired")

    page.get_by_role("link", name="Pipeline").click()
    page.get_by_role("link", name="Busiest keys").click()
    expect(page.locator("tbody th")).to_have_text(MARKUP)
    expect(page.locator(".view")).to_contain_text("25,001 ready messages, of which 25,000 have no")

    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("row", name=job.id)).to_contain_text("3 of 8")
    assert json.loads(project.duto("job", "--json").stdout)["id"] == job.id
    assert job.id in answer(page, button(page, "Cancel"), accept=True)
    expect(page.get_by_role("row", name=job.id)).to_contain_text("cancelled")
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize("name", ["rabbitmq", "azure", "msmq"])
def test_dead_letters_of_a_plain_queue(name, request, servers, tmp_path, visit):
    if name == "msmq":
        url = f"msmq://{request.getfixturevalue('host')}"
    else:
        url = servers.shared(name).new_url()
    with Project(tmp_path, url) as project:
        project.python("-c", SEED, test_msmq.ROOT)  # .NET must not load in this process.
        page = visit(project, "dead", "--pipe", "in")
        expect(page.locator(".preview")).to_have_count(3)

        page.get_by_text("mend me").click()
        button(page, "Edit").click()
        page.get_by_label("Corrected body").fill("mended")
        button(page, "Retry with this body").click()
        expect(page.locator(".preview")).to_have_count(2)
        page.get_by_text("drop me").click()
        answer(page, button(page, "Delete"), accept=True)
        expect(page.locator(".preview")).to_have_text(["again"])
        button(page, "Retry all").click()
        expect(page.get_by_role("heading", name="No dead letters")).to_be_visible()
        waiting = project.duto("receive", "in", "--peek").stdout
        assert sorted(waiting.split()) == ["again", "mended"]
