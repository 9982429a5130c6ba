import os
import shutil
import signal
import subprocess
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

from tests.project import eventually, is_running
from tests.servers import MissingBinary, Server, free_port

USER = "duto"
PASSWORD = "s3cret-word"


def find_binary(name, package):
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: float(p.parent.name))
    places = [*os.get_exec_path(), *map(str, reversed(versions)), "/usr/sbin"]
    if (found := shutil.which(name, path=os.pathsep.join(places))) is None:
        raise MissingBinary(f"{name} is not installed. Run: apt-get install {package}")
    return found


class Daemon(Server):
    """A program that speaks PostgreSQL's protocol, and refuses to run as root."""

    stop_signal = getattr(signal, "SIGQUIT", None)  # Importable on Windows, where none starts.

    def __init__(self, folder):
        super().__init__(folder)
        self.port = free_port()
        self._process = None
        self._identity = {}
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
            self._identity = {"user": "nobody", "group": 65534, "extra_groups": []}

    def url(self, database="postgres", user=USER, password=PASSWORD):
        """A URL that psycopg takes too."""
        return f"postgresql://{user}:{password}@127.0.0.1:{self.port}/{database}"

    def new_url(self):
        return f"{self.url()}?namespace=test_{uuid.uuid4().hex}"

    def write(self, name, text):
        """A file that only the server may read."""
        path = self.folder / name
        path.write_text(text)
        path.chmod(0o600)
        if self._identity:
            shutil.chown(path, self._identity["user"])
        return path

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def spawn(self, *command):
        with (self.folder / "server.log").open("a") as log:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._identity,
            )

    def serve(self, *command, has_failed=lambda: False):
        self._process = self.spawn(*command)
        eventually(lambda: has_failed() or self._answers())

    def _answers(self):
        assert self._process.poll() is None, self.log
        with suppress(psycopg.OperationalError), psycopg.connect(self.url(), connect_timeout=5):
            return True
        return False

    def freeze(self):
        # The parent first, so that it starts no more.
        self._process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED)
        self._signal_all(signal.SIGSTOP)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def kill(self):
        self.freeze()
        killed = self._signal_all(signal.SIGKILL)
        self._process.wait()
        eventually(lambda: not any(is_running(process.pid) for process in killed))

    def stop(self):
        if self._process is None or self._process.poll() is not None:
            return
        self.thaw()
        self._process.send_signal(self.stop_signal)
        try:
            self._process.wait(20)
        except subprocess.TimeoutExpired:
            self.kill()

    def _signal_all(self, number):
        parent = psutil.Process(self._process.pid)
        processes = [*parent.children(recursive=True), parent]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return processes


class Postgres(Daemon):
    scheme = "postgresql"

    def __init__(self, folder, **settings):
        super().__init__(folder)
        self.settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            # The default leaves files in /dev/shm after a kill.
            "dynamic_shared_memory_type": "mmap",
            **settings,
        }

    def tool(self, name):
        """A program of the server's own version."""
        return Path(find_binary("postgres", "postgresql")).resolve().with_name(name)

    def start(self, has_failed=lambda: False):
        data = self.folder / "data"
        if not data.exists():
            made = self.spawn(
                self.tool("initdb"),
                *("--pgdata", data, "--encoding=UTF8", "--locale=C", "--no-sync"),
                *("--auth=scram-sha-256", "--username", USER),
                *("--pwfile", self.write("password", PASSWORD)),
            )
            assert made.wait() == 0, self.log
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        self.serve(self.tool("postgres"), "-D", data, *settings, has_failed=has_failed)

    def sql(self, statement, *arguments):
        """Run a statement as the superuser, and give its rows."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement, arguments or None)
            return cursor.fetchall() if cursor.description is not None else None


class PgBouncer(Daemon):
    """Transaction pooling in front of a server, with fewer connections to it than clients."""

    stop_signal = signal.SIGTERM
    pool_size = 3

    def __init__(self, folder, server):
        super().__init__(folder)
        self._server = server

    def start(self):
        users = self.write("users.txt", f'"{USER}" "{PASSWORD}"\n')
        settings = self.write(
            "pgbouncer.ini",
            f"[databases]\npostgres = host=127.0.0.1 port={self._server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            f"unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = {users}\n"
            f"pool_mode = transaction\ndefault_pool_size = {self.pool_size}\n"
            "server_round_robin = 1\n",
        )
        self.serve(find_binary("pgbouncer", "pgbouncer"), settings)
