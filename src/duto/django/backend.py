"""A backend for Django's tasks framework. Each task is a job."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

from django.core import checks
from django.db import connections
from django.utils import timezone
from msgspec.structs import replace

from duto.api.job import reply_reader
from duto.api.pipeline import Pipeline
from duto.brokers import resolve_url, traits_of
from duto.brokers.interface import Queue
from duto.control import jobs
from duto.django import notes, records
from duto.django.apps import apply_url_setting
from duto.django.framework import BaseTaskBackend, exceptions, signals
from duto.django.queues import RESULTS, pipe_of, task_pipeline
from duto.django.records import Record
from duto.errors import DutoError, UsageError
from duto.model.checks import check_number, in_seconds
from duto.model.envelope import Envelope
from duto.model.jobs import DEFAULT_KEEP_SECONDS, JobRecord
from duto.system import clock

MESSAGES_READ = 100_000
_LEAST_OF_LEVELS = (-49, -9, 0, 1, 10, 50, 100)
"""The framework's priorities at which Duto's levels 1 to 7 begin."""


class Backend(BaseTaskBackend):  # type: ignore[misc]
    """Its `OPTIONS` are those of a filter, and `keep`, the seconds for which a result is kept."""

    supports_async_task = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        super().__init__(alias, params)
        apply_url_setting()
        traits = traits_of(resolve_url(None))
        self.supports_get_result = traits.is_store
        self.supports_defer = "delay" in traits.features
        self.supports_priority = "priority" in traits.features
        self.keep = in_seconds(self.options.get("keep", DEFAULT_KEEP_SECONDS))

    @property
    def pipeline(self) -> Pipeline:
        """The one that runs all of the project's tasks, for a sandbox or a hook."""
        return task_pipeline()

    def enqueue(self, task: Any, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
        """Inside an `atomic` block, the task exists only if that commits."""
        self.validate_task(task)
        now, app = timezone.now(), self.pipeline
        record = Record(
            task=task.module_path,
            args=records.as_json(args),
            kwargs=records.as_json(kwargs),
            backend=self.alias,
            queue=task.queue_name,
            priority=int(task.priority),
            enqueued_at=now,
            run_after=task.run_after,
        )
        delay = max(0.0, task.run_after.timestamp() - now.timestamp()) if task.run_after else 0.0
        connection = connections["default"]
        is_within = app._locator.database is not None and connection.in_atomic_block
        options: dict[str, Any] = {
            "priority": bisect_right(_LEAST_OF_LEVELS, task.priority),
            "delay": delay or None,
            "connection": connection if is_within else None,
        }
        pipe = app.pipe(pipe_of(self, task.queue_name))
        if self.supports_get_result:
            id = pipe.submit(record.body(), reply=RESULTS, keep=self.keep, **options).id
            note = _Note(app, id, record, delay + self.keep)
            connection.on_commit(note) if is_within else note()
        else:
            id = pipe.send(record.body(), **options)
        result = record.result(id, task)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        if not self.supports_get_result:
            return super().get_result(result_id)
        # A task that a worker has just taken may have no note yet. It soon has that, or a reply.
        for pause in (0.0, 0.05, 0.15, 0.5):
            clock.sleep(pause)
            is_known, record = self._find(result_id)
            if record is not None:
                return record.result(result_id)
            if not is_known:
                break
        raise exceptions.TaskResultDoesNotExist(result_id)

    def _find(self, id: str) -> tuple[bool, Record | None]:
        """Whether it is a job, and its record."""
        locator = self.pipeline._locator
        try:
            store = jobs.find(locator, id)
            job = store.require(id, with_replies=True)
        except UsageError:
            return False, _uncommitted(id)
        if job.replies:
            return True, Record.of(reply_reader(locator, RESULTS)(job.replies[0]))
        record = notes.latest(locator, id) or _uncommitted(id) or self._in_pipes(id)
        return True, record and _as_of(record, job)

    def check(self, **_: Any) -> list[Any]:
        try:
            check_number("keep", self.keep, zero=False)
            task_pipeline()
        except DutoError as error:
            return [checks.Error(f"TASKS[{self.alias!r}]: {error}", id="duto.E001")]
        return []

    def _in_pipes(self, id: str) -> Record | None:
        """For a task that has outlived its note, or whose sender died before it wrote one."""
        locator = self.pipeline._locator
        for pipe in locator.filters:
            if envelope := locator.call(partial(_search, pipe, id)):
                return Record.of(reply_reader(locator, pipe)(envelope))
        return None


def _search(pipe: str, id: str, broker: Queue) -> Envelope | None:
    envelopes = chain((letter.envelope for letter in broker.dead_letters(pipe)), broker.peek(pipe))
    return next((each for each in islice(envelopes, MESSAGES_READ) if each.id == id), None)


class _Note:
    """Writes an enqueued task's record, at once or when its transaction commits."""

    def __init__(self, app: Pipeline, id: str, record: Record, keep: float) -> None:
        self.id, self.record = id, record
        self._write = partial(notes.note_enqueued, app._locator, id, record, keep)

    def __call__(self) -> None:
        self._write()


def _uncommitted(id: str) -> Record | None:
    """A transaction sees its own tasks, as it sees its own rows."""
    callbacks = (callback for _, callback, _ in connections["default"].run_on_commit)
    return next((c.record for c in callbacks if isinstance(c, _Note) and c.id == id), None)


def _as_of(record: Record, job: JobRecord) -> Record:
    """The job knows what no worker could write: a crash, a timeout, a purge or a retried letter."""
    failure = jobs.failure_of("", job)
    if failure is None and record.status == "FAILED":
        return replace(record, status="READY", finished_at=None)
    if failure is not None and record.status != "FAILED":
        text = job.death[2] if job.death and job.death[2] else failure.error
        return replace(record, status="FAILED", errors=[*record.errors, ("duto.JobFailed", text)])
    return record
