"""Harm a running pipeline, then account for every message."""

import argparse
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.chaos.faults import WEIGHTS
from tests.chaos.trial import trial
from tests.conftest import SERVERS, Servers

STORES = ("sqlite", "postgres", "redis")


def shares(brokers, faults):
    """The stores share the faults. A plain queue gets a twentieth, unless no store is run."""
    sharing = [name for name in brokers if name in STORES] or brokers
    counts = {name: len(range(at, faults, len(sharing))) for at, name in enumerate(sharing)}
    return {name: counts.get(name, max(1, faults // 20)) for name in brokers}


def show(results):
    def row(label, cells):
        print(f"{label:<16}" + "".join(f"{cell:>10}" for cell in cells))

    row("", results)
    for kind in (fault.__name__ for fault in WEIGHTS["postgres"]):
        row(kind.replace("_", " "), (result.faults[kind] or "-" for result in results.values()))
    row("all faults", (result.faults.total() for result in results.values()))
    row("orders", (result.orders for result in results.values()))
    row("of them, jobs", (result.jobs for result in results.values()))
    row("source's rows", (result.entries for result in results.values()))
    row("watched rows", (result.rows for result in results.values()))
    row("cancelled jobs", (result.cancelled for result in results.values()))
    row("seconds", (round(result.seconds) for result in results.values()))
    row("verdict", ("FAILED" if result.violations else "passed" for result in results.values()))
    for name, result in results.items():
        for kind, examples in result.violations.items():
            print(f"{name}: {len(examples)} {kind}, such as {examples[:3]}")


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--broker", action="append", choices=WEIGHTS, help="default: all")
    parser.add_argument("--faults", type=int, default=3000, help=shares.__doc__)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    results = {}
    for name, count in shares(options.broker or list(WEIGHTS), options.faults).items():
        print(f"{name}: {count} faults, seed {options.seed}", file=sys.stderr)
        folder = Path(tempfile.mkdtemp(prefix="duto-chaos-"))
        with closing(Servers()) as servers:
            server = servers.start(SERVERS[name])
            results[name] = trial(server, folder, WEIGHTS[name], count, options.seed)
        if results[name].violations:
            print(f"{name}: the runners' logs are kept in {folder}", file=sys.stderr)
        else:
            shutil.rmtree(folder)
    show(results)
    return any(result.violations for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
