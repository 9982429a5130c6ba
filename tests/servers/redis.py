import os
import shutil
import signal
import socket
import subprocess
import time
import uuid
from contextlib import suppress

import psutil

from tests.servers import MissingBinary, Server, free_port


class RedisServer(Server):
    """Redis or Valkey. `settings` are more of its options, with _ for -."""

    scheme = "redis"

    def __init__(self, folder, **settings):
        super().__init__(folder)
        self.port = free_port()
        self._settings = {
            "bind": "127.0.0.1",
            "port": self.port,
            "dir": folder,
            "appendonly": "yes",
            "appendfsync": "always",
            "save": "",
            **settings,
        }
        self._log_path = folder / "server.log"
        self._process = None

    def start(self):
        self.launch()
        deadline = time.monotonic() + 90
        while not self._answers():
            assert self._process.poll() is None, self._log_path.read_text()
            assert time.monotonic() < deadline, self._log_path.read_text()
            time.sleep(0.01)

    def launch(self):
        """Start, without waiting for it to load its data."""
        arguments = [_binary()]
        for name, value in self._settings.items():
            arguments += [f"--{name.replace('_', '-')}", str(value)]
        with self._log_path.open("a") as log:
            self._process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def kill(self):
        if self._process is None:
            return
        # Frozen first, so that it starts no child to rewrite its log after they were listed.
        self.freeze()
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._process = None

    def stop(self):
        self.kill()

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def new_url(self):
        return f"redis://127.0.0.1:{self.port}/0?namespace={uuid.uuid4().hex}"

    def _signal(self, number):
        if self._process.poll() is None:
            server = psutil.Process(self._process.pid)
            for process in [*server.children(), server]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 5) as probe:
            probe.sendall(b"PING\r\n")
            return probe.recv(100).startswith((b"+PONG", b"-NOAUTH"))
        return False


def _binary():
    for folder in [*os.get_exec_path(), "/usr/bin"]:
        for name in ("redis-server", "valkey-server"):
            if found := shutil.which(name, path=folder):
                return found
    raise MissingBinary("Redis is not installed: apt-get install redis-server")
