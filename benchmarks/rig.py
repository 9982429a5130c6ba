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
from duto.model import history
from duto.model.records import Tally
from tests.project import Project
from tests.servers import server_classes

BODY = "x" * 100
TRIVIAL = [{}, {}, {}]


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
        while "Running" not in runner.log:
            assert runner.poll() is None, runner.log
            time.sleep(0.005)  # Clocks start from here.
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

    def time_to_pass(self, count, pipe=None):
        """Until the filter of that pipe, by default the last stage, has made that many calls."""
        began, pipe = time.monotonic(), pipe or f"p{len(self.stages) - 1}"
        while self.broker.tallies().get(pipe, Tally()).processed < count:
            last = self._commands[-1]
            assert last.poll() in (None, 0), last.log
            time.sleep(0.02)
        return time.monotonic() - began

    def explain(self, *options):
        return json.loads(self.duto("explain", "--json", *options).stdout)


def medians(*measures, runs=3):
    """Each measure's median over the runs, taken in turns so that drift falls on all alike."""
    rounds = [[measure() for measure in measures] for _ in range(runs)]
    return [statistics.median(values) for values in zip(*rounds, strict=True)]


def throughput(count, **shape):
    with Rig(TRIVIAL, **shape) as rig:
        rig.load(count)
        rig.run()
        rate = count / rig.time_to_pass(count)
        assert any(rig.broker.journal(history.JOURNAL)) != shape.get("no_history", False)
        return rate
