"""What features cost, and that the cost does not grow with what is waiting."""

import time
from functools import partial

import duto
from benchmarks.options import STORES, run_cases
from benchmarks.rig import BODY, Rig, medians, server, throughput

MILLION = 1_000_000


def unused_features(options):
    run = partial(throughput, options.scaled(200_000))
    plain, beside, unrecorded = medians(
        run, partial(run, join=True), partial(run, no_history=True), runs=options.runs
    )
    print(f"Three trivial filters: {plain:,.0f}/s")
    print(f"  beside idle join, ordered, rate and capacity: {beside / plain:.0%}")
    print(f"  as a share of the same with no history: {plain / unrecorded:.0%}")


def claiming_past(name, obstacles, options, **settings):
    """Free messages pass one filter, in a pipe with those obstacles and in one without."""
    count = options.scaled(300_000)
    with Rig([{}], options=settings) as clear, Rig([{}], options=settings) as crowded:
        crowded.send("p0", obstacles)

        def rate(rig):
            before = rig.passed()[-1]
            rig.load(count)
            runner = rig.run()
            seconds = rig.time_to_pass(before + count)
            runner.stop()
            return count / seconds

        without, within = medians(partial(rate, clear), partial(rate, crowded), runs=options.runs)
    print(f"Claiming past {len(obstacles):,} {name}: {within / without:.0%} of the speed with none")


def past_delayed(options):
    claiming_past("delayed", [duto.Message(BODY, delay=3600)] * options.scaled(MILLION), options)


def past_a_busy_key(options):
    # The key's first message is delayed, so the key stays busy.
    held = [duto.Message(BODY, key="busy")] * (options.scaled(MILLION) - 1)
    busy = [duto.Message(BODY, key="busy", delay=3600), *held]
    claiming_past("of one busy key", busy, options, ordered=True)


def join_size(options):
    with Rig([], join=True) as rig:
        rig.run()

        def seconds(parts):
            began = time.monotonic()
            rig.send("orders", [parts])
            with rig.app.pipe("joined").receive(limit=1, wait=60) as messages:
                assert next(messages).body == parts
                return time.monotonic() - began

        small, large = medians(partial(seconds, 1000), partial(seconds, 10_000), runs=options.runs)
    print(f"A group of 10,000 parts takes {large / small:.1f} times as long as one of 1,000")


def four_runners(kind):
    stages = [{"wait": 0.02}, {"wait": 0.05}]
    with server(kind) as broker, Rig(stages, broker.new_url(), options={"workers": 2}) as rig:
        rig.load(20_000)
        rates = []
        for more in (1, 3):
            for _ in range(more):
                rig.run()
            time.sleep(3)
            rates.append(rig.rate(8))
        seen = rig.explain()["filters"]["f1"]["workers"]
    print(f"Four runners on {kind}: {rates[1] / rates[0]:.2f} times one; explain sees {seen} of 8")


def runners(options):
    for kind in options.stores:
        four_runners(kind)


CASES = {
    "unused": unused_features,
    "delayed": past_delayed,
    "busy-key": past_a_busy_key,
    "join": join_size,
    "runners": runners,
}


if __name__ == "__main__":
    run_cases(__doc__, CASES, STORES)
