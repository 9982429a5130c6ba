"""The short form of the chaos run, and proof that its checker can fail."""

import pytest

from tests.chaos.checker import KEYS, Evidence, Folder, Ledger, check
from tests.chaos.faults import WEIGHTS, kill_runner
from tests.chaos.trial import PIPELINE, trial
from tests.conftest import SERVERS

# The input's removal is committed, and its outputs to one pipe wait for a later commit.
TWO_COMMITS = """
from duto.brokers.stores.sqlite import SqliteStore

exchange, late = SqliteStore.exchange, []


def in_two_commits(store, round):
    if fresh := [output for output in round.outputs if output.pipe == "log"]:
        round.outputs = [output for output in round.outputs if output.pipe != "log"] + late
        late[:] = fresh
        Path(f"late-{os.getpid()}").touch()
    return exchange(store, round)


SqliteStore.exchange = in_two_commits
"""


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "redis"])
def test_every_kind_of_fault_leaves_every_message_accounted_for(own_servers, tmp_path, kind):
    result = trial(own_servers.start(SERVERS[kind]), tmp_path, WEIGHTS[kind], 12, seed=1)
    assert result.violations == {}
    assert result.faults["kill_runner"]
    assert result.jobs
    assert result.entries
    assert result.rows
    assert result.cancelled


def test_the_checker_fails_when_the_hop_is_not_atomic(own_servers, tmp_path):
    def kill_between_commits(rig, seat, random):
        rig.wait(lambda: (tmp_path / f"late-{seat.runner.pid}").exists())
        return kill_runner(rig, seat, random)

    server, code = own_servers.start(SERVERS["sqlite"]), PIPELINE + TWO_COMMITS
    result = trial(server, tmp_path, {kill_between_commits: 1}, 2, seed=1, code=code)
    assert {pipe for pipe, _ in result.violations["lost"]} == {"log"}


@pytest.mark.parametrize(
    ("harm", "kinds"),
    [
        (lambda log, books, left: None, set()),
        (lambda log, books, left: log.pop(), {"lost"}),
        (lambda log, books, left: books.append(books[0]), {"doubled"}),
        (lambda log, books, left: log.insert(0, log.pop(KEYS)), {"out of order"}),
        (lambda log, books, left: books[4][1].reverse(), {"lost", "wrong"}),
        (lambda log, books, left: left.update({"open groups": 1}), {"stranded"}),
    ],
)
def test_the_checker_names_each_kind_of_violation(harm, kinds):
    positions = [[], [0], [0, 1], [0, 1], [0, 1, 3]]
    log, left = list(range(40)), {}
    books = [[number, [[number, p] for p in positions[number % 5]]] for number in log]
    harm(log, books, left)
    copies = [[number, n] for number in (7, 27) for n in range(200) if n != 3]
    outputs = {"log": log, "books": books, "copies": copies}
    assert check(Evidence(True, 40, set(), outputs, left)).keys() == kinds


@pytest.mark.parametrize("replies", [[], [[7, 1], [7, 0]], [[8, 0]]])
def test_the_checker_names_a_job_with_the_wrong_replies(replies):
    assert check(Evidence(True, outputs={"log": []}, replies={7: replies})) == {
        "wrong replies": [7]
    }


@pytest.mark.parametrize(
    ("harm", "kinds"),
    [
        (lambda ledger: None, set()),
        (lambda ledger: ledger.ends.append(7), {"source ended not once"}),
        (lambda ledger: ledger.files.append([6]), {"entries not in one file"}),
        (lambda ledger: ledger.calls.append(("c", "[6]")), {"entries not in one batch"}),
        (lambda ledger: ledger.calls.insert(0, ("b", "[4]")), {"batches changed"}),
        (lambda ledger: ledger.dead.append(4), {"wrong dead letters"}),
        (lambda ledger: ledger.refused.append(5), {"wrong copies"}),
    ],
)
def test_the_checker_names_each_fault_of_a_source_and_its_batches(harm, kinds):
    calls = [("a", "[0, 1, 2]"), ("b", "[3, 4, 6]"), ("a", "[0, 1, 2]")]
    harm(ledger := Ledger([7], [[0, 1, 2], [3, 4, 6]], [5], [5], calls))
    assert check(Evidence(True, outputs={"log": []}, ledger=ledger)).keys() == kinds


@pytest.mark.parametrize(
    ("harm", "kinds"),
    [
        (lambda folder, states: None, set()),
        (lambda folder, states: folder.counted.pop(0), {"rows not sent once"}),
        (lambda folder, states: folder.latest.append(3), {"debounced twice"}),
        (lambda folder, states: folder.latest.remove(3), {"last of a key replaced"}),
        (lambda folder, states: states.append("running"), {"not cancelled"}),
    ],
)
def test_the_checker_names_each_fault_of_a_watched_folder_and_of_cancelling(harm, kinds):
    harm(folder := Folder(4, [0, 1, 2, 3], [1, 2, 3]), states := ["cancelled"])
    assert (
        check(Evidence(True, outputs={"log": []}, folder=folder, cancelled=states)).keys() == kinds
    )
