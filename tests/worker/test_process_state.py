"""Process-wide state that users' code may change, as docs/code.md lists it."""

import random
import sys
from importlib.util import find_spec

import pytest

import duto
import duto.testing
from duto.model.envelope import Envelope
from duto.model.plan import FilterSpec
from duto.model.policy import Failure, Verdict, after_failure
from duto.model.records import Delivery
from tests.project import eventually

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")

HEAD = """
import atexit, decimal, gc, locale, logging, logging.config, random, socket, threading, warnings
import freezegun

HOME = Path(__file__).parent

def note(name, line=""):
    with open(HOME / f"{name}.notes", "a") as notes:
        notes.write(f"{line}\\n")

def fail(*_, **__):
    raise RuntimeError("not this")

class Failing(logging.Handler):
    emit = fail

class OnlyWrites:
    write = len
    def flush(self): ...
"""

CHANGES = {
    "folder": "os.makedirs('deeper', exist_ok=True); os.chdir('deeper')",
    "arguments": "sys.argv.clear()",
    "environment": "os.environ.update(PYTHONHOME='nowhere', PYTHONPATH='nowhere', PATH='')",
    "umask": "os.umask(0o077)",
    "closed streams": "[s.close() for s in (sys.__stdin__, sys.__stdout__, sys.__stderr__)]",
    "replaced streams": "sys.stdin, sys.stdout, sys.stderr = None, None, OnlyWrites()",
    "socket timeout": "socket.setdefaulttimeout(0.001)",
    "recursion limit": "sys.setrecursionlimit(100)",
    "collector": "gc.set_threshold(50, 1, 1); gc.freeze()",
    "warnings": "warnings.simplefilter('error')",
    "log config": "logging.config.dictConfig({'version': 1})",
    "log handler": "logging.root.addHandler(Failing())",
    "log records": "logging.setLogRecordFactory(fail)",
    "seed": "random.seed(0)",
    "clock": "freezegun.freeze_time('2001-01-01', real_asyncio=True).start()",
    "sleep": "time.sleep = fail",
    "decimals": "decimal.setcontext(decimal.Context(prec=1, traps=[decimal.Inexact]))",
    "locale": "locale.setlocale(locale.LC_ALL, 'C')",
    "digits": "sys.set_int_max_str_digits(640)",
    "hooks": "sys.excepthook = threading.excepthook = sys.unraisablehook = fail",
    "import path": "sys.path.clear()",
}
if sys.platform != "win32":
    CHANGES |= {
        "closed descriptors": "os.closerange(0, 3)",
        "signal mask": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    }
IN_MAIN_THREAD = {
    "stop signals": "[signal.signal(n, sys.exit) for n in (signal.SIGTERM, signal.SIGINT)]",
}
if sys.platform != "win32":
    IN_MAIN_THREAD |= {
        "SIGCHLD": "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "SIGPIPE": "signal.signal(signal.SIGPIPE, signal.SIG_DFL)",
        "alarm": "signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(0, 0.01, 0.01)\n"
        "atexit.register(signal.setitimer, 0, 0)",
    }
ALL_CHANGES = IN_MAIN_THREAD | CHANGES

FILTERS = """
@app.filter("in", to="a", attempts=2, backoff=0.05, workers=1)
def serial(message: duto.Message[str]):
    if message.body == "dies":
        os._exit(7)
    if message.attempt == 1:
        raise KeyError("once")
    return message.body

@app.filter("a", to="b", concurrency=2, attempts=1, workers=1)
def threads(text):
    return text

@app.filter("b", to="out", timeout=60, attempts=1, workers=1)
async def tasks(text):
    return await asyncio.sleep(0.01, text)
"""
BODIES = ["small", "large" * 400_000]


def check_survival(project, changes, *command):
    """Retries, a worker's death, a body larger than a socket's buffer, and each way of serving."""
    project.write("\n".join([HEAD, FILTERS, *changes]))
    project.send("in", [*BODIES, "dies"])
    done = project.python(*command, code=3 if "--drain" in command else 0)
    assert sorted(project.bodies("out")) == sorted(BODIES)
    [letter] = project.dead("in")
    assert (letter["body"], letter["attempts"]) == ("dies", 2)
    assert "exit code 7" in letter["error"]
    assert "Warning" not in done.stderr


# These hide what the runner prints, and the effects of some other changes.
QUIET = ("closed streams", "replaced streams", "closed descriptors", "signal mask", "log records")


@pytest.mark.parametrize("left_out", [(), QUIET], ids=["all", "audible"])
def test_state_changed_at_import(project, left_out):
    changes = [code for name, code in ALL_CHANGES.items() if name not in left_out]
    check_survival(project, changes, "-m", "duto", "run", "app.py", "--drain")


@pytest.mark.parametrize("how", ["app.run(drain=True)", "app.start(drain=True).wait()"])
def test_state_changed_by_a_program_that_runs_its_pipeline(project, how):
    # Such a program still has to import Duto's runner, and workers inherit its environment.
    left_out = ("import path", "environment", "recursion limit", "sleep")
    changes = [code for name, code in ALL_CHANGES.items() if name not in left_out]
    ending = f"if __name__ == '__main__': {how}"
    check_survival(project, ["app.status()", *changes, ending], "app.py")


