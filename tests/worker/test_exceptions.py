"""Whatever a filter raises is the outcome of its call, and the worker lives."""

import asyncio

import pytest

import duto
import duto.testing

ODD_ERRORS = """
def refuse(*_):
    raise RuntimeError("not this")

class Mute(Exception):
    __str__ = __repr__ = __getattr__ = refuse

class Sealed(Exception):
    __getattribute__ = __setattr__ = __bool__ = __eq__ = refuse

class Noted(Exception):
    __notes__ = property(refuse)

class Secretive(type):
    def __getattribute__(cls, name):
        return refuse() if name.endswith(("name__", "module__")) else super().__getattribute__(name)

class Nameless(Exception, metaclass=Secretive): ...

class Exiting(Exception):
    def __getattr__(self, name):
        raise SystemExit

class Base(BaseException): ...

class Undated(duto.Defer):
    def __init__(self): ...

class MuteReject(duto.Reject):
    __str__ = refuse

CancelledError = asyncio.CancelledError

def throw(name):
    note("pids", os.getpid())
    raise eval(name)()
"""
NAMES = [
    *("Mute", "Sealed", "Noted", "Nameless", "Exiting", "Base", "Undated", "MuteReject"),
    *("KeyboardInterrupt", "SystemExit", "GeneratorExit", "StopIteration", "CancelledError"),
]


def test_any_exception_is_an_ordinary_failure_that_names_its_class(project):
    project.write(f"""{ODD_ERRORS}
ONCE = dict(attempts=1, workers=1)

@app.filter("serial", **ONCE)
def serial(name):
    throw(name)

app.filter("threads", name="threads", concurrency=3, **ONCE)(serial)

@app.filter("batch", batch=4, **ONCE)
def batch(names):
    throw(names[0])

@app.filter("tasks", concurrency=3, **ONCE)
async def tasks(name):
    if name in ("KeyboardInterrupt", "SystemExit"):  # These also escape from the event loop.
        await asyncio.create_task(inner(name))
    throw(name)

async def inner(name):
    throw(name)
""")
    pipes = ("serial", "threads", "batch", "tasks")
    for pipe in pipes:
        project.send(pipe, NAMES)
    project.drain(code=3)
    assert len(set(project.notes("pids"))) == len(pipes)
    for pipe in pipes:
        letters = project.dead(pipe)
        assert sorted(letter["body"] for letter in letters) == sorted(NAMES)
        for letter in letters:
            assert letter["body"] in letter["error"]
            assert 'app.py", line' in letter["traceback"]


def test_an_unprintable_error_at_import_is_reported(project):
    project.write(f"{ODD_ERRORS}\nraise Mute()")
    errors = project.drain(code=1).stderr
    assert errors.startswith("duto: app.py failed to load.")
    assert "Mute" in errors.rpartition("raise Mute()")[2]


def group(*errors):
    return ExceptionGroup("several", errors)


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}, {"batch": 2}], ids=str)
@pytest.mark.parametrize(
    ("error", "dead"),
    [
        (duto.Reject("unfit"), "unfit"),
        (group(group(duto.Defer(1)), duto.Reject("unfit")), "unfit"),
        (group(KeyError("k"), duto.Reject("unfit")), "unfit"),
        (duto.Defer(5), None),
        (group(duto.Defer(1), group(duto.Defer(9))), None),
        (group(duto.Defer(1), KeyError("k")), "(1 sub-exception): KeyError: 'k'"),
    ],
)
def test_reject_and_defer_are_honoured_inside_groups(error, dead, options):
    app, calls = duto.Pipeline(), []

    async def fail():
        raise error

    # A Reject must end the message although attempts are left, and a Defer must spend none.
    @app.filter("in", to="out", attempts=5 if dead == "unfit" else 1, **options)
    async def work(given):
        calls.append(given)
        if len(calls) == 1:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(fail())
                tasks.create_task(asyncio.sleep(300))
        return given

    result = duto.testing.run(app, {"in": ["a"]})
    assert result.outputs["out"] == ([] if dead else ["a"])
    assert [letter.error.endswith(dead) for letter in result.dead] == ([True] if dead else [])


@pytest.mark.parametrize("is_async", [False, True])
def test_ctrl_c_still_ends_a_test(is_async):
    def interrupt(_):
        raise KeyboardInterrupt

    async def interrupt_later(_):
        raise KeyboardInterrupt

    app = duto.Pipeline()
    app.filter("in")(interrupt_later if is_async else interrupt)
    with pytest.raises(KeyboardInterrupt):
        duto.testing.run(app, {"in": [1]})
