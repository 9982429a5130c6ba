"""Finding a pipeline's codecs and pipe types again in a worker."""

import sys
from collections.abc import Iterable
from contextlib import suppress

from duto import loading
from duto.codecs import BodyTypes
from duto.errors import UsageError
from duto.loading import interactive
from duto.model.plan import BodyPlan


def locate(bodies: BodyPlan, pipeline: object, modules: Iterable[str]) -> None:
    """`modules` are those that made a declaration while they were imported."""
    if bodies.codecs or bodies.typed_pipes:
        with suppress(UsageError):  # The worker says so, if it needs them.
            bodies.pipeline = loading.locate(None, pipeline, "")
        for name in modules:
            with suppress(UsageError, KeyError):
                bodies.modules.append(loading.locate_module(sys.modules[name]))


def load(bodies: BodyPlan) -> BodyTypes:
    interactive.load(bodies)
    if bodies.loaded is None:
        for module in bodies.modules:
            loading.import_referred(module)
        home = bodies.pipeline and loading.import_referred(bodies.pipeline)
        pipeline = bodies.pipeline and getattr(home, bodies.pipeline.attribute, None)
        types: BodyTypes = vars(pipeline)["_declared"].types if pipeline else BodyTypes()
        for name in bodies.codecs:
            if types.codecs.named(name) is None:
                raise not_at_top_level(f"app.codec({name.partition(':')[2]}, ...)")
        bodies.loaded = types
    loaded: BodyTypes = bodies.loaded
    return loaded


def not_at_top_level(call: str) -> UsageError:
    return UsageError(
        f"A worker process cannot find {call}. Put that call and the pipeline at the top level of "
        'a .py file, outside functions and `if __name__ == "__main__":`.'
    )