def test_state_changed_in_a_call(project):
    project.write(f"""{HEAD}
def change(code):
    note("pids", os.getpid())
    exec(code, globals())
    if code == "last = True":
        raise duto.Reject("the end")
    return code

async def change_later(code):
    return change(await asyncio.sleep(0, code))

ONE = dict(to="out", attempts=1, workers=1, ordered=True)
app.filter("serial", **ONE)(change)
app.filter("threads", name="threads", concurrency=2, **ONE)(change)
app.filter("tasks", concurrency=2, **ONE)(change_later)
""")
    sent = {"serial": ALL_CHANGES, "threads": CHANGES, "tasks": ALL_CHANGES}
    for pipe, changes in sent.items():
        project.send(pipe, [duto.Message(c, key="k") for c in [*changes.values(), "last = True"]])
    project.drain(code=3)
    assert sorted(project.bodies("out")) == sorted(c for cs in sent.values() for c in cs.values())
    assert [[d["error"] for d in project.dead(pipe)] for pipe in sent] == [["the end"]] * 3
    assert len(set(project.notes("pids"))) == 3


@pytest.mark.parametrize("library", ["gevent", "uvloop"])
def test_a_library_that_replaces_the_means_of_waiting(project, library):
    if not find_spec(library):
        pytest.skip(f"pip install {library}")
    change = {
        "gevent": "import gevent.monkey; gevent.monkey.patch_all()\n"
        "threading.Thread(target=time.sleep, args=(1000,)).start()",
        "uvloop": "import uvloop; asyncio.set_event_loop(uvloop.new_event_loop())",
    }[library]
    check_survival(project, [change], "-m", "duto", "run", "app.py", "--drain")


@posix_only
def test_a_service_manager_stops_every_process_and_no_attempt_is_spent(project):
    project.write(f"""{HEAD}
{CHANGES["log config"]}
{IN_MAIN_THREAD["stop signals"]}
if "duto.cli" in sys.modules:
    {CHANGES["signal mask"]}

@app.filter("in", to="out", attempts=1)
def work(text):
    note("started")
    wait_for("go")
    return text
""")
    project.send("in", ["a"])
    runner = project.start()
    eventually(lambda: project.notes("started"))
    for process in (*runner.descendants(), runner):
        process.terminate()
    eventually(lambda: "Stopping" in runner.log)
    project.touch("go")
    runner.finish()
    assert project.bodies("out") == ["a"]


def test_a_file_that_changes_folder_and_parses_arguments(project):
    project.write("""
        import argparse

        argparse.ArgumentParser().parse_args()
        os.chdir("data")
        app.filter("in", to="out", name="where")(lambda _: Path.cwd().name)
    """)
    (project.folder / "data").mkdir()
    project.send("in", ["a"])
    project.url = ""  # The default, which is relative.
    assert "changes the working folder" in project.drain().stderr
    assert project.bodies("out") == ["data"]
    assert not (project.folder / "data/duto.db").exists()


@pytest.mark.parametrize("how", ["app.run(drain=True)", "app.start(drain=True).wait()"])
def test_workers_get_the_arguments_of_the_program(project, how):
    project.write(f"""
        MODEL = sys.argv[1]
        app.filter("in", to="out", name="model")(lambda _: MODEL)

        if __name__ == "__main__":
            {how}
    """)
    project.send("in", ["a"])
    project.python("app.py", "large")
    assert project.bodies("out") == ["large"]


@posix_only
def test_a_filter_that_closes_every_descriptor_is_told_so_and_loses_nothing(project):
    project.write("""
        @app.filter("in", to="out", attempts=1, workers=1)
        def work(text):
            os.closerange(3, 100)
            return text
    """)
    project.send("in", ["a", "b"])
    assert "The code of work closed file descriptor" in project.drain().stderr
    assert sorted(project.bodies("out")) == ["a", "b"]


def test_jitter_neither_follows_nor_disturbs_the_shared_generator():
    def delay():
        delivery = Delivery(0, Envelope("id", "trace", b"", "text/plain"))
        spec = FilterSpec(name="work", pipe="in")
        return after_failure(spec, delivery, Failure(Verdict.RETRY, "")).delay

    before = random.getstate()
    first = delay()
    assert random.getstate() == before
    assert delay() != first


def test_a_pipeline_can_be_tested_under_a_frozen_clock(project):
    project.write("""
        import freezegun
        import duto.testing

        @app.filter("in", to="out")
        async def work(message: duto.Message):
            assert message.attempt == 3
            return time.gmtime().tm_year

        with freezegun.freeze_time("2001-06-01"):
            print(duto.testing.run(app, {"in": [1]}).outputs)
    """)
    assert project.python("app.py").stdout == "{'out': [2001]}\n"


@pytest.mark.posix("fork")
def test_a_child_forked_inside_an_except_block_ends_with_success(project):
    project.write("""
        from duto.system import forks

        try:
            raise KeyError("handled")
        except KeyError:
            with forks.ending_children():
                child = os.fork()
        print(os.wait()[1])
    """)
    assert project.python("app.py").stdout == "0\n"
