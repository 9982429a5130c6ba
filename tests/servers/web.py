"""The programs that stand in front of a dashboard, or read from it."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress

from tests.project import eventually
from tests.servers import MissingBinary, Server, free_port


class WebServer(Server):
    def __init__(self, folder):
        super().__init__(folder)
        self.port = free_port()
        self._process = None

    def serve(self, name, package, *arguments):
        binary = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
        if binary is None:
            raise MissingBinary(f"{name} is not installed. Run: apt-get install {package}")
        with (self.folder / "server.log").open("a") as log:
            self._process = subprocess.Popen(
                [binary, *arguments], cwd=self.folder, stdin=subprocess.DEVNULL, stderr=log
            )
        eventually(self._listens)

    def _listens(self):
        assert self._process.poll() is None, (self.folder / "server.log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()


class Nginx(WebServer):
    """One process, with these `location` blocks."""

    def __init__(self, folder, locations):
        super().__init__(folder)
        self._locations = locations

    def start(self):
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (self.folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {} http { access_log off; "
            + "".join(f"{kind}_temp_path {kind}; " for kind in kinds)
            + f"server {{ listen 127.0.0.1:{self.port}; {self._locations} }} }}"
        )
        self.serve("nginx", "nginx-light", "-p", self.folder, "-c", "nginx.conf", "-e", "stderr")


class Prometheus(WebServer):
    """It scrapes with this one `job`."""

    def __init__(self, folder, job):
        super().__init__(folder)
        self._job = job

    def start(self):
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [self._job]}
        (self.folder / "prometheus.yml").write_text(json.dumps(config))
        self.serve(
            *("prometheus", "prometheus", "--config.file=prometheus.yml"),
            *("--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{self.port}"),
        )
