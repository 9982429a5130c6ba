"""The model and the allocator on generated pipelines, against the right answers."""

import argparse
import re
from collections import Counter
from dataclasses import fields
from statistics import median

from duto.model.text import amount
from tests.constraint.simulator.scoring import SECONDS, load, question, score
from tests.constraint.simulator.truth import Truth
from tests.constraint.simulator.world import World

FIRST_SEED = 200_000
"""The model was developed on the seeds below this."""


def report(title, passed, judged, misses):
    print(f"{title}: {passed / len(judged):.1%} ({passed:,} of {len(judged):,})")
    for line in misses:
        print(f"  {line}")


def named(cause):
    return " ".join(filter(None, cause))


def summarize(scores):
    wrong = [s for s in scores if not s.is_right]
    kinds = Counter(f"{s.said[0]} for {min(s.causes, key=str)[0]}" for s in wrong)
    lines = [f"said {kind}: {count}" for kind, count in kinds.most_common()]
    for s in wrong:
        causes = " or ".join(sorted(map(named, s.causes)))
        lines.append(f"seed {s.seed}: said {named(s.said)}, but it was {causes}")
    report("The right limit and filter", len(scores) - len(wrong), scores, lines)

    judged = [s for s in scores if s.share is not None]
    short = sorted((s for s in judged if s.share < 0.95), key=lambda s: s.share)
    lines = [", ".join(f"{s.seed} ({s.share:.0%})" for s in short)]
    report("At least 95% of the best allocation", len(judged) - len(short), judged, lines)

    judged = [s for s in scores if s.what_if_error is not None]
    out = [s for s in judged if abs(s.what_if_error) > 0.1]
    lines = [
        f"median error {median(abs(s.what_if_error) for s in judged):.1%}; "
        f"{sum(s.is_within_margin for s in out)} of the misses are within the range it gave",
        ", ".join(f"{s.seed} ({s.what_if_error:+.0%})" for s in out),
    ]
    report("A what-if within 10%", len(judged) - len(out), judged, lines)

    swinging = [s for s in scores if s.oscillates]
    lines = [", ".join(f"{s.seed} ({s.reversals} reversals)" for s in swinging)]
    report("No oscillation in the second half", len(scores) - len(swinging), scores, lines)


def settings(record):
    """Those that are not the default."""
    values = {f.name: v for f in fields(record) if (v := getattr(record, f.name)) != f.default}
    values.pop("stages", None)
    return re.sub(r"\d+\.\d+", lambda number: amount(float(number[0])), str(values)).replace(
        "'", ""
    )


def tell(seed, seconds):
    case = load(seed)
    truth, world = Truth(case), World(case).run(seconds)
    found, marks = world.explain(), score(seed, seconds)
    print(*map(settings, [case, *case.stages]), sep="\n")
    print(", ".join(f"{at:.0f} s: {name} {count}" for at, _, name, _, count in world.changes))
    print(f"{world.workers} pass {truth.throughput(world.workers):.3g}, of {truth.best():.3g}.")
    print(f"The limit is {' or '.join(map(named, marks.causes))}. Duto says: {found.summary}")
    if marks.what_if_error is not None:
        advice = world.explain(**question(seed, world.workers, found.constraint)).advice
        print(f"{advice} That is out by {marks.what_if_error:+.0%}.\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--first", type=int, default=FIRST_SEED, help="the first seed")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="simulated, for each case")
    parser.add_argument("--tell", type=int, nargs="+", metavar="SEED", help="describe these cases")
    options = parser.parse_args()
    for seed in options.tell or ():
        tell(seed, options.seconds)
    if not options.tell:
        seeds = range(options.first, options.first + options.cases)
        summarize([score(seed, options.seconds) for seed in seeds])


if __name__ == "__main__":
    main()
