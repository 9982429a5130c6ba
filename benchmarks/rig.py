"""Real runners on a throwaway broker, and how fast messages pass them."""

import json
import shutil
import statistics
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from itertools import repeat
from pathlib import Path

from duto.brokers import open_broker
from tests.project import Project, eventually
from tests.servers import server_classes

BODY = "x" * 100
TRIVIAL = [{}, {}, {}]
RUNS = 3


@contextmanager
def server(kind):
    with tempfile.TemporaryDirectory(prefix="duto-bench-") as folder:
        started = server_classes()[kind](Path(folder))
        started.start()
        try:
            yield started
        finally:
            started.stop()


class Rig(Project):
    def __init__(self, stages, url=None, **shape):
        self._undo = ExitStack()
        folder = Path(self._undo.enter_context(tempfile.TemporaryDirectory(prefix="duto-bench-")))
        super().__init__(folder, url or f"sqlite:///{folder}/duto.db")
        shutil.copy(Path(__file__).with_name("chain.py"), folder / "app.py")
        (folder / "chain.json").write_text(json.dumps({"stages": stages, **shape}))
        self.stages = stages
        self.broker = self._undo.enter_context(closing(open_broker(self.url)))

    def __exit__(self, *_):
        self.kill_commands()
        self._undo.close()

    def load(self, count):
        self.send("p0", repeat(BODY, count))

    def run(self, *options):
        runner = self.start(*options)
        eventually(lambda: "Running" in runner.log)
        return runner

    def passed(self):
        """By each stage, counted in messages that entered."""
        tallies, counts, visits = self.broker.tallies(), [], 1
        for index, costs in enumerate(self.stages):
            tally = tallies.get(f"p{index}")
            counts.append(tally.processed / visits if tally else 0)
            visits *= costs.get("fan_out", 1)
        return counts

    def rate(self, seconds):
        """That of the slowest stage, over the coming seconds."""
        before, began = self.passed(), time.monotonic()
        time.sleep(seconds)
        gains = [now - then for now, then in zip(self.passed(), before, strict=True)]
        return min(gains) / (time.monotonic() - began)

    def time_to_pass(self, count, watch=lambda: None):
        began = time.monotonic()
        while self.passed()[-1] < count:
            watch()
            time.sleep(0.02)
        return time.monotonic() - began

    def explain(self, *options):
        return json.loads(self.duto("explain", "--json", *options).stdout)


def medians(*measures):
    """Each measure's median over `RUNS`, taken in turns so that drift falls on all alike."""
    rounds = [[measure() for measure in measures] for _ in range(RUNS)]
    return [statistics.median(values) for values in zip(*rounds, strict=True)]


def throughput(count=100_000, **shape):
    with Rig(TRIVIAL, **shape) as rig:
        rig.load(count)
        rig.run()
        return count / rig.time_to_pass(count)
