"""Threads and processes that users' code starts."""

import multiprocessing
import sys

import pytest

from tests.project import is_running

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


def test_endless_threads_keep_no_process_alive_and_exit_handlers_run(project):
    project.write("""
        import atexit, threading

        def at_exit():
            note("exits", f"{os.getpid()} {threading.current_thread().name}")

        def slowly():
            threading.main_thread().join()
            time.sleep(1.5)
            note("finished")

        threading.Thread(target=threading.Event().wait).start()
        atexit.register(at_exit)

        @app.filter("in", workers=1)
        def work(text):
            threading.Thread(target=slowly).start()
            raise duto.Reject
    """)
    project.send("in", ["a"])
    project.drain(code=3)
    pids, threads = zip(*map(str.split, project.notes("exits")), strict=True)
    assert len(pids) == len(set(pids)) == 2
    assert not any(is_running(int(pid)) for pid in pids)
    assert sys.platform == "win32" or set(threads) == {"MainThread"}
    assert project.notes("finished") == [""]


def test_an_endless_thread_does_not_outlast_a_failed_import(project):
    project.write("""
        import threading

        threading.Thread(target=threading.Event().wait).start()
        raise OSError("no model")
    """)
    assert "no model" in project.drain(code=1).stderr


@posix_only
def test_a_forked_child_ends_where_it_leaves_the_users_code(project):
    project.write("""
        def fork(ending):
            if pid := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            exec(ending)
            return "from the child"

        async def fork_later(ending):
            return fork(ending)

        assert fork("sys.exit(4)") == 4
        ONCE = dict(to="out", attempts=1, workers=1)
        app.filter("serial", **ONCE)(fork)
        app.filter("threads", name="threads", concurrency=2, **ONCE)(fork)
        app.filter("tasks", **ONCE)(fork_later)
    """)
    for pipe in ("serial", "threads", "tasks"):
        project.send(pipe, ["pass", "sys.exit(5)", "1 / 0"])
    project.drain()
    assert sorted(project.bodies("out")) == [0, 0, 0, 1, 1, 1, 5, 5, 5]


def test_pools_work_under_every_start_method(project):
    project.write("""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        kept = []

        def square(number):
            return number * number

        @app.filter("in", to="out", attempts=1, workers=1)
        def work(method):
            context = multiprocessing.get_context(method)
            with context.Pool(1) as pool:
                first = pool.apply(square, (2,))
            kept.append(ProcessPoolExecutor(1, context))
            note("pids", kept[-1].submit(os.getpid).result())
            return kept[-1].submit(square, first).result()
    """)
    methods = multiprocessing.get_all_start_methods()
    project.send("in", methods)
    project.drain()
    assert project.bodies("out") == [16] * len(methods)
    assert not any(is_running(int(pid)) for pid in project.notes("pids"))
