"""What idle filters hold, and what a profile costs."""

import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import usage
from benchmarks.options import run_cases
from benchmarks.rig import BODY, Rig, medians
from duto.model.envelope import MIB

BOOKS = Path(__file__).resolve().parents[1] / "examples" / "books"


def idle_memory(_):
    sizes = []
    for settings in ({"workers": 1}, {}):
        with Rig([{}] * 24, options=settings) as rig:
            runner = rig.run()
            rig.load(1000)
            rig.time_to_pass(1000)
            time.sleep(30)
            family = usage.family([runner.pid])
            sizes.append((sum(each.memory_info().rss for each in family) / MIB, len(family) - 1))
    (own, _), (shared, workers) = sizes
    print(
        f"24 idle filters hold {workers} workers and {shared:.0f} MiB with the runner: "
        f"{shared / own:.0%} of the {own:.0f} MiB with a worker each"
    )


def first_message(options):
    """Beside a budget's worth of filters, each of which has worked before."""

    def milliseconds(rig):
        time.sleep(15 * options.scale)
        began = time.monotonic()
        rig.send("p0", [BODY])
        with rig.app.pipe(f"p{len(rig.stages)}").receive(limit=1, wait=60) as messages:
            next(messages)
            return 1000 * (time.monotonic() - began)

    for count in (16, 24):
        with Rig([{}] * count, options={"workers": 1}) as own, Rig([{}] * count) as automatic:
            turns = [partial(milliseconds, rig) for rig in (own, automatic)]
            for rig, turn in zip((own, automatic), turns, strict=True):
                rig.run("--workers", "16")
                turn()
            fixed, shared = medians(*turns, runs=options.runs)
        print(
            f"The first message through {count} idle filters, with a budget of 16: "
            f"{shared:.0f} ms, against {fixed:.0f} with a worker each"
        )


def profile(options):
    """The books example's constraint runs alone, since the whole example moves in bursts."""
    sys.path.insert(0, str(BOOKS))
    from book import extract_pages, open_book
    from samples import PAGES_PER_CHAPTER, write_book

    with Rig([]) as rig:
        write_book(path := rig.folder / "book.pdf")
        with open_book(str(path)) as book:
            pdf = extract_pages(book, list(range(1, PAGES_PER_CHAPTER + 1)))
        chapters = rig.app.pipe("chapters", format="msgpack")
        chapters.send_many(
            [{"buyer": "Zoë Silva", "title": "One", "pdf": pdf}] * 12_000 * options.runs
        )
        rig.spawn("run", BOOKS / "pipeline.py", "--only", "stamp", "--workers", "1")
        rig.time_to_pass(100, "chapters")

        def stamped(seconds):
            before = rig.broker.tallies()["chapters"].processed
            time.sleep(seconds)
            return rig.broker.tallies()["chapters"].processed - before

        ratios = []
        for _ in range(4 * options.runs):
            plain = stamped(4)
            command = rig.spawn("profile", "stamp", "--seconds", "6", "--json")
            time.sleep(1.5)  # For the command's own start.
            ratios.append(stamped(4) / plain)
            command.finish()
        assert rig.broker.depths(["chapters"])["chapters"].ready, "The chapters ran out."
        line = json.loads(command.log)["lines"][0]
    print(
        f"While profiled, stamp runs at {statistics.median(ratios):.0%} "
        f"({min(ratios):.0%} to {max(ratios):.0%}). Its slowest line has {line['share']:.0%}: "
        f"{Path(line['file']).name}:{line['line']}, {line['text']}"
    )


CASES = {"memory": idle_memory, "first": first_message, "profile": profile}


if __name__ == "__main__":
    run_cases(__doc__, CASES)
