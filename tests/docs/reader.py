"""Follows a page as a reader would: saves its files, and types its commands."""

import doctest
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tomllib
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.project import PATIENCE, Command, eventually
from tests.servers import free_port

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("docs/**/*.md"))]
EXAMPLE_URL = re.compile(r"(postgresql|redis|amqp)://[^\s'\"]*example\.com[^\s'\"]*")
SERVER_OF = {"postgresql": "postgres", "redis": "redis", "amqp": "rabbitmq"}
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class Block(NamedTuple):
    language: str
    text: str
    file: str | None
    """Named by a comment in its first line, or at the end of the sentence before it."""


def blocks_of(page):
    pattern = r"(?ms)(?:`([\w./]+\.\w+)`:\n\n)?^ *```(\w*)\n(.*?)^ *```"
    for named, language, text in re.findall(pattern, (ROOT / page).read_text("utf-8")):
        comment = re.match(r"# ([\w/]+\.py)\b", text)
        yield Block(language, text, comment[1] if comment else named or None)


def only_block(page, language):
    [text] = [block.text for block in blocks_of(page) if block.language == language]
    return text


class Reader:
    """Example hosts become the test's own servers, and example ports become free ones."""

    def __init__(self, folder, servers):
        self.folder, self._servers = folder, servers
        self._urls, self._ports, self._background = {}, {}, []
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._environment = {**os.environ, "PATH": path}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self._background:
            with suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)
            command.wait()
            print(command.args, command.log)

    def save(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        is_continued = text.partition("\n")[0].endswith(", continued")
        path.write_text((path.read_text() if is_continued else "") + self._local(text), "utf-8")

    def follow(self, block):
        text = block.text.replace("\\\n", "")
        if block.language == "console":
            for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text):
                self.type(command, shown)
        else:
            for command in text.splitlines():
                self.type(command)

    def type(self, line, shown="..."):
        command, _, remark = (part.strip() for part in line.partition("  # "))
        if re.match(r"pip|apt-get|make|python -m tests", command):
            return _check_without_running(shlex.split(command))
        command = self._local(command)
        if command.endswith("&"):
            return self.start(command.removesuffix("&"))
        if command.startswith("kill %"):
            stopped = self._background[int(command[-1]) - 1]
            os.killpg(stopped.pid, signal.SIGTERM)
            return stopped.finish()
        is_export = command.startswith("export ")
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", f"{command}; env -0" if is_export else command],
            cwd=self.folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=PATIENCE,
        )
        assert done.returncode == (3 if "exits 3" in remark else 0), f"{command}\n{done.stdout}"
        if is_export:
            self._environment = dict(each.split("=", 1) for each in done.stdout.split("\0")[:-1])
        else:
            is_right = doctest.OutputChecker().check_output(shown, done.stdout, LOOSELY)
            assert is_right, f"{command}\n{done.stdout}"
        return None

    def start(self, command):
        started = Command(
            ["bash", "-c", command],
            self.folder / f"background-{len(self._background)}.log",
            cwd=self.folder,
            env=self._environment,
            start_new_session=True,
        )
        self._background.append(started)
        ports = [port for port in self._ports.values() if port in command]

        def is_ready():
            assert started.poll() is None, started.log
            is_running = "duto run" not in command or "Running" in started.log
            return is_running and all(map(_is_listening, ports))

        eventually(is_ready)

    def _local(self, text):
        def url(match):
            if match[0] not in self._urls:
                server = self._servers.shared(SERVER_OF[match[1]])
                # Another client may be given a PostgreSQL URL that has no options of Duto's.
                is_bare = match[1] == "postgresql" and "?" not in match[0]
                self._urls[match[0]] = _new_database(server) if is_bare else server.new_url()
            return self._urls[match[0]]

        def port(match):
            return self._ports.setdefault(match[0], str(free_port()))

        text = re.sub(r"\b80[08]0\b", port, text.replace("0.0.0.0", "127.0.0.1"))
        if account := re.search(r"DefaultEndpointsProtocol=[^']*", text):
            text = text.replace(account[0], self._servers.shared("azure").connection_string)
        return EXAMPLE_URL.sub(url, text)


def _new_database(server):
    server.sql(f"CREATE DATABASE {(name := f'shop_{uuid.uuid4().hex}')}")
    return server.url(name)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


def _check_without_running(words):
    """These install things, or run the tests themselves."""
    if words[0] == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        extras = re.findall(r"\w+", words[2].partition("[")[2])
        assert set(extras) <= set(project["optional-dependencies"])
    elif words[0] == "apt-get":
        assert set(words[2:]) <= set((ROOT / ".ci/run").read_text().split())
    else:
        dry = [*words, "--dry-run"] if words[0] == "make" else [sys.executable, *words[1:], "-h"]
        subprocess.run(dry, cwd=ROOT, check=True, capture_output=True)
