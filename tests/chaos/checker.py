"""Accounts for every message, from what was sent and what the pipes hold at the end.

It shares no code with the pipeline, and trusts none of Duto's totals or history.
"""

import json
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

KEYS = 29
KEPT_POSITIONS = (0, 1, 3)


@dataclass
class Ledger:
    """What came of the source, whose entries pass a limited filter and are collected."""

    ends: list
    """The source's last output: how many entries it gave."""
    files: list
    refused: list
    """The copies of the dead letters."""
    dead: list
    calls: list
    """The id and the members of each call that was given a batch."""


@dataclass
class Folder:
    """What came of the watched files, whose rows become blobs and are then debounced."""

    rows: int = 0
    """They hold the numbers below this, each with its remainder by three as its key."""
    counted: list = field(default_factory=list)
    latest: list = field(default_factory=list)


@dataclass
class Evidence:
    is_store: bool
    sent: int = 0
    """The orders are the numbers below this, each with its remainder by `KEYS` as its key."""
    unsure: set = field(default_factory=set)
    """Orders whose send raised, and so may or may not have been stored."""
    outputs: dict = field(default_factory=dict)
    """The bodies in each last pipe, in their order of arrival."""
    left: dict = field(default_factory=dict)
    """Counts of whatever is anywhere else."""
    replies: dict = field(default_factory=dict)
    """The results of the orders that were submitted as jobs. They are among the outputs too."""
    ledger: Ledger | None = None
    folder: Folder = field(default_factory=Folder)
    cancelled: list = field(default_factory=list)
    """The state of each job that was cancelled."""


def check(evidence):
    """The examples of each kind of violation that occurred."""
    arrived = Counter(
        (pipe, repr(body)) for pipe, bodies in evidence.outputs.items() for body in bodies
    )
    expected = []
    for number in range(evidence.sent):
        results = [(pipe, repr(body)) for pipe, body in _results(number, evidence.is_store)]
        if number not in evidence.unsure or any(result in arrived for result in results):
            expected += results
    found = {
        "lost": [result for result in expected if result not in arrived],
        "wrong": sorted(arrived.keys() - expected),
        "stranded": [(place, count) for place, count in evidence.left.items() if count],
    }
    if evidence.is_store:
        found["doubled"] = [result for result, count in arrived.items() if count > 1]
        found["out of order"] = list(_overtaken(evidence.outputs["log"]))
        found["wrong replies"] = [
            number
            for number, replies in evidence.replies.items()
            if replies != sorted(replies) or {reply[0] for reply in replies} != {number}
        ]
    if evidence.ledger:
        found |= _check_ledger(evidence.ledger)
    found |= _check_folder(evidence.folder)
    found["not cancelled"] = [state for state in evidence.cancelled if state != "cancelled"]
    return {kind: examples for kind, examples in found.items() if examples}


def _check_ledger(ledger):
    if len(ledger.ends) != 1:
        return {"source ended not once": [ledger.ends]}
    refused = Counter(number for number in range(ledger.ends[0]) if number % 17 == 5)
    kept = Counter(range(ledger.ends[0])) - refused
    batches = dict(ledger.calls)
    written = Counter(number for members in batches.values() for number in json.loads(members))
    return {
        "entries not in one file": _differing(Counter(chain(*ledger.files)), kept),
        "entries not in one batch": _differing(written, kept),
        "batches changed": [id for id, members in ledger.calls if batches[id] != members],
        "wrong dead letters": _differing(Counter(ledger.dead), refused),
        "wrong copies": _differing(Counter(ledger.refused), refused),
    }


def _check_folder(folder):
    last = {number % 3: number for number in folder.counted}
    return {
        "rows not sent once": _differing(Counter(folder.counted), Counter(range(folder.rows))),
        "debounced twice": [n for n, count in Counter(folder.latest).items() if count > 1],
        "last of a key replaced": sorted(set(last.values()) - set(folder.latest)),
    }


def _differing(found, expected):
    return sorted((found - expected) + (expected - found))


def _results(number, is_store):
    parts = [[number, position] for position in KEPT_POSITIONS if position < number % 5]
    if is_store:
        copies = [("copies", [number, n]) for n in range(200 * (number % 20 == 7)) if n != 3]
        return [("log", number), ("books", [number, parts]), *copies]
    return [("log", number), *(("worked", part) for part in parts)]


def _overtaken(numbers):
    latest = {}
    for number in numbers:
        if number < latest.get(number % KEYS, 0):
            yield number
        latest[number % KEYS] = max(number, latest.get(number % KEYS, 0))
