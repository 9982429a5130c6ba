"""Pipes from Python."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import duto
from duto.model.envelope import MAX_BODY_BYTES


@pytest.fixture
def pipe(project):
    return project.app.pipe("p")


def test_bodies_come_back_as_they_went(anywhere):
    bodies = ["Дмитрий\n\0", "", b"\xff", b"", None, 2**70, 1.5, ["a", {"b": None}], "null", True]
    anywhere.send("p", bodies)
    with anywhere.app.pipe("p").receive(limit=len(bodies), wait=30) as messages:
        assert sorted(repr(m.body) for m in messages) == sorted(map(repr, bodies))


def test_receive_removes_only_what_was_iterated_and_only_on_a_clean_exit(project, pipe):
    pipe.send_many(list("abcd"))
    with pytest.raises(KeyError), pipe.receive() as messages:
        assert len(list(messages)) == 4
        raise KeyError
    with pipe.receive() as messages:
        assert next(messages).body == "a"
    assert project.bodies("p") == ["b", "c", "d"]
    with pipe.receive(limit=2) as messages:
        assert [m.body for m in messages] == ["b", "c"]


def test_receive_waits_and_buries_what_has_expired(project, pipe):
    pipe.send("stale", ttl=0.01)
    time.sleep(0.02)
    threading.Timer(0.3, pipe.send, ["late"]).start()
    with pipe.receive(limit=1, wait=60) as messages:
        assert [m.body for m in messages] == ["late"]
    assert [letter["body"] for letter in project.dead("p")] == ["stale"]


def test_an_error_in_send_many_gives_the_count(project, pipe):
    with pytest.raises(duto.DutoError, match="Sent before this: 1500") as refusal:
        pipe.send_many([*range(1500), object(), 7])
    assert refusal.value.sent == 1500
    assert project.bodies("p") == list(range(1500))


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("send", "words"),
    [
        (lambda p: p.send(bytes(MAX_BODY_BYTES + 1)), "over the limit of 100 MiB"),
        (lambda p: p.send(nested(100_000)), "nested more than 200"),
        (lambda p: p.send("\ud800"), "cannot be sent"),
        (lambda p: p.send("a", priority=8), "from 0 to 7"),
        (lambda p: p.send("a", key=7), "key must be text"),
        (lambda p: p.send("a", headers={"n": 1}), "must be text"),
        (lambda p: p.send("a", delay=5, ttl=2), "ttl counts from the send"),
        (lambda p: p.send("a", connection=object()), "needs a pipe on PostgreSQL"),
        (lambda p: p.send(duto.Message("a", to="q")), "Leave `to` out"),
        (lambda p: p.send_many("abc"), "not one str"),
    ],
)
def test_a_bad_send_is_refused_and_stores_nothing(pipe, send, words):
    with pytest.raises(duto.DutoError, match=words):
        send(pipe)
    assert pipe.peek() == []


def test_a_body_of_64_mib_passes_a_filter(project):
    project.write("app.filter('in', to='out')(lambda data: data[::-1])")
    project.send("in", [b"ab" * 2**25])
    project.drain()
    assert project.bodies("out") == [b"ba" * 2**25]


def test_threads_and_tasks_share_a_pipe(anywhere):
    pipe = anywhere.app.pipe("p")
    with ThreadPoolExecutor(4) as threads:
        ids = list(threads.map(pipe.send, range(20)))

    async def send_more():
        return await asyncio.gather(*map(pipe.asend, range(20, 40)))

    ids += asyncio.run(send_more())
    with pipe.receive(limit=40, wait=30) as messages:
        assert {m.id: m.body for m in messages} == dict(zip(ids, range(40), strict=True))


@pytest.mark.posix("fork")
def test_a_pipe_survives_fork(anywhere):
    anywhere.write("""
        pipe = app.pipe("p")
        pipe.send(0)
        for number in (1, 2):
            if os.fork() == 0:
                pipe.send(number)
                sys.exit()
            assert os.wait()[1] == 0
        pipe.send(3)
    """)
    anywhere.python("app.py")
    assert sorted(anywhere.bodies("p")) == [0, 1, 2, 3]


def test_asend_waits_for_room_without_blocking_the_loop(project):
    pipe = project.app.pipe("p", capacity=1)
    pipe.send("a")

    async def send_and_make_room():
        with pytest.raises(duto.PipeFull):
            await pipe.asend("never", timeout=0)
        sending = asyncio.create_task(pipe.asend("b"))
        await asyncio.sleep(0.2)
        assert not sending.done()
        with pipe.receive(limit=1) as messages:
            next(messages)
        await sending

    asyncio.run(send_and_make_room())
    assert project.bodies("p") == ["b"]
