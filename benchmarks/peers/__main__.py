"""Run Duto and its peers in turn, and report the medians. Start it from the checkout's root."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import tomllib
from itertools import groupby
from pathlib import Path

from benchmarks.peers import chart, field
from benchmarks.peers.processes import python
from benchmarks.peers.servers import empty_url, serving
from tests.servers import MissingBinary

UNITS = {"throughput": "Messages a second", "latency": "Milliseconds for one message"}


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    names = sorted({entry.name.lower() for entry in field.THROUGHPUT})
    add = parser.add_argument
    add("--broker", action="append", choices=field.BROKERS, help="repeatable; default: all")
    add("--only", action="append", type=str.lower, choices=names, help="repeatable; default: all")
    add("--runs", type=int, default=3, help="of each contender; default: 3")
    add("--latency", action="store_true", help="time one message through idle filters")
    add("--tune", action="store_true", help="try each peer's other settings too")
    add("--scale", type=float, default=1, help="multiply the number of messages")
    add("--oban-python", metavar="PROGRAM", help="another Python, which has Oban and psutil")
    add("--json", type=Path, metavar="FILE")
    add("--chart", type=Path, metavar="FILE.svg")
    options = parser.parse_args()
    options.measure = "latency" if options.latency else "throughput"
    options.entries = [
        entry
        for entry in (field.LATENCY if options.latency else field.THROUGHPUT)
        if entry.broker in (options.broker or field.BROKERS)
        and entry.name.lower() in (options.only or names)
    ]
    others = [entry for entry in options.entries if entry.name != "Oban"]
    if others != options.entries and sys.version_info < (3, 12) and not options.oban_python:
        print(
            "Oban is left out: it needs Python 3.12. Name one with --oban-python.", file=sys.stderr
        )
        options.entries = others
    if not options.entries:
        parser.error("no contender fits these options")
    if options.runs < 1 or options.scale <= 0:
        parser.error("--runs and --scale must be above 0")
    return options


def interpreter_of(name, options):
    return (name == "Oban" and options.oban_python) or sys.executable


def version_of(name, options):
    if name == "Duto":  # It may be on $PYTHONPATH without being installed.
        return tomllib.loads(Path("pyproject.toml").read_text())["project"]["version"]
    code = f"from importlib.metadata import version; print(version({name!r}))"
    asked = subprocess.run([interpreter_of(name, options), "-c", code], capture_output=True)
    if asked.returncode:
        sys.exit(f"{name} is not installed. Run: pip install -r benchmarks/requirements.txt")
    return asked.stdout.decode().strip()


def run_once(options, result, url):
    measure = options.measure
    arguments = [measure, result["name"].lower(), json.dumps(result["setting"]), result["messages"]]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        with python(
            ["-m", "benchmarks.peers.method", *map(str, arguments)],
            interpreter_of(result["name"], options),
            env={**os.environ, "BENCH_URL": url, "BENCH_FOLDER": folder},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as run:
            printed, _ = run.communicate()
        if run.returncode:
            log.seek(0)
            sys.exit(f"{log.read()[-4000:]}\n{result['name']} failed on {result['broker']}.")
    return float(printed)


def compare(broker, results, options):
    with serving(broker) as server:
        # In rounds, so that a slow spell of the machine falls on everyone.
        for _ in range(options.runs):
            for result in results:
                result["runs"].append(run_once(options, result, empty_url(broker, server)))
    ours = None
    for result in results:
        median = result["median"] = statistics.median(result["runs"])
        line = f"{broker:9}{result['name']:11}{chart.figure(median):>8}"
        line += f"  ({', '.join(map(chart.figure, result['runs']))})"
        if result["name"] == "Duto":
            ours = median
        elif ours:
            result["ratio"] = median / ours if options.latency else ours / median
            line += f"  Duto is {result['ratio']:.2f} times as fast"
        print(f"{line}  {result['setting']}" if options.tune else line, flush=True)


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = [
        {
            "broker": entry.broker,
            "name": entry.name,
            "version": version_of(entry.name, options),
            "messages": max(1, round(entry.messages * options.scale)),
            "setting": setting,
            "runs": [],
        }
        for entry in options.entries
        for setting in (entry.settings if options.tune else entry.settings[:1])
    ]
    unit = UNITS[options.measure]
    print(f"{unit}: the median, then each run", flush=True)
    for broker, group in groupby(results, lambda result: result["broker"]):
        compare(broker, list(group), options)
    if options.json:
        report = {"unit": unit, "cores": os.cpu_count(), "results": results}
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    if options.chart:
        options.chart.write_text(chart.draw(f"{unit} through three filters", results))


if __name__ == "__main__":
    try:
        main()
    except MissingBinary as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
