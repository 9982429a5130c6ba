"""A worker's life: load the filter, serve its runner, close."""

import errno
import gc
import io
import logging
import mmap
import os
import socket
import sys
import threading
from contextlib import suppress

from duto import loading, system
from duto.errors import UsageError
from duto.loading import interactive, versions
from duto.system.channel import Channel
from duto.system.exiting import exit_now, exit_soon
from duto.system.signals import leave_stops_to_parent
from duto.telemetry import logs, spans
from duto.worker.caller import Caller
from duto.worker.hop import Hop
from duto.worker.loop import EventLoop
from duto.worker.protocol import (
    Assignment,
    JobProgress,
    Ready,
    Sampled,
    StartFailed,
    Switch,
    ToWorker,
)
from duto.worker.results import Progress
from duto.worker.sampling import Sampler
from duto.worker.serving import die, serve
from duto.worker.traced import TracedHop


def _enter(assignment: Assignment) -> None:
    plan = assignment.plan
    sys.path[:] = assignment.import_path
    sys.argv[:] = map(os.fsdecode, assignment.arguments)
    loading.url_overrides[plan.name, plan.declared_url] = plan.url


def _build(assignment: Assignment, name: str, loop: EventLoop) -> Caller:
    plan = assignment.plan
    spec = next(spec for spec in plan.filters if spec.name == name)
    if plan.entry is not None:
        loading.import_referred(plan.entry)
    if spec.name in plan.code:
        code = loading.load(plan.code[spec.name], spec.name)
    else:
        interactive.load(plan.bodies)
        code = plan.bodies.pickled_code[spec.name]
    logs.tag_records(spec.name)
    logs.show(logging.getLogger(), assignment.log_format)
    hop = TracedHop if spans.are_wanted() else Hop
    caller = Caller(lambda: hop(plan, spec, code), code, owns_process=True, loop=loop)
    logs.shield(logging.getLogger("duto"))
    leave_stops_to_parent()  # Again, since the user's code may have set handlers.
    return caller


def _load(
    assignment: Assignment, name: str, loop: EventLoop, channel: Channel, memory: mmap.mmap
) -> Caller:
    try:
        caller = _build(assignment, name, loop)
    except BaseException as error:
        is_usage = issubclass(type(error), UsageError)
        channel.send(StartFailed(str(error) if is_usage else loading.load_failure(error), is_usage))
        exit_soon(0, threading.enumerate())
    if type(channel.socket) is not socket.socket:
        # gevent has patched the module, and a plain socket would block all its threads.
        channel.socket = socket.socket(fileno=channel.socket.detach())
        channel.socket.setblocking(True)
    caller.hop.jobs.connect(memory, lambda by_job: channel.send(JobProgress(by_job)))
    return caller


def _work(channel: Channel, memory: mmap.mmap) -> None:
    assignment = channel.next()
    _enter(assignment)
    name, loop, progress = assignment.filter, EventLoop(owns_process=True), Progress(memory)
    callers = {name: _load(assignment, name, loop, channel, memory)}
    services = threading.enumerate()
    Sampler(progress, loop, lambda stacks: channel.send(Sampled(stacks)))
    gc.freeze()  # What loading made is not searched for cycles again and again.
    channel.send(Ready(versions.of_imported_files()))
    try:
        while isinstance(order := serve(callers[name], channel, progress), Switch):
            if (name := order.filter) not in callers:
                callers[name] = _load(assignment, name, loop, channel, memory)
            logs.tag_records(name)
            progress.unmark_async()
            channel.send(Ready())
    except EOFError as error:
        if getattr(error.__cause__, "errno", None) in (errno.EBADF, errno.ENOTSOCK):
            logs.write_line(
                f"The code of {assignment.filter} closed file descriptor "
                f"{channel.socket.fileno()}, which joins its worker to the runner. "
                "Close only the descriptors that you opened."
            )
        exit_now(1)
    except BaseException as error:
        die(error)
    for close in [*(caller.close for caller in callers.values()), loop.close]:
        try:
            close()
        except BaseException as error:
            logs.write_line(loading.user_traceback(error))
    exit_soon(0, services)


def main() -> None:
    connection, memory = system.inherit()
    system.end_with_parent()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or a killed worker's prints would be lost.
    with connection, suppress(EOFError):
        _work(Channel(connection, ToWorker), memory)


if __name__ == "__main__":
    main()
