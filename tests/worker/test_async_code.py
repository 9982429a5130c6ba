"""Decorators, event loops, background tasks and context variables."""

import asyncio
import functools
import gc
import threading
from asyncio import run as run_by_another_name
from contextvars import ContextVar, copy_context

import pytest

import duto
import duto.testing
from tests.project import eventually

MODES = pytest.mark.parametrize("options", [{}, {"concurrency": 3}, {"batch": 2}], ids=str)


def run(code, bodies, **options):
    app = duto.Pipeline()
    app.filter("in", to="out", name="work", attempts=1, **options)(code)
    result = duto.testing.run(app, {"in": bodies})
    return sorted(result.outputs["out"]), [letter.error for letter in result.dead]


def bare(function):
    return lambda *arguments: function(*arguments)


def wrapped(function):
    return functools.wraps(function)(bare(function))


def async_without_await(function):
    async def wrapper(given):
        return function(given)

    return wrapper


def made_sync(function):
    return functools.wraps(function)(lambda *arguments: asyncio.run(function(*arguments)))


HIDERS = pytest.mark.parametrize("decorate", [bare, wrapped, async_without_await])


@MODES
@pytest.mark.parametrize("decorate", [bare, wrapped, async_without_await, made_sync])
def test_a_decorated_async_filter_is_awaited(decorate, options):
    async def work(given):
        await asyncio.sleep(0)
        return given

    assert run(decorate(work), range(5), **options) == ([0, 1, 2, 3, 4], [])


@HIDERS
@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_decorated_generator_splits(decorate, concurrency):
    def plain(text):
        yield from text

    async def awaiting(text):
        for letter in text:
            yield await asyncio.sleep(0, letter)

    for work in (plain, awaiting):
        assert run(decorate(work), ["ab", "c"], concurrency=concurrency) == (["a", "b", "c"], [])


@HIDERS
def test_decorated_calls_run_at_once_on_one_loop(decorate):
    all_here = asyncio.Barrier(3)

    async def work(number):
        await all_here.wait()
        return number

    assert run(decorate(work), range(3), concurrency=3, timeout=60) == ([0, 1, 2], [])


def test_a_call_that_cancels_all_other_tasks_costs_them_no_attempt():
    async def work(number):
        await asyncio.sleep(0)
        if number == 0:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
        return await asyncio.sleep(0, number)

    assert run(work, range(5), concurrency=3) == ([0, 1, 2, 3, 4], [])


def test_any_awaitable_is_awaited_and_no_other_result_is_probed():
    class Later:
        def __await__(self):
            return asyncio.sleep(0, "done").__await__()

    class Record(dict):
        __getattr__ = dict.get

    assert run(lambda _: Later(), [1]) == (["done"], [])
    assert run(lambda _: Record(a=1), [1]) == ([{"a": 1}], [])


@pytest.mark.parametrize("decorate", [lambda function: function, wrapped], ids=["plain", "wrapped"])
def test_an_init_may_both_run_a_loop_and_use_the_running_one(decorate):
    built = []

    class Work(duto.Filter):
        def __init__(self):
            built.append(threading.current_thread())
            self.before = asyncio.run(asyncio.sleep(0, "a"))
            self.loop = asyncio.get_running_loop()
            self.after = asyncio.create_task(asyncio.sleep(0, "b"))

        @decorate
        async def process(self, _):
            assert asyncio.get_running_loop() is self.loop
            return self.before + await self.after

    assert run(Work, [1]) == (["ab"], [])
    assert built == [threading.current_thread()]
    assert asyncio.run is run_by_another_name


@pytest.mark.filterwarnings("ignore:coroutine 'sleep' was never awaited")
@pytest.mark.parametrize("decorate", [lambda function: function, made_sync], ids=["async", "sync"])
def test_an_init_that_runs_a_loop_by_other_means_is_built_outside_ours(decorate):
    class Work(duto.Filter):
        def __init__(self):
            self.text = run_by_another_name(asyncio.sleep(0, "a"))

        @decorate
        async def process(self, _):
            return self.text

    assert run(Work, [1]) == (["a"], [])
    gc.collect()  # The coroutine of the first try.


