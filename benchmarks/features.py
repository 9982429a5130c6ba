"""What features cost, and that the cost does not grow with what is waiting."""

import time
from functools import partial
from itertools import repeat

import duto
from benchmarks.rig import BODY, Rig, medians, server, throughput

MILLION = 1_000_000


def unused_features():
    plain, beside, unrecorded = medians(
        throughput, partial(throughput, join=True), partial(throughput, no_history=True)
    )
    print(f"Three trivial filters: {plain:,.0f}/s")
    print(f"  beside idle join, ordered, rate and capacity: {beside / plain:.0%}")
    print(f"  as a share of the same with no history: {plain / unrecorded:.0%}")


def claiming_past(name, obstacles, **options):
    """Free messages pass one filter, in a pipe with those obstacles and in one without."""
    with Rig([{}], options=options) as clear, Rig([{}], options=options) as crowded:
        crowded.send("p0", obstacles)

        def rate(rig):
            before = rig.passed()[-1]
            rig.load(100_000)
            runner = rig.run()
            seconds = rig.time_to_pass(before + 100_000)
            runner.stop()
            return 100_000 / seconds

        without, within = medians(partial(rate, clear), partial(rate, crowded))
    print(f"Claiming past a million {name}: {within / without:.0%} of the speed with none")


def join_size():
    with Rig([], join=True) as rig:
        rig.run()

        def seconds(parts):
            began = time.monotonic()
            rig.send("orders", [parts])
            with rig.app.pipe("joined").receive(limit=1, wait=60) as messages:
                assert next(messages).body == parts
                return time.monotonic() - began

        small, large = medians(partial(seconds, 1000), partial(seconds, 10_000))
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


def main():
    unused_features()
    claiming_past("delayed", repeat(duto.Message(BODY, delay=3600), MILLION))
    # The key's first message is delayed, so the key stays busy.
    busy = [duto.Message(BODY, key="busy", delay=3600), *[duto.Message(BODY, key="busy")] * MILLION]
    claiming_past("behind one key", busy, ordered=True)
    join_size()
    for kind in ("postgres", "redis"):
        four_runners(kind)


if __name__ == "__main__":
    main()
