import base64
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
import uuid
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.servers import MissingBinary, Server, free_port

ACCOUNT = "dutotests"
VARIABLE = "AZURE_STORAGE_CONNECTION_STRING"


class AzuriteServer(Server):
    """Microsoft's emulator. `options` are more of its command line."""

    scheme = "azurequeue"

    def __init__(self, folder, options=()):
        super().__init__(folder)
        self.port = free_port()
        self.key = base64.b64encode(os.urandom(32)).decode()
        self.connection_string = (
            f"AccountName={ACCOUNT};AccountKey={self.key};"
            f"QueueEndpoint=http://127.0.0.1:{self.port}/{ACCOUNT}"
        )
        self._options = options
        self._log_path = folder / "server.log"
        self._process = None

    def start(self):
        arguments = [
            *(_binary(), "--queueHost", "127.0.0.1", "--queuePort", self.port),
            *("--location", self.folder, "--silent", "--disableTelemetry"),
            *("--skipApiVersionCheck", *self._options),
        ]
        with self._log_path.open("a") as log:
            self._process = subprocess.Popen(
                list(map(str, arguments)),
                env={**os.environ, "AZURITE_ACCOUNTS": f"{ACCOUNT}:{self.key}"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + 90
        while not self._answers():
            assert self._process.poll() is None, self._log_path.read_text()
            assert time.monotonic() < deadline, self._log_path.read_text()
            time.sleep(0.05)

    def kill(self):
        """With SIGTERM: unlike Azure, the emulator saves only on a timer and when it closes."""
        self.thaw()
        self._process.terminate()
        self._process.wait(90)

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        if os.environ.get(VARIABLE) == self.connection_string:
            del os.environ[VARIABLE]

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def new_url(self):
        """Also points this process, and those that it starts from now on, at this server."""
        os.environ[VARIABLE] = self.connection_string
        return f"azurequeue://?namespace={uuid.uuid4().hex[:12]}"

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 5):
            return True
        return False


class FaultyProxy(ThreadingHTTPServer):
    """Stands before the emulator, and fails the requests that `fault` chooses.

    `fault(method, path)` gives None, one of Azure's errors as a status and a code, or `HANG_UP`.
    """

    HANG_UP = (0, "")

    def __init__(self, azurite):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = azurite.port
        self.connection_string = azurite.connection_string.replace(
            f":{azurite.port}/", f":{self.server_port}/"
        )
        self.fault = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if fault == FaultyProxy.HANG_UP:
            self.close_connection = True
        elif fault:
            status, code = fault
            error = f"<Error><Code>{code}</Code><Message>Refused.</Message></Error>".encode()
            self.answer(status, {"x-ms-error-code": code, "Content-Type": "application/xml"}, error)
        else:
            with closing(HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                self.answer(reply.status, reply.headers, reply.read())

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


def _binary():
    installed = Path(__file__).parents[2] / ".venv/node_modules/.bin"
    if found := shutil.which("azurite-queue") or shutil.which("azurite-queue", path=installed):
        return found
    raise MissingBinary("Azurite is not installed: npm install --prefix .venv azurite@3.35.0")
