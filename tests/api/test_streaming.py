"""`send_many` holds little, and holds it briefly."""

import pytest

import duto
from duto.api.sending import CHUNK_MESSAGES
from tests.project import eventually


def test_a_burst_is_stored_while_its_source_waits_for_more(project):
    def source():
        yield from "abc"
        eventually(lambda: project.bodies("in") == ["a", "b", "c"])
        yield "d"

    assert project.send("in", source()) == 4
    assert project.bodies("in") == ["a", "b", "c", "d"]


def test_no_more_than_a_chunk_is_read_ahead_of_a_full_pipe(project):
    source = iter(range(10**9))
    with pytest.raises(duto.PipeFull) as full:
        project.app.pipe("in", capacity=5).send_many(source, timeout=0)
    assert full.value.sent == 5
    assert next(source) <= 5 + CHUNK_MESSAGES


def test_an_error_while_the_source_waited_is_raised_with_the_count(project):
    def source():
        yield from "abc"
        eventually(lambda: project.bodies("in"))
        yield "d"

    with pytest.raises(duto.PipeFull) as full:
        project.app.pipe("in", capacity=2).send_many(source(), timeout=0)
    assert (full.value.sent, project.bodies("in")) == (2, ["a", "b"])
