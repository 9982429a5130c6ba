"""Sharing answers, charting samples and grouping errors."""

import asyncio
import itertools
import threading
from contextlib import closing

import pytest

from duto.brokers import open_broker
from duto.constraint.samples import JOURNAL, FilterSample, Sample, bucket
from duto.control.dead import Choice
from duto.control.error_kinds import kind_of
from duto.control.series import STEP_SECONDS, STEPS, Point, Timeline
from duto.dashboard import pacing, searches
from duto.dashboard.source import Source
from duto.errors import BrokerUnavailable, UsageError
from duto.model.envelope import MIB, pack
from duto.model.records import Claim, Death, Entry, Lease, Round, Settlement, deliveries


def test_viewers_share_an_answer_until_a_change(monkeypatch):
    monkeypatch.setattr(pacing, "LEAST_SECONDS", 600)

    async def scenario():
        answers, query = pacing.Answers(60, most_seconds=600), itertools.count().__next__
        assert await asyncio.gather(*(answers.get("a", query) for _ in range(20))) == [0] * 20
        assert await answers.get("a", query) == 0
        answers.forget()
        assert await answers.get("a", query) == 1

    asyncio.run(scenario())


def test_a_query_rests_in_proportion_to_its_cost(monkeypatch):
    monkeypatch.setattr(pacing, "LEAST_SECONDS", 0)
    monkeypatch.setattr(pacing, "SHARE_OF_TIME", 1e-12)

    async def scenario(most_seconds):
        answers, query = pacing.Answers(60, most_seconds), itertools.count().__next__
        return [await answers.get("a", query) for _ in range(2)]

    assert asyncio.run(scenario(most_seconds=600)) == [0, 0]
    assert asyncio.run(scenario(most_seconds=0)) == [0, 1]


def test_a_query_that_hangs_is_not_started_again():
    started, release = [], threading.Event()

    def hang():
        started.append(True)
        release.wait()

    async def scenario():
        answers = pacing.Answers(0.05)
        for _ in range(3):
            with pytest.raises(BrokerUnavailable, match="has not answered"):
                await answers.get("a", hang)
            answers.forget()

    asyncio.run(scenario())
    release.set()
    assert len(started) <= 1


def test_a_long_search_gives_what_it_has_and_goes_on(monkeypatch):
    monkeypatch.setattr(searches, "ABANDONED_SECONDS", 600)
    monkeypatch.setattr(searches, "WAIT_SECONDS", 0.01)
    started, release = [], threading.Event()

    def steps():
        started.append(True)
        yield "some"
        release.wait()
        yield "all"

    async def scenario():
        shared = searches.Searches()
        while (found := await shared.get("a", steps))[0] is None:
            pass
        assert found == await shared.get("a", steps) == ("some", False)
        release.set()
        while not (found := await shared.get("a", steps))[1]:
            pass
        assert (found, len(started)) == (("all", True), 1)

    asyncio.run(scenario())


def test_a_timeline_adds_up_runners_and_follows_the_journal(project):
    rounds, timeline = itertools.count(1), Timeline()

    def write(runner, at, consumed):
        part = FilterSample(
            consumed=consumed, backlog=at, claimed=2, waited=3, took={bucket(0.25): consumed}
        )
        machine = dict.fromkeys(["budget", "cores", "idle_cpu", "runner_cpu", "spare_bytes"], 1)
        sample = Sample(runner=runner, host="", at=at, seconds=1, filters={"in": part}, **machine)
        entries = [Entry(JOURNAL, pack(sample), 3600, MIB)]
        store.exchange(Round(lease=Lease("test", 600), number=next(rounds), entries=entries))

    with closing(open_broker(project.url)) as store:
        assert timeline.read(store).times == []
        write("a", 0, consumed=10)
        write("b", 0, consumed=5)
        assert timeline.read(store).pipes == {"in": [Point(rate=15, depth=0, wait=1.5, p95=0.25)]}
        write("a", 1, consumed=20)
        write("a", 2 * STEP_SECONDS, consumed=1)
        assert [point and point.rate for point in timeline.read(store).pipes["in"]] == [20, None, 1]
        write("a", STEPS * STEP_SECONDS, consumed=1)
        assert timeline.read(store).times[0] == 2 * STEP_SECONDS
        assert timeline.read(store) == Timeline().read(store)


def test_dead_letters_are_read_and_settled_by_group_on_any_broker(anywhere):
    anywhere.send("in", [{"n": 1}, b"\xff\x00", "three"])
    with closing(open_broker(anywhere.url)) as broker:
        lease, rounds, claimed = Lease("test", 600), itertools.count(1), []
        while len(claimed) < 3:
            reply = broker.exchange(
                Round(lease=lease, number=next(rounds), claims=[Claim("in", 3)])
            )
            claimed += deliveries(reply.claimed.get("in", []))
        errors = ["bad 1", "bad 2", "odd"]
        deaths = Settlement(dead=list(map(Death, claimed, errors)))
        broker.exchange(Round(lease=lease, number=next(rounds), settled={"in": deaths}, last=True))

    async def scenario():
        source = Source(anywhere.url, ["in"])
        await source.check_health()
        while not (summary := await source.dead_letters("in")).is_complete:
            pass
        groups = summary.groups
        assert [(group.title, group.count) for group in groups] == [("bad …", 2), ("odd", 1)]
        ids = [letter.id for group in groups for letter in group.letters]
        bodies = {(await source.dead_letter("in", id)).body for id in ids}
        assert bodies == {'{\n  "n": 1\n}', r"2 bytes: b'\xff\x00'", "three"}
        assert await source.settle_dead("delete", "in", Choice(kind="no such error")) == 0
        with pytest.raises(UsageError, match="Nothing was done"):
            await source.settle_dead("delete", "in", Choice(), most=2)
        assert await source.settle_dead("retry", "in", Choice(kind=groups[0].kind)) == 2
        pipes = (await source.overview()).status.pipes
        assert {name: (pipe.ready, pipe.dead) for name, pipe in pipes.items()} == {"in": (2, 1)}

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("one", "other", "are_alike"),
    [
        ("KeyError: 'ana'", "KeyError: 'bo'", False),
        ("KeyError: 'order 17'", "KeyError: 'order 404'", True),
        ("KeyError: 404", "KeyError: 17", True),
        ("no user 'ana'", "no user 'bo'", True),
        ("order 404 is late", "order 503 is late", True),
        ("ClientResponseError: 404, message=''", "ClientResponseError: 503, message=''", False),
        ("bad '404 Not Found' for 'a'", "bad '410 Gone' for 'a'", False),
        ("status_code=503 for order 404", "status_code=503 for order 7", True),
        ("the server returned 404", "the server returned 503", False),
        ("order 7 is late", "order 1234 is late", True),
        ("no job 3f2a9c1e-77", "no job ab12cd34-01", True),
        ("KeyError: 'a'", "ValueError: 'a'", False),
        ("HTTP 404 from the shop", "HTTP 503 from the shop", False),
        ("can't read, won't try", "can't write, won't try", False),
    ],
)
def test_errors_are_grouped_without_their_particulars(one, other, are_alike):
    assert (kind_of(one) == kind_of(other)) is are_alike
