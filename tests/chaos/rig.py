"""A broker, a proxy, two runners and a sender, kept going while they are harmed."""

import os
import signal
import struct
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count

import duto
from duto.brokers import broker_class, open_broker
from duto.brokers.interface import Store
from tests.chaos.checker import KEYS, Evidence, Ledger
from tests.project import PATIENCE, Command
from tests.proxy import Proxy
from tests.servers.azure import VARIABLE

LEASE_SECONDS = 1
STORE_ONLY_PIPES = [
    *("worked", "bursts", "relayed", "entries", "checked", "checked.batches"),
    *("rows", "large", "endless"),
]
PULSE = struct.Struct("dqq")


class Stalled(Exception):
    pass


class Seat:
    """The place of one runner, which is filled again whenever it ends."""

    def __init__(self, folder, name, environment):
        self._folder = folder
        self._pulse = folder / f"{name}.pulse"
        self._pulse.write_bytes(bytes(PULSE.size))
        self._environment = {**environment, "CHAOS_PULSE": str(self._pulse)}
        self._logs = (folder / f"{name}-{number}.log" for number in count())
        self.start()

    def start(self):
        arguments = [sys.executable, "-m", "duto", "run", "app.py", "--lease", str(LEASE_SECONDS)]
        arguments += ["--workers", "2"]
        self.runner = Command(arguments, next(self._logs), cwd=self._folder, env=self._environment)
        self.started_at = time.monotonic()
        self.thaw_at = None
        self.is_stopping = False

    def pulse(self):
        """When its latest call began, the worker that made it, and the number last worked on."""
        return PULSE.unpack(self._pulse.read_bytes())

    def has_worked_since(self, moment):
        is_able = self.thaw_at is None and not self.is_stopping
        return is_able and self.pulse()[0] > max(moment, self.started_at + 0.05)

    def thaw(self):
        self.runner.send_signal(signal.SIGCONT)
        self.thaw_at = None

    def kill(self):
        self.runner.kill()
        self.runner.wait()


