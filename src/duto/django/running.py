"""The filter that runs a task."""

import os
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from django.utils import timezone

from duto.django import notes, records
from duto.django.framework import base, signals
from duto.django.records import Record
from duto.errors import Defer, Pause, Reject
from duto.model.message import Message
from duto.model.text import storable
from duto.worker.failures import MAX_TRACEBACK_CHARACTERS

NOTE_AFTER_SECONDS = 0.1
"""A task that has run this long shows as RUNNING."""


def run_task(message: Message[dict[str, Any]]) -> Any:
    record = Record.of(message.body)
    task = record.find_task()  # Retried if it fails, since a newer worker may have the task.
    backend = task.get_backend()
    locator = backend.pipeline._locator
    if message.attempt > 1 and backend.supports_get_result:
        record = notes.latest(locator, message.id) or record

    def note() -> None:
        if backend.supports_get_result:
            notes.note_started(locator, message.id, record, backend.keep)

    record.status, record.last_attempted_at = "RUNNING", timezone.now()
    record.started_at = record.started_at or record.last_attempted_at
    record.worker_ids.append(f"{socket.gethostname()[:50]}:{os.getpid()}")
    result = record.result(message.id, task)
    announce = partial(signals.task_finished.send, type(backend))
    try:
        with _if_it_lasts(note):
            signals.task_started.send(type(backend), task_result=result)
            context = [base.TaskContext(task_result=result)] if task.takes_context else []
            record.return_value = records.as_json(
                task.call(*context, *result.args, **result.kwargs)
            )
    except (Defer, Pause):
        record.status = "READY"
        note()
        raise
    except Exception as error:
        is_last = isinstance(error, Reject) or message.attempt >= backend.options.get("attempts", 1)
        _add_error(record, error, is_last=is_last)
        note()
        if is_last:
            announce(task_result=record.result(message.id, task))
        if not is_last or isinstance(error, Reject) or "attempts" in backend.options:
            raise
        # The framework tries a task once. The filter's other attempts are for crashes.
        raise Reject("".join(traceback.format_exception_only(error)).strip()) from error
    record.status, record.finished_at = "SUCCESSFUL", timezone.now()
    announce(task_result=record.result(message.id, task))
    return record.body() if backend.supports_get_result else None


def _add_error(record: Record, error: Exception, *, is_last: bool) -> None:
    text = storable("".join(traceback.format_exception(error)), MAX_TRACEBACK_CHARACTERS)
    record.errors.append((f"{type(error).__module__}.{type(error).__qualname__}", text))
    record.status = "FAILED" if is_last else "READY"
    record.finished_at = timezone.now() if is_last else None


@contextmanager
def _if_it_lasts(action: Callable[[], None]) -> Iterator[None]:
    timer = threading.Timer(NOTE_AFTER_SECONDS, action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
