"""The short form of the database's trial, and proof that it can fail."""

from tests.chaos.database import FAULTS, trial
from tests.conftest import SERVERS
from tests.database.sites import Site


def test_each_message_writes_one_row_through_every_kind_of_kill(own_servers, tmp_path):
    site = Site("postgres", tmp_path, own_servers.start(SERVERS["postgres"]))
    result = trial(own_servers.start(SERVERS["redis"]), site, tmp_path, 500, len(FAULTS), seed=1)
    assert (result.violations, result.rows) == ({}, 500)


def test_the_trial_fails_when_filters_commit_by_themselves(servers, tmp_path):
    site = Site("sqlite", tmp_path)
    result = trial(servers.shared("redis"), site, tmp_path, 20, 0, seed=1, transaction=False)
    assert result.violations.keys() == {"doubled rows"}
