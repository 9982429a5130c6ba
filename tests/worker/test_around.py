"""`@app.around`, and what a send inside a filter inherits."""

import asyncio
from contextvars import ContextVar

import pytest

import duto
import duto.testing

tenant = ContextVar("tenant", default=None)


def plain(n: int):
    return [n, tenant.get(), 1 // n]


def generator(n: int):
    yield plain(n)


async def coroutine(n: int):
    await asyncio.sleep(0)
    return plain(n)


@pytest.mark.parametrize("code", [plain, generator, coroutine])
@pytest.mark.parametrize("concurrency", [1, 3])
def test_hooks_nest_share_the_calls_context_and_see_its_exception(code, concurrency):
    app, events = duto.Pipeline(), {0: [], 1: []}
    app.filter("in", to="out", attempts=1, concurrency=concurrency)(code)

    @app.around
    async def outer(message):
        await asyncio.sleep(0)
        token = tenant.set(message.headers["tenant"])
        try:
            yield
        except ZeroDivisionError:
            events[message.body].append("raised")
            raise
        finally:
            tenant.reset(token)
            events[message.body].append("outer ends")

    @app.around
    def inner(message):
        events[message.body].append(f"{duto.current().filter} for {tenant.get()}")
        yield
        events[message.body].append("inner ends")

    messages = [duto.Message(n, headers={"tenant": f"t{n}"}) for n in events]
    result = duto.testing.run(app, {"in": messages})
    assert result.outputs == {"out": [[1, "t1", 1]]}
    assert events == {
        0: [f"{code.__name__} for t0", "raised", "outer ends"],
        1: [f"{code.__name__} for t1", "inner ends", "outer ends"],
    }
    assert "1 // n" in result.dead[0].traceback


def test_a_hook_may_refuse_replace_or_swallow():
    app, calls = duto.Pipeline(), []

    @app.around
    def judge(message):
        if message.body == 1:
            raise duto.Reject("not this one")
        if message.body == 2:
            return
        try:
            yield
        except KeyError as error:
            if message.body == 3:
                raise duto.Reject("hopeless") from error

    @app.filter("in", to="out", attempts=2)
    def fail(n: int):
        calls.append(n)
        raise KeyError(n)

    result = duto.testing.run(app, {"in": [1, 2, 3, 4, "unfit"]})
    errors = {letter.body: letter.error for letter in result.dead}
    assert (errors.pop(1), errors.pop(3)) == ("not this one", "hopeless")
    assert "'judge' ended with no yield" in errors.pop(2)
    assert (list(errors), calls, result.outputs) == (["unfit"], [3, 4], {"out": []})


def test_a_hook_is_given_what_the_messages_of_a_batch_share():
    app, seen = duto.Pipeline(), []

    @app.around
    def look(message):
        seen.append((list(message.body), message.key, dict(message.headers)))
        yield

    app.filter("in", to="rows", batch=5, name="same")(lambda numbers: numbers)
    app.collect("rows", name="gather")(lambda batch: None)
    messages = [duto.Message(n, key=str(n), headers={"a": "1", "b": str(n)}) for n in (1, 2)]
    assert duto.testing.run(app, {"in": messages}).dead == []
    assert seen == [([1, 2], None, {"a": "1"})] * 2


def takes_nothing():
    yield


@pytest.mark.parametrize(("hook", "words"), [(plain, "generator"), (takes_nothing, "one value")])
def test_what_is_no_hook_is_refused(hook, words):
    with pytest.raises(duto.UsageError, match=words):
        duto.Pipeline().around(hook)


def test_a_send_in_a_filter_inherits_its_trace_and_headers_and_a_job_its_headers():
    app = duto.Pipeline()
    side = app.pipe("side")

    @app.filter("in")
    async def tell(_):
        side.send("plain")
        await side.asend("own", headers={"b": "2"})
        side.submit("job")

    with duto.testing.sandbox(app) as box:
        id = app.pipe("in").send(0, headers={"a": "1", "b": "1"})
        box.drain()
        side.send("outside")
        assert [(m.trace == id, dict(m.headers)) for m in side.peek()] == [
            (True, {"a": "1", "b": "1"}),
            (True, {"a": "1", "b": "2"}),
            (False, {"a": "1", "b": "1"}),
            (False, {}),
        ]


def test_workers_find_hooks_in_another_module_and_at_the_prompt(project):
    project.write("app.filter('in', to='out', name='f')(lambda n: os.environ['HOOKED'])")
    hook = (
        "@app.around\ndef hook(message):\n    os.environ['HOOKED'] = str(message.body)\n    yield\n"
    )
    (project.folder / "hooks.py").write_text(f"import os\nfrom app import app\n{hook}")
    project.send("in", [1])
    project.python("-c", "import hooks; hooks.app.run(drain=True)")
    project.send("in", [2])
    project.python("-c", f"import os\nfrom app import app\n{hook}app.run(drain=True)")
    assert project.bodies("out") == ["1", "2"]
