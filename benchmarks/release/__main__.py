"""Run this version and the last release in turn, and print the medians as Markdown.

Start it from the checkout's root. Without --store, the trivial hops and the lone message run on
every store, and the other cases on SQLite. With it, each case runs on each store named.
"""

import compileall
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import table, usage
from benchmarks.options import parse
from benchmarks.peers.chart import figure
from benchmarks.peers.field import BROKERS
from benchmarks.peers.processes import python
from benchmarks.peers.servers import empty_url, serving
from benchmarks.release.cases import CASES, messages
from tests.release.source import unpack
from tests.servers import MissingBinary

ROOT = Path(__file__).resolve().parents[2]
RELEASE = ROOT / "tests" / "release" / "v1"
ROLES = ("runner", "workers", "server", "polling")


class RunFailed(Exception):
    """Holds the end of the run's log."""


def run_once(source, name, url, count):
    arguments = ["-m", "benchmarks.release.method", *map(str, [count, *usage.children()])]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        settings = {"BENCH_CASE": name, "BENCH_URL": url, "BENCH_FOLDER": folder}
        with python(
            arguments,
            env={**os.environ, **settings, "PYTHONPATH": str(source)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as run:
            printed, _ = run.communicate()
        if run.returncode:
            log.seek(0)
            raise RunFailed(f"{log.read()[-3000:]}\nThe Duto in {source} failed.")
    return json.loads(printed)


def compare(name, store, server, sources, options):
    """The runs of each version. The order alternates, so that a drift favours neither."""
    runs = {version: [] for version in sources}
    for turn in range(options.runs):
        for version in sorted(sources, reverse=turn % 2 == 1):
            count = options.scaled(messages(name, store, is_release=version == "Release"))
            runs[version].append(run_once(sources[version], name, empty_url(store, server), count))
    return runs


def cells(runs):
    old, new = ([run["figure"] for run in each] for each in runs.values())
    ratios = [ours / theirs for ours, theirs in zip(new, old, strict=True)]
    for figures in (old, new):
        yield f"{figure(median(figures))} ({figure(min(figures))} to {figure(max(figures))})"
    yield f"{median(new) / median(old):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    yield ", ".join(
        f"{median(run['seconds'] for run in each):.1f}"
        for each in runs.values()
        if "seconds" in each[0]
    )


def report(sources, options):
    """Returns whether every run was right."""
    trivial, is_right = {}, True
    print("Messages a second: the median, and the range. A ratio's range is that of the turns.")
    table.heading("Work", "Store", *sources, "Ratio", "Seconds a run")
    for store in options.stores:
        names = [
            name
            for name in options.cases
            if store in (CASES[name].possible_stores if options.store else CASES[name].usual_stores)
        ]
        if not names:
            continue
        with serving(store) as server:
            for name in names:
                try:
                    runs = compare(name, store, server, sources, options)
                except RunFailed as error:
                    print(error, file=sys.stderr)
                    table.row(CASES[name].title, BROKERS[store], "", "", "failed", "")
                    is_right = False
                    continue
                table.row(CASES[name].title, BROKERS[store], *cells(runs))
                if name == "trivial":
                    trivial[store] = runs
    if trivial:
        report_cpu(trivial)
    return is_right


def report_cpu(runs_by_store):
    print("\nMicroseconds of CPU for one message's three trivial hops. Polling is the benchmark's.")
    table.heading("Store", "Version", *map(str.capitalize, ROLES))
    for store, runs in runs_by_store.items():
        for version, each in runs.items():
            used = (f"{median(run['cpu'][role] for run in each):.1f}" for role in ROLES)
            table.row(BROKERS[store], version, *used)


def main():
    def more(add):
        add("--source", type=Path, default=ROOT / "src", help="the folder of this version's duto")

    options = parse(__doc__, CASES, BROKERS, more)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    compileall.compile_dir(options.source, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        sources = {"Release": unpack(RELEASE, Path(folder)), "This one": options.source.resolve()}
        sys.exit(0 if report(sources, options) else 1)


if __name__ == "__main__":
    try:
        main()
    except MissingBinary as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
