"""Searching and correcting dead letters."""

import json

import pytest

from duto.control.corrections import retry_corrected
from duto.errors import UsageError
from tests.dashboard.seeding import bury


def test_match_chooses_by_body_or_error(project):
    project.send("in", [{"city": "Évora"}, {"city": "Faro"}, "faro", b"\xffFaro", "other"])
    bury(project, "in", ["timeout", "no stock", "no stock", "no stock", "Timeout"])

    def listed(text):
        lines = project.duto("dead", "list", "in", "--match", text, "--json").stdout.splitlines()
        return [json.loads(line)["body"] for line in lines]

    assert listed("évora") == [{"city": "Évora"}]
    assert "Deleted 0" in project.duto("dead", "delete", "in", "--match", "nowhere").stderr
    assert "Deleted 3" in project.duto("dead", "delete", "in", "--match", "Faro").stderr
    assert "needs some text" in project.duto("dead", "delete", "in", "--match", "", code=2).stderr
    project.duto("dead", "retry", "in", "--match", "TIMEOUT")
    assert project.bodies("in") == [{"city": "Évora"}, "other"]


@pytest.mark.needs("store")
def test_a_corrected_letter_is_the_same_message_and_its_original_is_in_the_trace(anywhere):
    pipe = anywhere.app.pipe("in")
    job = pipe.submit({"n": "one"}, key="k", headers={"tenant": "t"})
    bury(anywhere, "in", ["not a number"])

    anywhere.duto("dead", "retry", "in", job.id, "--body", '{"n": 1}', "--json")
    with pytest.raises(UsageError, match="has no dead letter"):
        retry_corrected(anywhere.app._locator, "in", job.id, {"n": 2})

    [message] = pipe.peek()
    assert (message.id, message.body, message.key) == (job.id, {"n": 1}, "k")
    assert message.headers == {"tenant": "t"}
    assert (job.status().state, job.status().pending) == ("running", 1)
    assert [edit.original for edit in anywhere.app.trace(job.id).edits] == ['{"n":"one"}']


def test_keys_are_counted(project):
    for key in ("a", "b", "b", None):
        project.app.pipe("in").send(1, key=key)
    assert project.duto("keys", "in").stdout.split() == ["key", "waiting", "b", "2", "a", "1"]
