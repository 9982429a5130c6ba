"""Starts a slow, touchy web server on this machine and fetches its pages through the pipeline."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PIPELINE = Path(__file__).resolve().with_name("pipeline.py")
PAGES = 30

turned_away: set[int] = set()


class Squares(BaseHTTPRequestHandler):
    """Answers /N with N squared. Every tenth page is refused once, as a busy server would."""

    def do_GET(self) -> None:
        number = int(self.path.removeprefix("/"))
        if number % 10 == 0 and number not in turned_away:
            turned_away.add(number)
            self.send_response(HTTPStatus.TOO_MANY_REQUESTS)
            self.send_header("Retry-After", "1")
            self.end_headers()
            return
        time.sleep(0.3)
        self.send_response(HTTPStatus.OK)
        self.end_headers()
        self.wfile.write(str(number**2).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = PAGES


def main() -> None:
    with Server(("127.0.0.1", 0), Squares) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{n}" for n in range(1, PAGES + 1)]
        Path(folder, "urls.txt").write_text("\n".join(urls))
        environment = os.environ | {"DUTO_URL": "sqlite:///duto.db", "no_proxy": "127.0.0.1"}
        for arguments in (
            ["send", "urls", "--file", "urls.txt"],
            ["run", str(PIPELINE), "--drain"],
            ["receive", "pages"],
        ):
            print("\n$ python -m duto", *arguments, file=sys.stderr)
            command = [sys.executable, "-m", "duto", *arguments]
            subprocess.run(command, cwd=folder, env=environment, check=True)
        server.shutdown()


if __name__ == "__main__":
    main()
