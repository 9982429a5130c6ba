"""Runs the core suite on each leg in turn, and prints one line for each."""

import argparse
import shlex
import shutil
import subprocess
import sys

from tests.matrix.environments import CACHE, ROOT, Environment, Lowest, Windows

LEGS = {
    leg.name: leg
    for leg in (
        *(Environment(version, version) for version in ("3.11", "3.12", "3.13", "3.14")),
        Lowest("lowest", "3.11"),
        Windows("windows", "3.12"),  # The last whose own clocks tick every 15.6 ms.
    )
}


def run(leg, pytest_arguments):
    """Whether the leg passed, and its summary."""
    if missing := [program for program in leg.programs if not shutil.which(program)]:
        return False, f"needs {' and '.join(missing)}: see docs/platforms.md"
    try:
        leg.prepare()
    except subprocess.CalledProcessError:
        return False, "could not be installed, for the reason above"
    path = CACHE / f"{leg.name}.log"
    with (
        path.open("wb") as log,
        # Under Wine, Python takes a pipe for its output, but not a file that Linux opened.
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log) as logger,
        leg.python() as python,
    ):
        process = subprocess.run(
            [*python, "-m", "pytest", "--core", "-q", "-rfE", *pytest_arguments],
            cwd=ROOT,
            env=leg.variables(),
            input=b"",
            stdout=logger.stdin,
            stderr=logger.stdin,
        )
    summary = path.read_text(errors="replace").strip().rpartition("\n")[2]
    if process.returncode:
        return False, f"{summary}: see {path}"
    return True, summary


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.matrix", description=__doc__)
    parser.add_argument("legs", nargs="*", help=f"any of {', '.join(LEGS)} (default: all)")
    parser.add_argument("--pytest", default="-n 4", help="pytest's arguments (default: -n 4)")
    options = parser.parse_args()
    if unknown := [name for name in options.legs if name not in LEGS]:
        parser.error(f"there is no leg {unknown[0]!r}; choose from {', '.join(LEGS)}")
    failures = 0
    for name in options.legs or LEGS:
        has_passed, summary = run(LEGS[name], shlex.split(options.pytest))
        print(f"{name:8} {'ok' if has_passed else 'FAILED':7} {summary}", flush=True)
        failures += not has_passed
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
