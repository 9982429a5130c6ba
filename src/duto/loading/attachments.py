"""Finding a pipeline's hooks and database again in a worker."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from duto import loading
from duto.loading import interactive
from duto.loading.body_types import not_at_top_level
from duto.model.plan import Plan

PICKLED = "@app.around, or database="
"""Their name among the code that comes from a notebook."""


class Attached(NamedTuple):
    hooks: Sequence[Callable[..., Any]]
    database: Any
    """`None` also for one that is Django's, which the plan itself names."""


def load(plan: Plan) -> Attached:
    wanted = plan.attachments
    assert wanted is not None
    if wanted.loaded is None:
        interactive.load(plan.bodies)
        wanted.loaded = plan.bodies.pickled_code.get(PICKLED) or _imported(plan)
    loaded: Attached = wanted.loaded
    return loaded


def _imported(plan: Plan) -> Attached:
    wanted = plan.attachments
    assert wanted is not None
    if not wanted.hooks and wanted.database != "in code":
        return Attached((), None)
    for module in wanted.modules:
        loading.import_referred(module)
    home = wanted.pipeline and loading.import_referred(wanted.pipeline)
    pipeline = wanted.pipeline and getattr(home, wanted.pipeline.attribute, None)
    if not pipeline or len(pipeline._hooks) < wanted.hooks:
        raise not_at_top_level("@app.around" if wanted.hooks else "Pipeline(database=...)")
    return Attached(pipeline._hooks, pipeline._locator.database)
