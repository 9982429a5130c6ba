import os
import shutil
import signal
import socket
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

from tests.servers import MissingBinary, Server, free_port

DEBIAN = "/usr/lib/rabbitmq/bin"


class RabbitServer(Server):
    """`settings` are more keys of the rabbit application, each with an Erlang term."""

    scheme = "amqp"

    def __init__(self, folder, **settings):
        super().__init__(folder)
        self.port, self._node_port, self._epmd_port = free_port(), free_port(), free_port()
        self._settings = {"tcp_listeners": f'[{{"127.0.0.1", {self.port}}}]', **settings}
        self._cookie = uuid.uuid4().hex
        self._log_path = folder / "server.log"
        self._process = self._epmd = None

    def start(self):
        script = _script()
        terms = ", ".join(f"{{{name}, {term}}}" for name, term in self._settings.items())
        (self.folder / "rabbitmq.config").write_text(f"[{{rabbit, [{terms}]}}].")
        # Its own, or the server would leave a daemon behind that listens on every address.
        self._epmd = self._epmd or self._spawn(_erlang("epmd"))
        self._await(self._epmd, self._epmd_port)
        self._process = self._spawn(script)
        self._await(self._process, self.port)
        self.evaluate("rabbit:await_startup()")

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def stop(self):
        self.kill()
        if self._epmd is not None:
            self._epmd.kill()
            self._epmd.wait()
            self._epmd = None

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def new_url(self):
        vhost = uuid.uuid4().hex
        self.evaluate(f'ok = rabbit_vhost:add(<<"{vhost}">>, <<"test">>)')
        self.permit("guest", vhost, ".*")
        return f"amqp://guest:guest@127.0.0.1:{self.port}/{vhost}"

    def permit(self, user, vhost, pattern):
        texts = ", ".join(f'<<"{text}">>' for text in (user, vhost, *[pattern] * 3, "test"))
        self.evaluate(f"ok = rabbit_auth_backend_internal:set_permissions({texts})")

    def version(self):
        return tuple(map(int, self.evaluate("rabbit_misc:version()").strip('"').split(".")[:2]))

    def evaluate(self, expression):
        """As `rabbitmqctl eval`, which takes a second to start."""
        address = f"127.0.0.1:{self._node_port}"
        done = subprocess.run(
            [_erlang("erl_call"), "-address", address, "-c", self._cookie, "-R", "-e"],
            input=f"{expression}.\n",
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert done.stdout.startswith("{ok,"), done.stdout + done.stderr
        return done.stdout.strip()[4:-1].strip()

    def _spawn(self, program):
        folder = self.folder
        environment = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": folder,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": self._epmd_port,
            # Also for the short-lived nodes that the server starts.
            "ERL_AFLAGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            # Makes the script become the server, so that signals reach it.
            "RABBITMQ_ALLOW_INPUT": "true",
            "RABBITMQ_SERVER_ERL_ARGS": "-noinput +S 2 +sbwt none +sbwtdcpu none +sbwtdio none "
            f"-setcookie {self._cookie}",
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": self._node_port,
            "RABBITMQ_CONF_ENV_FILE": folder / "absent",
            "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.config",
            "RABBITMQ_ADVANCED_CONFIG_FILE": folder / "absent.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
            "RABBITMQ_MNESIA_BASE": folder / "data",
            "RABBITMQ_LOG_BASE": folder,
            "RABBITMQ_LOGS": "-",
        }
        with self._log_path.open("a") as log:
            return subprocess.Popen(
                [program],
                cwd=folder,
                env={name: str(value) for name, value in environment.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _await(self, process, port):
        deadline = time.monotonic() + 120
        while True:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), 5):
                return
            assert process.poll() is None, self._log_path.read_text()
            assert time.monotonic() < deadline, self._log_path.read_text()
            time.sleep(0.02)


def _script():
    found = shutil.which("rabbitmq-server")
    # Debian's wrapper would switch to the system's own user and folders.
    if found is None or Path(found).resolve().is_relative_to(DEBIAN):
        found = shutil.which("rabbitmq-server", path=DEBIAN)
    if found is None or shutil.which("erl") is None:
        raise MissingBinary("RabbitMQ is not installed: apt-get install rabbitmq-server")
    return found


def _erlang(program):
    return Path(shutil.which("erl")).resolve().with_name(program)