@MODES
@pytest.mark.parametrize("kind", ["sync", "async", "hidden"])
def test_each_call_has_its_own_context(kind, options):
    at_import, in_init, in_call = (ContextVar(name, default="unset") for name in "abc")

    def look(given):
        seen = f"{at_import.get()} {in_init.get()} {in_call.get()}"
        for variable in (at_import, in_init, in_call):
            variable.set("leaked")
        return [seen] * len(given) if "batch" in options else seen

    async def look_later(self, given):
        return look(given)

    class Work(duto.Filter):
        process = {
            "sync": lambda self, given: look(given),
            "async": look_later,
            "hidden": wrapped(look_later),
        }[kind]

        def __init__(self):
            self.token = in_init.set("init")

        def close(self):
            in_init.reset(self.token)

    context = copy_context()
    context.run(at_import.set, "import")
    assert context.run(run, Work, range(7), **options) == (["import init unset"] * 7, [])
    assert dict(context).keys().isdisjoint({in_init, in_call})


HIDE = """
import functools

def hide(function):
    return lambda *arguments: function(*arguments)

def wrap(function):
    return functools.wraps(function)(hide(function))
"""


def test_tasks_run_while_a_worker_is_idle_and_are_cancelled_at_its_end(project):
    project.write(f"""{HIDE}
tasks = []

async def linger(name):
    while not Path("idle").exists():
        await asyncio.sleep(0.02)
    note("woke", name)
    try:
        await asyncio.sleep(300)
    finally:
        note("cancelled", name)

async def work(given):
    tasks.append(asyncio.create_task(linger(str(given))))
    return given

app.filter("serial", to="out", name="serial")(work)
app.filter("batch", to="out", name="batch", batch=2)(work)
app.filter("tasks", to="out", name="tasks", concurrency=2)(work)
app.filter("hidden", to="out", name="hidden")(hide(work))
app.filter("threads", to="out", name="threads", concurrency=2)(wrap(work))

@app.filter("uncalled")
class Uncalled(duto.Filter):
    def __init__(self):
        tasks.append(asyncio.create_task(linger(asyncio.run(asyncio.sleep(0, "init")))))

    async def process(self, _): ...
""")
    for pipe in ("serial", "batch", "tasks", "hidden", "threads"):
        project.send(pipe, [pipe])
    runner = project.start()
    eventually(lambda: len(project.bodies("out")) == 5)
    project.touch("idle")
    eventually(lambda: len(project.notes("woke")) == 6)
    runner.stop()
    assert sorted(project.notes("cancelled")) == sorted(project.notes("woke"))
    assert "Traceback" not in runner.log


def test_a_hidden_async_call_is_cancelled_at_its_timeout(project):
    project.write(f"""{HIDE}
@app.filter("in", to="out", timeout=1, attempts=1, workers=1)
@hide
async def work(seconds):
    note("pids", os.getpid())
    try:
        return await asyncio.sleep(seconds, seconds)
    except asyncio.CancelledError:
        await asyncio.sleep(0.2)
        note("cleaned")
        raise
""")
    project.send("in", [300, 0])
    project.drain(code=3)
    assert "timeout=1" in project.dead("in")[0]["error"]
    assert (project.bodies("out"), project.notes("cleaned")) == ([0], [""])
    assert len(set(project.notes("pids"))) == 1


def test_a_filter_may_do_what_it_likes_to_its_loop(project):
    project.write("""
        from concurrent.futures import ThreadPoolExecutor
        from contextlib import suppress

        class Loop(asyncio.SelectorEventLoop): ...

        asyncio.set_event_loop(Loop())

        async def work(act):
            note("pids", os.getpid())
            loop = asyncio.get_running_loop()
            assert type(loop) is Loop
            if act == "cancel":
                for task in asyncio.all_tasks() - {asyncio.current_task()}:
                    task.cancel()
            elif act == "stop":
                loop.stop()
            elif act == "close":
                with suppress(RuntimeError):
                    loop.close()
            elif act == "unset":
                asyncio.set_event_loop(None)
            elif act == "exit":
                loop.call_soon(sys.exit)
            elif act == "executor":
                loop.set_default_executor(ThreadPoolExecutor(1))
            await asyncio.to_thread(time.sleep, 0.01)
            return act

        app.filter("in", to="next", name="serial", attempts=1, workers=1)(work)
        app.filter("next", to="out", name="tasks", attempts=1, workers=1, concurrency=4)(work)
    """)
    acts = ["executor", "stop", "cancel", "close", "unset", "cancel", "exit", "nothing"]
    project.send("in", acts)
    project.drain()
    assert sorted(project.bodies("out")) == sorted(acts)
    assert len(set(project.notes("pids"))) == 2
