"""A release's own code, as a separate process.

The archive is `git archive COMMIT src | xz`, kept because a checkout may have no history.
"""

import compileall
import json
import os
import tarfile

import pytest

from tests.project import Project


def unpack(release, folder):
    """Gives the folder to import it from."""
    with tarfile.open(release / "src.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(folder)
    compileall.compile_dir(folder, quiet=1)
    return folder / "src"


class ReleasedProject(Project):
    """Its commands run the Duto in `source`. Its `app` is still this version's."""

    def __init__(self, folder, url, source):
        super().__init__(folder, url)
        self._source = source

    @property
    def environment(self):
        return super().environment | {"PYTHONPATH": str(self._source)}

    def start(self, *options):
        _require_a_python_for_its_runner()
        return super().start(*options)

    def drain(self, *options, code=0):
        _require_a_python_for_its_runner()
        return super().drain(*options, code=code)

    def status(self):
        return json.loads(self.duto("status", "--json").stdout)


def _require_a_python_for_its_runner():
    if not hasattr(os, "memfd_create"):
        pytest.skip("The release's runner needs os.memfd_create, which this Python lacks")
