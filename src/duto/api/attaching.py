"""Putting a pipeline's hooks, its database and Django into the plan of a run."""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from hashlib import blake2b
from itertools import chain, count
from typing import Any

from duto import loading
from duto.control.locator import Locator
from duto.errors import UsageError
from duto.model.plan import Attachments, CodeRef, FilterSpec, PipeOptions, Plan


def attachments_of(
    locator: Locator, hooks: Sequence[Callable[..., Any]], filters: Iterable[FilterSpec]
) -> Attachments | None:
    """`None` for a pipeline whose calls have nothing around them."""
    database = locator.database
    for spec in [spec for spec in filters if spec.transaction]:
        if database is None:
            raise UsageError(
                f"Filter {spec.name!r} has transaction=True, but its pipeline has no database. "
                "Give it one: duto.Pipeline(database=...)."
            )
        if reason := database.refusal(is_async=spec.is_async, concurrency=spec.concurrency):
            raise UsageError(f"Filter {spec.name!r} cannot have transaction=True: {reason}.")
    found = Attachments(
        hooks=len(hooks),
        database=None if database is None else database.django_name or "in code",
        uses_django=bool(database and database.django_name) or _has_django_app(),
        is_sandboxed=locator.sandbox is not None,
    )
    return None if found == Attachments() else found


def _has_django_app() -> bool:
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    return apps is not None and apps.ready and apps.is_installed("duto.django")


def locate(plan: Plan, wanted: Attachments, pipeline: object, modules: Iterable[str]) -> None:
    """Say where workers find what is attached."""
    with suppress(UsageError):  # The worker says so, if it needs the pipeline.
        wanted.pipeline = loading.locate(None, pipeline, "")
    for name in modules:
        with suppress(UsageError, KeyError):
            wanted.modules.append(loading.locate_module(sys.modules[name]))
    if wanted.uses_django and os.environ.get("DJANGO_SETTINGS_MODULE"):
        plan.entry = CodeRef("duto.django.ready", None, "")


def add_relay(plan: Plan) -> None:
    """The worker of `worker/upkeep.py`, under a name and on a pipe that the user has left free."""
    owner = plan.name
    if not re.fullmatch(r"[\w.-]{1,60}", owner, re.ASCII):
        owner = blake2b(owner.encode(), digest_size=8).hexdigest()
    name = _unused("outbox", [spec.name for spec in plan.filters])
    pipe = _unused(f"outbox.{owner}", plan.pipes)
    plan.filters.append(FilterSpec(name=name, pipe=pipe, most_workers=1))
    plan.pipes[pipe] = PipeOptions(format=plan.traits[plan.url].default_format)
    plan.code[name] = CodeRef("duto.worker.upkeep", None, "Upkeep")


def _unused(name: str, taken: Collection[str]) -> str:
    return next(n for n in chain([name], (f"{name}-{i}" for i in count(2))) if n not in taken)
