"""Searching and correcting dead letters."""

import json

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


def test_keys_are_counted(project):
    for key in ("a", "b", "b", None):
        project.app.pipe("in").send(1, key=key)
    assert project.duto("keys", "in").stdout.split() == ["key", "waiting", "b", "2", "a", "1"]
