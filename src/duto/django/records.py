"""What is known of a task."""

import json
from datetime import datetime
from typing import Any

import msgspec
from django.utils.module_loading import import_string
from msgspec import Struct

from duto.django.framework import base, normalize_json


class Record(Struct, omit_defaults=True):
    """As JSON, it is the body of a task's message and of its reply. Only ever add fields."""

    task: str
    args: list[Any]
    kwargs: dict[str, Any]
    backend: str
    queue: str
    priority: int
    enqueued_at: datetime
    run_after: datetime | None = None
    status: str = "READY"
    started_at: datetime | None = None
    last_attempted_at: datetime | None = None
    finished_at: datetime | None = None
    worker_ids: list[str] = []
    errors: list[tuple[str, str]] = []
    """The path of each exception's class, and its traceback."""
    return_value: Any = None

    @classmethod
    def of(cls, body: object) -> "Record":
        return msgspec.convert(body, cls)

    def body(self) -> Any:
        return msgspec.to_builtins(self)

    def result(self, id: str, task: Any = None) -> Any:
        """The framework's `TaskResult`."""
        result = base.TaskResult(
            task=task or self.find_task(),
            id=id,
            status=base.TaskResultStatus(self.status),
            enqueued_at=self.enqueued_at,
            started_at=self.started_at,
            finished_at=self.finished_at,
            last_attempted_at=self.last_attempted_at,
            args=self.args,
            kwargs=self.kwargs,
            backend=self.backend,
            errors=[base.TaskError(exception_class_path=p, traceback=t) for p, t in self.errors],
            worker_ids=[*self.worker_ids],
        )
        object.__setattr__(result, "_return_value", self.return_value)
        return result

    def find_task(self) -> Any:
        """A message can name nothing but a task."""
        if not isinstance(found := import_string(self.task), base.Task):
            raise ImportError(f"{self.task} is not a task. Decorate it with @task.")
        return found.using(
            priority=self.priority,
            queue_name=self.queue,
            run_after=self.run_after,
            backend=self.backend,
        )


def as_json(value: object) -> Any:
    """As it would come back from a JSON column, with text for keys."""
    return json.loads(json.dumps(normalize_json(value), allow_nan=False))
