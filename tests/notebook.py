"""A real IPython kernel, driven as a notebook drives it."""

import sys
from contextlib import contextmanager
from textwrap import dedent
from typing import NamedTuple

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from tests.project import PATIENCE


class Cell(NamedTuple):
    printed: str
    displayed: list[str]
    error: str
    """The exception's name and text, or empty."""


class Notebook:
    def __init__(self, manager, client):
        self.interrupt = manager.interrupt_kernel
        self._client = client

    def start(self, code):
        return self._client.execute(dedent(code))

    def finish(self, request):
        printed, displayed, error = "", [], ""
        while True:
            message = self._client.get_iopub_msg(timeout=PATIENCE)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "stream" and content["name"] == "stdout":
                printed += content["text"]
            elif kind.endswith("display_data"):
                displayed.append(content["data"]["text/plain"])
            elif kind == "error":
                error = f"{content['ename']}: {content['evalue']}\n" + "".join(content["traceback"])
            elif kind == "status" and content["execution_state"] == "idle":
                return Cell(printed, displayed, error)

    def run(self, code, *, fails=False):
        cell = self.finish(self.start(code))
        assert bool(cell.error) == fails, cell.error
        return cell


@contextmanager
def notebook_in(project):
    # Over loopback, and with this interpreter whatever kernels the machine has.
    manager = KernelManager(ip="127.0.0.1")
    arguments = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=arguments, language="python")
    home = {"IPYTHONDIR": str(project.folder / ".ipython")}
    manager.start_kernel(cwd=project.folder, env=project.environment | home)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        yield Notebook(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
