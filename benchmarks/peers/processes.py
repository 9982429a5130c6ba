"""Python processes that never outlive their block."""

import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def python(arguments, interpreter=sys.executable, **options):
    with subprocess.Popen([interpreter, *arguments], **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                parent.suspend()  # So that it replaces no child.
                for member in [*parent.children(recursive=True), parent]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
