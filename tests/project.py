"""A user's folder, driven through the real command line."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import closing, suppress

import apsw
import msgspec
import psutil

import duto
from duto.brokers import broker_class
from duto.brokers.interface import Feature
from duto.cli.options import connect
from duto.control.status import read_status

PATIENCE = 90

PRELUDE = '''\
import asyncio, os, signal, subprocess, sys, time
from dataclasses import dataclass
from pathlib import Path

import duto

app = duto.Pipeline()


def note(name, line=""):
    """Leave a line for the test to read."""
    with open(f"{name}.notes", "a", encoding="utf-8") as notes:
        notes.write(f"{line}\\n")


def wait_for(flag):
    while not Path(flag).exists():
        time.sleep(0.02)

'''

# As the keyboard does, this signals every process of a Windows console.
PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def eventually(check, seconds=PATIENCE):
    """Wait for a condition, and give its value."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _is_locked(path):
    time.sleep(0.1)  # For the signal to reach every thread.
    with suppress(apsw.BusyError), closing(apsw.Connection(path)) as connection:
        connection.execute("BEGIN IMMEDIATE; ROLLBACK")
        return False
    return True


class Command(subprocess.Popen):
    """A command in the background."""

    def __init__(self, arguments, log_path, **options):
        self._log_path = log_path
        # On Windows, a console of its own keeps its Ctrl-C from the other tests.
        options["creationflags"] = getattr(subprocess, "CREATE_NO_WINDOW", 0)
        with log_path.open("w") as log:
            super().__init__(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)

    @property
    def log(self):
        return self._log_path.read_text("utf-8", "replace")

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def finish(self, code=0):
        assert self.wait(PATIENCE) == code, self.log

    def interrupt(self):
        if os.name == "posix":
            self.send_signal(signal.SIGINT)
        else:
            subprocess.run([sys.executable, "-Sc", PRESS_CTRL_C, str(self.pid)], check=True)

    def terminate(self):
        """Ask it to stop. On Windows, `Popen.terminate` would kill it."""
        super().terminate() if os.name == "posix" else self.interrupt()

    def stop(self):
        self.terminate()
        self.finish()


class Project:
    def __init__(self, folder, url):
        self.folder = folder
        self.url = url
        self.app = duto.Pipeline(url=url)
        self._commands = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_commands()
        for command in self._commands:
            print(f"--- {command.args[3:]}\n{command.log[-4000:]}")

    def kill_commands(self):
        for command in self._commands:
            command.kill()
            command.wait()

    @property
    def environment(self):
        return {**os.environ, "DUTO_URL": self.url}

    def write(self, code, name="app.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(code), "utf-8")

    def touch(self, flag):
        (self.folder / flag).touch()

    def notes(self, name):
        path = self.folder / f"{name}.notes"
        return path.read_text("utf-8").splitlines() if path.exists() else []

    def python(self, *arguments, code=0, input=None):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment,
            input=input or "",
            capture_output=True,
            encoding="utf-8",
            errors="backslashreplace",
            timeout=2 * PATIENCE,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def duto(self, *arguments, code=0, input=None):
        return self.python("-m", "duto", *arguments, code=code, input=input)

    def spawn(self, *arguments, wrapper=(), program=("-m", "duto")):
        command = Command(
            [*wrapper, sys.executable, *program, *map(str, arguments)],
            self.folder / f"command-{len(self._commands)}.log",
            cwd=self.folder,
            env=self.environment,
        )
        self._commands.append(command)
        return command

    def start(self, *options):
        return self.spawn("run", "app.py", *options)

    def drain(self, *options, code=0):
        return self.duto("run", "app.py", "--drain", *options, code=code)

    def send(self, pipe, bodies):
        return self.app.pipe(pipe).send_many(bodies)

    def bodies(self, pipe):
        return [message.body for message in self.app.pipe(pipe).peek(limit=10**7)]

    def assert_once(self, pipe, expected):
        """Each body once or, where a hop is not atomic, at least once with one id."""
        with self.app.pipe(pipe).receive(limit=10**7, wait=1) as arrivals:
            messages = list(arrivals)
        if Feature.ATOMIC_HOP not in broker_class(self.url).features:
            messages = {message.id: message for message in messages}.values()
        assert sorted(message.body for message in messages) == sorted(expected)

    def freeze_between_commits(self, runner):
        """On SQLite, a runner that is frozen inside a commit stalls everyone."""
        runner.send_signal(signal.SIGSTOP)
        while self.url.startswith("sqlite") and _is_locked(self.url.removeprefix("sqlite:///")):
            runner.send_signal(signal.SIGCONT)
            time.sleep(0.01)
            runner.send_signal(signal.SIGSTOP)

    def status(self):
        """What `duto status --json` prints, without the cost of a process."""
        locator = connect(self.url)
        with closing(locator.connections):
            return json.loads(msgspec.json.encode(read_status(locator)))

    def dead(self, pipe):
        listing = self.duto("dead", "list", pipe, "--json").stdout
        return [json.loads(line) for line in listing.splitlines()]
