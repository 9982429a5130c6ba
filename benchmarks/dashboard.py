"""How long `duto status` and the dashboard take on a deep SQLite store, and what a page costs."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import duto
from duto.brokers import open_broker
from duto.model.records import Claim, Death, Lease, Round, Settlement, deliveries

WAITING, DEAD = 1_000_000, 100_000
POLL_SECONDS = 1.0
POLLED = ("api/overview", "api/fleet", "api/series")
# A ring, so that the backlog stays as deep as it began, however long the run.
PIPELINE = """
import duto

app = duto.Pipeline()
for pipe, to in [("a", "b"), ("b", "c"), ("c", "a")]:
    app.filter(pipe, to=to, name=f"from_{pipe}", workers=1)(lambda body: body)
"""


def fill(url: str, waiting: int, dead: int) -> tuple[str, str]:
    """Returns the ids of the last dead letter and of the last waiting message."""
    pipe = duto.Pipeline(url=url).pipe("a")
    pipe.send_many("x" * 100 for _ in range(dead - 1))
    dead_id = pipe.send("needle")
    traceback = '  File "app.py", line 12, in from_a\n    check(order)\n' * 8
    with closing(open_broker(url)) as store:
        lease, claimed = Lease("benchmark", 600), []
        for number in range(1, dead + 2):
            deaths = [Death(d, f"KeyError: 'order {d.receipt}'", traceback) for d in claimed]
            is_last = number > 1 and not claimed
            round = Round(
                lease=lease,
                number=number,
                settled={"a": Settlement(dead=deaths)},
                claims=[Claim("a", 5000)],
                last=is_last,
            )
            claimed = deliveries(store.exchange(round).claimed.get("a", []))
            if is_last:
                break
    pipe.send_many("x" * 100 for _ in range(waiting - 1))
    return dead_id, pipe.send("x" * 100)


def command(url: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "duto", *arguments, "--url", url]


@contextmanager
def running(url: str, folder: Path) -> Iterator[str]:
    """Gives the dashboard's address."""
    (folder / "app.py").write_text(PIPELINE)
    log = folder / "run.log"
    with log.open("w") as errors:
        arguments = command(url, "run", "app.py", "--dashboard", "0")
        runner = subprocess.Popen(arguments, cwd=folder, stderr=errors)
    try:
        while not (link := re.search(r"dashboard is at (\S+)", log.read_text())):
            if runner.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)
        yield link[1]
    finally:
        runner.terminate()
        runner.wait()


def fetch(link: str, path: str) -> bytes:
    """A refusal, such as that of an unknown id, is an answer too."""
    try:
        answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(link + path)
    except urllib.error.HTTPError as refusal:
        if refusal.code != 400:
            raise
        return b""
    return bytes(answer.read())


def follow(label: str, link: str, path: str) -> float:
    """Ask as the page does, until the answer is whole. Gives the slowest request's seconds."""
    start, slowest = time.perf_counter(), 0.0
    while True:
        asked_at = time.perf_counter()
        answer = fetch(link, path)
        slowest = max(slowest, time.perf_counter() - asked_at)
        found = json.loads(answer) if answer.startswith(b"{") else {}
        if found.get("is_complete", True) and not found.get("is_searching"):
            break
        time.sleep(POLL_SECONDS)
    whole = time.perf_counter() - start
    print(f"{label:<26}slowest request {slowest:6.3f} s, whole after {whole:6.3f} s", flush=True)
    return slowest


def hops(url: str) -> int:
    with closing(open_broker(url)) as store:
        return sum(tally.processed for tally in store.tallies().values())


def throughput(url: str, link: str, seconds: float, *, is_open: bool) -> float:
    """Hops a second. An open page is its requests; the browser's own work is not counted."""
    is_over = threading.Event()

    def poll() -> None:
        while is_open and not is_over.is_set():
            for path in POLLED:
                fetch(link, path)
            is_over.wait(POLL_SECONDS)

    page = threading.Thread(target=poll)
    before, start = hops(url), time.perf_counter()
    page.start()
    time.sleep(seconds)
    pace = (hops(url) - before) / (time.perf_counter() - start)
    is_over.set()
    page.join()
    return pace


@contextmanager
def timed(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{label:<26}{time.perf_counter() - start:6.3f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1, help="a share of the full store")
    parser.add_argument("--seconds", type=float, default=3, help="of each stretch of work")
    parser.add_argument("--pairs", type=int, default=20, help="of stretches, page open and closed")
    options = parser.parse_args()
    waiting, dead = max(1, int(WAITING * options.size)), max(1, int(DEAD * options.size))
    with tempfile.TemporaryDirectory() as folder:
        url = f"sqlite:///{folder}/duto.db"
        dead_id, last_id = fill(url, waiting, dead)
        print(f"{waiting:,} waiting messages and {dead:,} dead letters, while the pipeline runs")
        with running(url, Path(folder)) as link:
            while not hops(url):
                time.sleep(0.05)
            # A path is asked for once, so that no answer comes from the dashboard's cache.
            pages = {
                "overview (every page)": "api/overview",
                "runners": "api/fleet",
                "charts": "api/series",
                "runs": "api/runs",
                "/healthz": "healthz",
                "dead letters": "api/dead?pipe=a",
                "the last dead letter": f"api/letter?pipe=a&id={dead_id}",
                "search of dead letters": "api/dead?pipe=a&match=needle",
                "trace of the last message": f"api/trace?id={last_id}",
                "busiest keys": "api/keys?pipe=a",
                "jobs": "api/jobs",
            }
            waits = [follow(label, link, path) for label, path in pages.items()]
            with timed("duto status"):
                subprocess.run(command(url, "status"), check=True, capture_output=True)
            ratios = []
            for pair in range(options.pairs):
                # The order alternates, so that a drift favours neither.
                order = (False, True) if pair % 2 else (True, False)
                pace = {on: throughput(url, link, options.seconds, is_open=on) for on in order}
                ratios.append(pace[True] / pace[False])
                print(f"hops a second: {pace[False]:,.0f} closed, {pace[True]:,.0f} open")
            # The longest search: through a history that is full by now, then through the pipes.
            waits.append(follow("trace of an unknown id", link, "api/trace?id=unknown"))
    print(f"the slowest request took {max(waits):.3f} s, and should take under a second")
    print(
        f"open / closed: median {statistics.median(ratios):.3f}, "
        f"from {min(ratios):.3f} to {max(ratios):.3f}"
    )


if __name__ == "__main__":
    main()
