"""A filter as a worker holds it, in this process, so that a test chooses what it is given."""

from contextlib import contextmanager
from contextvars import Context
from functools import partial

import msgspec
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

from duto.api.attaching import attachments_of
from duto.loading.attachments import Attached
from duto.model.envelope import JSON, Envelope
from duto.model.records import Delivery
from duto.worker.caller import Caller
from duto.worker.hop import Hop
from duto.worker.loop import EventLoop

LIBRARIES = ("driver", "sqlalchemy", "async sqlalchemy")


def database_for(site, library):
    if library == "driver":
        return site.connect
    is_async = library.startswith("async")
    return (create_async_engine if is_async else create_engine)(site.alchemy_url(is_async=is_async))


def run(db, statement):
    """On a driver's connection or a session. An async session's answer is to be awaited."""
    return db.cursor().execute(statement) if hasattr(db, "cursor") else db.execute(text(statement))


def insert(db, number):
    return run(db, f"INSERT INTO ledger VALUES ({number})")


def delivery(number):
    return Delivery(0, Envelope(f"id{number}", f"id{number}", b"%d" % number, JSON))


@contextmanager
def worker(app, name):
    """Gives a function from numbers to their outputs, or to the text of their failure."""
    declared, locator = app._declared, app._locator
    plan = locator.plan(list(declared.filters.values()))
    plan.bodies = declared.check()
    plan.attachments = attachments_of(locator, app._hooks, plan.filters)
    plan.attachments.loaded = Attached(app._hooks, locator.database)
    [spec] = [spec for spec in plan.filters if spec.name == name]
    code, loop = declared.code[name], EventLoop(owns_process=False)
    caller = Caller(partial(Hop, plan, spec, code), code, owns_process=True, loop=loop)

    def call(*numbers):
        call.outcomes = caller.call(list(map(delivery, numbers)))
        return [
            each.failure.error
            if each.failure
            else [msgspec.json.decode(output.envelope.body) for output in each.outputs]
            for each in call.outcomes
        ]

    try:
        yield call
    finally:
        if locator.database is not None:
            loop.run(locator.database.dispose, Context())
        loop.close()
        app.close()
