"""Compiling and running C# programs with Mono."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

PACKAGES = (
    "mono-devel libmono-system-messaging4.0-cil libmono-messaging-rabbitmq4.0-cil libmono-2.0-1"
)
PROVIDER = {"MONO_MESSAGING_PROVIDER": "rabbitmq"}
MONO_CLIENT = Path(__file__).parents[3] / "mono"


def require_mono():
    if shutil.which("mcs") is None:
        missing = f"Mono is not installed: apt-get install {PACKAGES}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)


def compile_program(source, folder):
    """A function that runs the program with its arguments, and gives what it printed."""
    require_mono()
    program = folder / f"{source.stem}.exe"
    _run("mcs", "-r:System.Messaging", f"-out:{program}", source)
    return lambda *arguments: _run("mono", program, *arguments)


def _run(*command):
    environment = os.environ | PROVIDER | {"TZ": "UTC", "LC_ALL": "C.UTF-8"}
    done = subprocess.run(command, env=environment, capture_output=True, timeout=120)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()
