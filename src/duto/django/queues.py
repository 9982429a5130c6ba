"""The pipeline that runs a project's tasks: a pipe and a filter for each queue."""

import re
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db import connections

from duto.api.pipeline import Pipeline
from duto.brokers import traits_of
from duto.database.sql import digest
from duto.django.apps import apply_url_setting
from duto.django.framework import tasks
from duto.errors import UsageError

if TYPE_CHECKING:
    from duto.django.backend import Backend

RESULTS = "task-results"
_NOT_FOR_TASKS = ("to", "name", "batch", "batch_wait")

_pipelines: dict[str, Pipeline] = {}
"""By the setting that made it, which a test may override."""


def pipe_of(backend: "Backend", queue: str) -> str:
    """With `QUEUES=[]` any name is allowed, and no runner could know them, so they share a pipe."""
    queue = queue if backend.queues else "default"
    name = f"tasks.{queue}" if backend.alias == "default" else f"tasks-{backend.alias}.{queue}"
    fitting = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:70]
    return name if fitting == name else f"{fitting}-{digest(name).hex()[:8]}"


def task_pipeline() -> Pipeline:
    key = repr(getattr(settings, "TASKS", None))
    return _pipelines.get(key) or _pipelines.setdefault(key, _declare())


def _declare() -> Pipeline:
    from duto.django.backend import Backend
    from duto.django.running import run_task

    backends = [each for each in tasks.task_backends.all() if isinstance(each, Backend)]
    if not backends:
        raise UsageError(
            'No backend in the setting TASKS is "duto.django.Backend". Set that, or name a '
            "pipeline of your own: manage.py duto run APP."
        )
    apply_url_setting()
    has_database = connections["default"].vendor in ("postgresql", "sqlite", "mysql")
    app = Pipeline(name="tasks", database="django" if has_database else None)
    to = RESULTS if traits_of(app._locator.url).is_store else None
    for backend in backends:
        options: dict[str, Any] = {**backend.options}
        options.pop("keep", None)
        for option in options.keys() & _NOT_FOR_TASKS:
            raise UsageError(f"The OPTIONS of task backend {backend.alias!r} cannot have {option}.")
        for queue in sorted(backend.queues) or ["default"]:
            pipe = pipe_of(backend, queue)
            app.filter(pipe, name=pipe, to=to, **options)(run_task)
    return app