class Rig(ExitStack):
    def __init__(self, server, folder, code):
        super().__init__()
        self.server = server
        self.url = server.new_url()
        self.evidence = Evidence(issubclass(broker_class(self.url), Store))
        self.crashes = []
        """The end of the log of each runner that ended unasked, or badly."""
        self.seats = []
        self.proxy = None
        self._folder = folder
        self._jobs = {}
        self._endless = []
        self._has_sent_enough = threading.Event()
        (folder / "app.py").write_text(code)
        (folder / "drop").mkdir()

    def __enter__(self):
        url, environment = self.url, dict(os.environ)
        if hasattr(self.server, "port"):
            self.proxy = self.enter_context(Proxy(self.server.port))
            url = self.proxy.in_front_of(url)
            if VARIABLE in environment:
                environment[VARIABLE] = self.proxy.in_front_of(environment[VARIABLE])
        environment |= {"DUTO_URL": url, "CHAOS_STORE": str(self.evidence.is_store)}
        for name in ("left", "right"):
            self.seats.append(Seat(self._folder, name, environment))
            self.callback(self.seats[-1].kill)
        self._sender = threading.Thread(target=self._send, args=(url,), daemon=True)
        self._sender.start()
        self.callback(self._has_sent_enough.set)
        return self

    def wait(self, condition):
        """Keep the seats filled until a condition holds, and give its value."""
        deadline = time.monotonic() + PATIENCE
        while True:
            for seat in self.seats:
                if seat.thaw_at is not None and time.monotonic() > seat.thaw_at:
                    seat.thaw()
                if (code := seat.runner.poll()) is not None:
                    if code or not seat.is_stopping:
                        self.crashes.append(f"exit code {code}: {seat.runner.log[-600:]}")
                    seat.start()
            if value := condition():
                return value
            if time.monotonic() > deadline:
                raise Stalled
            time.sleep(0.005)

    def pause(self, seconds):
        end = time.monotonic() + seconds
        self.wait(lambda: time.monotonic() > end)

    def busy_seats(self):
        """Wait until a call begins, so that the next fault meets work in flight."""
        since = time.monotonic()
        return self.wait(lambda: [seat for seat in self.seats if seat.has_worked_since(since)])

    def gather(self):
        """Let the runners finish unaided, then read what the pipes hold."""
        self._has_sent_enough.set()
        (self._folder / "enough").touch()
        evidence = self.evidence
        inner = ["orders", "parts", "events", *STORE_ONLY_PIPES * evidence.is_store]
        with closing(open_broker(self.url)) as broker:
            self._wait_for_quiet(broker, inner)
            for seat in self.seats:
                seat.kill()
            for pipe, depth in broker.depths(inner).items():
                evidence.left |= {f"in {pipe}": depth.load, f"dead in {pipe}": depth.dead}
            if evidence.is_store:
                evidence.left["open groups"] = broker.open_groups("worked", 1).count
        app = duto.Pipeline(url=self.url)
        for pipe in ("log", "books", "copies") if evidence.is_store else ("log", "worked"):
            with app.pipe(pipe).receive(limit=10**8, wait=0 if evidence.is_store else 1) as arrived:
                evidence.outputs[pipe] = [message.body for message in arrived]
        if evidence.is_store:
            evidence.ledger = self._ledger(app)
            del evidence.left["dead in entries"]
            evidence.folder.counted = _bodies(app, "counted")
            evidence.folder.latest = _bodies(app, "latest")
            evidence.cancelled = [app.job(job.id).status().state for job in self._endless]
        for number, (reply, id) in self._jobs.items():
            job = app.job(id)
            if (status := job.status()).state == "done":
                evidence.replies[number] = job.results()
                evidence.outputs[reply] += evidence.replies[number]
            else:
                evidence.left[f"in job {number}, which is {status.state}"] = status.pending or 1
        app.close()
        return evidence

    def _ledger(self, app):
        ends, files, refused = (_bodies(app, pipe) for pipe in ("ends", "files", "refused"))
        dead = [letter.body for letter in app.pipe("entries").dead()]
        calls = self._folder / "batches"
        lines = calls.read_text().splitlines() if calls.exists() else []
        return Ledger(ends, files, refused, dead, [tuple(line.split(" ", 1)) for line in lines])

    def _wait_for_quiet(self, broker, pipes):
        # On a plain queue the counts are no snapshot, and those of a dead runner come late.
        looks_needed = 1 if self.evidence.is_store else 30
        quiet_looks, before, changed_at = 0, None, time.monotonic()
        while quiet_looks < looks_needed and time.monotonic() < changed_at + PATIENCE:
            self.pause(0.1)
            is_sending = self._sender.is_alive()
            if self.evidence.is_store:
                ends, counted, latest = broker.depths(["ends", "counted", "latest"]).values()
                is_sending |= not ends.ready or counted.ready < self.evidence.folder.rows
                is_sending |= latest.delayed > 0
            depths = broker.depths(pipes)
            is_quiet = not is_sending and not any(depth.work for depth in depths.values())
            quiet_looks = quiet_looks + 1 if is_quiet else 0
            if depths != before:
                before, changed_at = depths, time.monotonic()

    def _send(self, url):
        app, evidence = duto.Pipeline(url=url), self.evidence
        orders = app.pipe("orders")
        backlog = 20 if url.startswith("azure") else 120
        while not self._has_sent_enough.wait(0.01):
            if evidence.sent - max(seat.pulse()[2] for seat in self.seats) < backlog:
                numbers = range(evidence.sent, evidence.sent + backlog // 4)
                evidence.sent = numbers.stop
                if evidence.is_store and numbers.start // len(numbers) % 2:
                    self._submit(orders, numbers)
                    self._drop_file()
                    self._cancel_endless()
                    submit = partial(app.pipe("endless").submit, 0, dedupe=f"endless {numbers}")
                    self._endless.append(_until_answered(submit))
                    continue
                try:
                    orders.send_many(duto.Message(n, key=str(n % KEYS)) for n in numbers)
                except duto.DutoError:
                    evidence.unsure.update(numbers)
        self._cancel_endless()

    def _drop_file(self):
        folder, hidden = self.evidence.folder, self._folder / "drop" / ".next"
        numbers = range(folder.rows, folder.rows + 10)
        hidden.write_text("number\n" + "".join(f"{number}\n" for number in numbers))
        hidden.rename(hidden.with_name(f"{numbers.start}.csv"))
        folder.rows = numbers.stop

    def _cancel_endless(self):
        for job in self._endless[-1:]:
            _until_answered(job.cancel)

    def _submit(self, orders, numbers):
        for number in numbers:
            reply = "copies" if number % 20 == 7 else "books"
            options = {"reply": reply, "key": str(number % KEYS), "dedupe": str(number)}
            job = _until_answered(partial(orders.submit, number, **options))
            self._jobs[number] = reply, job.id


def _until_answered(call):
    """For a call that is harmless to repeat, such as a submit with a dedupe key."""
    while True:
        with suppress(duto.BrokerError):
            return call()


def _bodies(app, pipe):
    return [message.body for message in app.pipe(pipe).peek(limit=10**8)]
