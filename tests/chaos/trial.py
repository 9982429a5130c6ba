"""One broker's run: the faults, then the check."""

import time
from collections import Counter
from pathlib import Path
from random import Random
from typing import NamedTuple

from duto import DutoError
from tests.chaos.checker import check
from tests.chaos.faults import schedule
from tests.chaos.rig import Rig, Stalled

PIPELINE = Path(__file__).with_name("pipeline.py").read_text()
TRIES = 5


class Result(NamedTuple):
    faults: Counter
    orders: int
    jobs: int
    entries: int
    rows: int
    cancelled: int
    seconds: float
    violations: dict


def trial(server, folder, weights, count, seed, code=PIPELINE):
    """The seed fixes the faults and their order. Where each lands is up to the machine."""
    began, done, stalls = time.monotonic(), Counter(), []
    random = Random(seed)
    with Rig(server, folder, code) as rig:
        try:
            for fault in schedule(weights, count, random):
                for _ in range(TRIES):
                    rig.pause(random.uniform(0.02, 0.12))
                    seats = rig.busy_seats()
                    if fault(rig, seats[int(random.random() * len(seats))], random):
                        done[fault.__name__] += 1
                        break
            rig.busy_seats()
        except Stalled:
            stalls.append(f"no call began after {done.total()} faults")
        try:
            violations = check(rig.gather())
        except DutoError as error:
            violations = {"unreadable": [str(error)]}
    others = {"stalled": stalls, "crashed": rig.crashes}
    violations |= {kind: found for kind, found in others.items() if found}
    evidence = rig.evidence
    counts = (
        evidence.sent,
        len(evidence.replies),
        sum(evidence.ledger.ends if evidence.ledger else ()),
        evidence.folder.rows,
        len(evidence.cancelled),
    )
    return Result(done, *counts, time.monotonic() - began, violations)
