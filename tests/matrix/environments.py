"""Pythons from conda-forge with the tests' packages, kept in `.matrix` until those change."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("MATRIX_FOLDER") or ROOT / ".matrix").resolve()
CHANNEL = ("--override-channels", "-c", "conda-forge")
UNUSED = ("ast_serialize", "grimp", "import-linter", "librt", "mypy", "playwright", "ruff", "types")
"""The linters and the browser's driver."""


def pinned():
    lines = (ROOT / "requirements-dev.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith(("#", *UNUSED)))


def floors():
    """The lowest version that pyproject.toml allows of each dependency, those of extras too."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "all"]
    declared = [line for lines in (project["dependencies"], *extras) for line in lines]
    return dict(re.match(r"(.+)>=([\w.]+)", line).groups() for line in declared)


@dataclass
class Environment:
    name: str
    version: str

    programs = ("micromamba",)

    @property
    def folder(self):
        return CACHE / self.name

    def requirements(self):
        return ["--no-deps", *(f"{name}=={version}" for name, version in pinned().items())]

    def prepare(self):
        stamp, wanted = self.folder / "installed", "\n".join([self.version, *self.requirements()])
        if not stamp.exists() or stamp.read_text() != wanted:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.install()
            stamp.write_text(wanted)

    def install(self):
        self.create_python()
        self.pip_install(self.folder / "bin" / "python")

    def create_python(self, *options):
        command = ["micromamba", "create", "-qy", "-p", self.folder, *CHANNEL, *options]
        subprocess.run([*command, f"python={self.version}", "pip"], check=True)

    def pip_install(self, python, *options):
        command = [python, "-m", "pip", "-qq", "install", "--no-compile", *options]
        subprocess.run([*command, *self.requirements()], check=True)

    def variables(self):
        variables = os.environ | {"PYTHONPATH": str(ROOT / "src")}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each worker would compile Duto anew.
        return variables

    @contextmanager
    def python(self):
        """The command that starts it."""
        yield [self.folder / "bin" / "python"]


class Lowest(Environment):
    def requirements(self):
        """pip chooses what the floors need, and fails if they cannot be installed together."""
        lowest = floors()
        groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
        tools = [*groups["dev"], *(ROOT / "examples" / "requirements.txt").read_text().split()]
        return [
            *(f"{name}=={version}" for name, version in lowest.items()),
            *(name for name in tools if not name.startswith(UNUSED)),
        ]


class Windows(Environment):
    programs = ("micromamba", "wine", "wineserver", "ld")

    def requirements(self):
        return [*super().requirements(), "colorama"]  # pytest and typer need it only there.

    def install(self):
        self.create_python("--platform", "win-64")
        shutil.rmtree(self.folder / "lib", ignore_errors=True)  # Laid out for Linux, beside Lib.
        self.pip_install(
            sys.executable,
            *("--target", self.folder / "Lib" / "site-packages"),
            *(
                "--platform",
                "win_amd64",
                "--python-version",
                self.version,
                "--only-binary",
                ":all:",
            ),
        )
        # Modules written in Rust, such as pydantic's, import one function that Wine 8 has only
        # under its older name. This library holds nothing but that alias.
        alias = self.folder / "bcryptprimitives.def"
        alias.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        link = ["ld", "-m", "i386pep", "--shared", "-e", "0", alias]
        subprocess.run([*link, "-o", alias.with_suffix(".dll")], check=True)
        with self.python():
            subprocess.run(["wine", "winecfg", "-v", "win10"], env=self.variables(), check=True)

    def variables(self):
        return super().variables() | {
            "WINEPREFIX": str(CACHE / "wine"),
            "WINEDEBUG": "-all",
            # Off: two add-ons that Wine would download, its debugger, and WMI, in which Python's
            # `platform` module crashes Wine 8. The C runtime is Microsoft's, from conda-forge.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe,wbemprox=;ucrtbase=n,b",
            "PYTHONPATH": f"Z:{ROOT / 'src'}",
        }

    @contextmanager
    def python(self):
        try:
            yield ["wine", self.folder / "python.exe"]
        finally:
            subprocess.run(["wineserver", "-k"], env=self.variables(), check=False)
