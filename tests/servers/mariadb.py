import getpass
import os
import shutil
import subprocess
import uuid
from contextlib import closing, suppress

from tests.project import eventually
from tests.servers import MissingBinary, Server, free_port


class MariaDB(Server):
    """An application's database. It is no broker, so it has no scheme."""

    def __init__(self, folder):
        super().__init__(folder)
        self.port = free_port()
        self._process = None
        self._log = folder / "server.log"

    def start(self):
        data = self.folder / "data"
        shared = ["--no-defaults", f"--datadir={data}", f"--user={getpass.getuser()}"]
        shared += ["--innodb-log-file-size=8M", "--innodb-buffer-pool-size=32M"]
        data.mkdir(exist_ok=True)
        # With no grant tables it needs no installation, which would take seconds.
        own = [f"--port={self.port}", "--bind-address=127.0.0.1", "--skip-grant-tables"]
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [_binary(), *shared, *own, f"--socket={self.folder}/socket"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        eventually(self._answers)

    def settle(self):
        """Its new files cannot be recovered after a kill until it has once stopped in order."""
        self._process.terminate()
        self._process.wait()
        self.start()

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def stop(self):
        self.kill()

    def connect(self, **options):
        import pymysql

        return pymysql.connect(host="127.0.0.1", port=self.port, user="root", **options)

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with closing(self.connect()) as connection:
            connection.cursor().execute(f"CREATE DATABASE {name} CHARACTER SET utf8mb4")
        return name

    def _answers(self):
        import pymysql

        assert self._process.poll() is None, self._log.read_text()
        with suppress(pymysql.OperationalError), closing(self.connect()):
            return True
        return False


def _binary():
    if found := shutil.which("mariadbd", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])):
        return found
    raise MissingBinary("MariaDB is not installed: apt-get install mariadb-server-core")
