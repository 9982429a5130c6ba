"""A worker's life: load the filter, serve its runner, close."""

import gc
import io
import logging
import os
import sys
import traceback
from contextlib import suppress

from duto import loading, logs, spans, system
from duto.errors import UsageError
from duto.system.channel import Channel
from duto.worker.hop import Hop
from duto.worker.protocol import Assignment, Ready, Slate, StartFailed, ToWorker
from duto.worker.serving import Caller, serve
from duto.worker.traced import TracedHop


def _build(assignment: Assignment) -> Caller:
    plan = assignment.plan
    spec = next(spec for spec in plan.filters if spec.name == assignment.filter)
    sys.path[:] = assignment.import_path
    loading.url_overrides[plan.name, plan.declared_url] = plan.url
    if plan.entry is not None:
        loading.import_referred(plan.entry)
    code = loading.load(plan.code[spec.name], spec.name)
    logs.tag_records(spec.name)
    logs.show(logging.getLogger(), assignment.log_format)
    hop = TracedHop if spans.are_wanted() else Hop
    return Caller(lambda: hop(plan, spec, code), is_async=spec.is_async)


def _work() -> None:
    connection, memory = system.inherit()
    system.end_with_parent()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or a killed worker's prints would be lost.
    channel = Channel(connection, ToWorker)
    assignment = channel.next()
    try:
        caller = _build(assignment)
    except UsageError as error:
        channel.send(StartFailed(str(error), is_usage=True))
    except BaseException as error:
        channel.send(StartFailed(loading.user_traceback(error), is_usage=False))
    else:
        gc.freeze()  # What loading made is not searched for cycles again and again.
        channel.send(Ready())
        serve(caller, channel, Slate(memory))
        caller.close()


def main() -> None:
    try:
        with suppress(EOFError):
            _work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # A filter's own threads must not keep a broken worker alive.


if __name__ == "__main__":
    main()
