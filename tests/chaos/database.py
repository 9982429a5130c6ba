"""Kill workers, runners, the broker and the database, while each message writes one row.

Messages are sent inside transactions of that database, of which some are rolled back.
"""

import argparse
import os
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil

import duto
from duto.brokers import broker_class, open_broker
from duto.brokers.interface import Store
from tests.chaos import faults
from tests.chaos.rig import Seat, Stalled
from tests.conftest import SERVERS, Servers
from tests.database.sites import KINDS, Site
from tests.project import PATIENCE
from tests.servers.mariadb import MariaDB

PIPELINE = """
import os
import struct
import time

import duto

app = duto.Pipeline(database={connect})
pulse = os.open(os.environ["CHAOS_PULSE"], os.O_WRONLY)
OPTIONS = dict(transaction={transaction}, attempts=1000, backoff=0.05, workers=1)


def die_once():
    if not os.path.exists("died"):
        os.mkdir("died")
        os._exit(1)


def write(numbers, db):
    os.pwrite(pulse, struct.pack("dqq", time.monotonic(), os.getpid(), 0), 0)
    for number in numbers:
        db.cursor().execute(f"INSERT INTO ledger VALUES ({{number:d}})")
    {commit}


@app.filter("singles", to="booked", **OPTIONS)
def single(number: int, *, db={db}) -> int:
    write([number], db)
    return number


@app.filter("batched", to="booked", batch=7, batch_wait=0.01, **OPTIONS)
def batch(numbers: list[int], *, db={db}) -> list[int]:
    write(numbers, db)
    return numbers
"""
FAULTS = {"worker": 10, "relay": 2, "runner": 3, "broker": 1, "database": 2}
SENDS_A_TRANSACTION = 10


class Result(NamedTuple):
    kills: Counter
    rows: int
    rolled_back: int
    seconds: float
    violations: dict


class Trial(ExitStack):
    def __init__(self, broker, site, folder, code):
        super().__init__()
        self._broker, self._site = broker, site
        self._url = broker.new_url()
        self.app = duto.Pipeline(url=self._url, database=site.connect)
        self.callback(self.app.close)
        self.committed = self.allowed = self.rolled_back = 0
        self.crashes = []
        self._is_over = threading.Event()
        site.sql("CREATE TABLE sent (first integer PRIMARY KEY)")
        (folder / "app.py").write_text(code)
        environment = {**os.environ, "DUTO_URL": self._url}
        self._seats = [Seat(folder, name, environment) for name in ("left", "right")]
        for seat in self._seats:
            self.callback(seat.kill)
        self.callback(self._is_over.set)
        threading.Thread(target=self._send, daemon=True).start()

    def kill(self, what, share, random):
        """Let `share` more messages in, and kill while they are being written."""
        since, self.allowed = time.monotonic(), self.allowed + share
        busy = self._wait(
            lambda: (
                [seat for seat in self._seats if seat.has_worked_since(since)]
                or (self.committed >= self.allowed and time.monotonic() > since + 3 and self._seats)
            )
        )
        seat = random.choice(busy)
        time.sleep(random.uniform(0, share / 5000))
        if what == "runner":
            seat.kill()
            seat.start()
        elif what in ("broker", "database"):
            server = self._broker if what == "broker" else self._site.server
            server.kill()
            server.start()
        else:
            with suppress(psutil.NoSuchProcess):
                for worker in seat.runner.descendants():
                    is_relay = "outbox" in worker.cmdline()
                    if is_relay if what == "relay" else worker.pid == seat.pulse()[1]:
                        worker.kill()
                        return True
            return False
        return True

    def finish(self, total):
        """The numbers in the ledger, and those that came out of the filters."""
        self.allowed = total
        is_store = issubclass(broker_class(self._url), Store)
        quiet_looks = 0
        with closing(open_broker(self._url)) as broker:

            def is_quiet():
                nonlocal quiet_looks
                time.sleep(0.1)
                is_sent = self.committed >= total and not self._site.count("duto_outbox")
                depths = broker.depths(["singles", "batched"]).values()
                quiet_looks = quiet_looks + 1 if is_sent and not any(d.work for d in depths) else 0
                return quiet_looks >= (1 if is_store else 30)

            self._wait(is_quiet, PATIENCE + total / 50)
        with self.app.pipe("booked").receive(limit=10**8, wait=0 if is_store else 2) as arrived:
            messages = list(arrived)
        if not is_store:  # There a hop is at least once, and a repeat has the same id.
            messages = {message.id: message for message in messages}.values()
        return self._site.ledger(), [message.body for message in messages]

    def _wait(self, condition, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            for seat in self._seats:
                if (code := seat.runner.poll()) is not None:
                    self.crashes.append(f"exit code {code}: {seat.runner.log[-600:]}")
                    seat.start()
            if time.monotonic() > deadline:
                raise Stalled
            time.sleep(0.002)
        return value

    def _send(self):
        while not self._is_over.wait(0.005):
            # After an error, the table `sent` shows whether the commit went through.
            with suppress(Exception), closing(self._site.connect()) as connection:
                while self.committed < self.allowed:
                    self._send_some(connection)

    def _send_some(self, connection):
        """Negative numbers are rolled back, with their transaction or to a savepoint."""
        cursor, first = connection.cursor(), self.committed
        numbers = range(first, min(first + SENDS_A_TRANSACTION, self.allowed))
        pipe = self.app.pipe("batched" if first // SENDS_A_TRANSACTION % 2 else "singles")
        pipe.send(-1 - first, connection=connection)
        connection.rollback()
        cursor.execute("SELECT count(*) FROM sent")
        if (sent := cursor.fetchall()[0][0]) > first:
            self.committed = sent
            return
        cursor.execute(f"INSERT INTO sent VALUES {', '.join(f'({n})' for n in numbers)}")
        pipe.send_many(numbers, connection=connection)
        cursor.execute("SAVEPOINT doubtful")
        pipe.send(-2 - first, connection=connection)
        cursor.execute("ROLLBACK TO SAVEPOINT doubtful")
        connection.commit()
        self.committed, self.rolled_back = numbers.stop, self.rolled_back + 2


def trial(broker, site, folder, messages, kills, seed, *, transaction=True):
    """Without `transaction`, the filters commit by themselves and one dies, so it must fail."""
    began, random, done = time.monotonic(), Random(seed), Counter()
    code = PIPELINE.format(
        connect=site.connect_code,
        transaction=transaction,
        db="None" if transaction else f"({site.connect_code})()",
        commit="" if transaction else "db.commit(); die_once()",
    )
    weights = {what: n for what, n in FAULTS.items() if what != "database" or site.server}
    schedule = faults.schedule(weights, kills, random)
    with Trial(broker, site, folder, code) as rig:
        try:
            for what in schedule:
                done[what] += rig.kill(what, messages // kills, random)
            rows, outputs = rig.finish(messages)
        except Stalled:
            return Result(done, 0, 0, time.monotonic() - began, {"stalled": rig.crashes or ["-"]})
    violations = {"crashed": rig.crashes}
    for kind, numbers in (("rows", rows), ("outputs", outputs)):
        counts = Counter(numbers)
        violations[f"lost {kind}"] = [n for n in range(messages) if not counts[n]]
        violations[f"doubled {kind}"] = [n for n, count in counts.items() if count > 1]
        violations[f"rolled-back {kind}"] = [n for n in counts if n < 0]
    found = {kind: examples for kind, examples in violations.items() if examples}
    return Result(done, len(rows), rig.rolled_back, time.monotonic() - began, found)


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos.database", description=__doc__)
    parser.add_argument("--database", choices=KINDS, default="postgres")
    parser.add_argument("--broker", choices=["redis", "postgres", "rabbitmq"], default="redis")
    parser.add_argument("--messages", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="duto-chaos-"))
    with closing(Servers()) as servers:
        kind = {"postgres": SERVERS["postgres"], "mariadb": MariaDB}.get(options.database)
        site = Site(options.database, folder, kind and servers.start(kind))
        if kind is MariaDB:
            site.server.settle()
        broker = servers.start(SERVERS[options.broker])
        result = trial(broker, site, folder, options.messages, options.kills, options.seed)
    print(f"{options.messages:,} messages on {options.broker} wrote {result.rows:,} rows", end="")
    print(f" to {options.database} in {result.seconds:.0f} s.")
    print(f"Sends rolled back: {result.rolled_back:,}. Kills: {dict(result.kills)}.")
    for kind, examples in result.violations.items():
        print(f"FAILED: {len(examples)} {kind}, such as {examples[:3]}. The logs are in {folder}.")
    if not result.violations:
        shutil.rmtree(folder)
    return bool(result.violations)


if __name__ == "__main__":
    sys.exit(main())
