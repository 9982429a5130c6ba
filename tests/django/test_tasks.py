"""Django's tasks framework, on `duto.django.Backend`."""

from tests.database.sites import Site
from tests.django.site import DjangoProject
from tests.project import Project

TASKS = """
from importlib import import_module

def note(what):
    with open("order.notes", "a") as notes:
        print(what, file=notes)

for name in ("enqueued", "started", "finished"):
    def tell(task_result, name=name, **_):
        if task_result.task.name == "fail":
            with open("signals.notes", "a") as notes:
                print(name, task_result.status, file=notes)
    getattr(import_module(framework + ".signals"), f"task_{name}").connect(tell, weak=False)

@tasks.task
def add(a, b=0):
    note(a)
    return {"sum": a + b}

@tasks.task(queue_name="e mail", takes_context=True)
async def mail(context, to):
    await Line.objects.acreate(n=to)
    return [context.attempt, context.task_result.id]

@tasks.task
def fail():
    if not Path("mended").exists():
        raise ValueError("no good")

@tasks.task(takes_context=True)
def flaky(context):
    assert context.attempt == 2
    return len(context.task_result.errors)

@tasks.task
def crash():
    os._exit(1)

@tasks.task
def linger():
    while not Path("go").exists():
        time.sleep(0.01)

def until(result, *states):
    deadline = time.monotonic() + 90
    while result.refresh() or result.status not in states:
        assert time.monotonic() < deadline, result
        time.sleep(0.02)
    return result
"""


def test_a_projects_tasks_run_with_priorities_results_failures_and_transactions(project):
    settings = """
        TASKS["default"]["OPTIONS"] = {"workers": 1, "backoff": 0}
        TASKS["twice"] = {"BACKEND": "duto.django.Backend", "OPTIONS": {"attempts": 2}}
        TASKS["twice"]["OPTIONS"]["backoff"] = 0
        """
    django = DjangoProject(project, Site("sqlite", project.folder), settings)
    django.write("tasks", TASKS)
    django.script(
        """
        import subprocess, sys
        from contextlib import suppress
        from datetime import timedelta
        from django.utils import timezone
        from shop.tasks import *

        missing = import_module(framework + ".exceptions").TaskResultDoesNotExist
        backend = tasks.default_task_backend
        later = add.using(run_after=timezone.now() + timedelta(days=1)).enqueue(9)
        results = [add.using(priority=p).enqueue(p, b=1) for p in (-100, 0, 100, 5)]
        with transaction.atomic():
            mailed = mail.enqueue(5)
            assert mail.get_result(mailed.id).status == "READY"
            with suppress(KeyError), transaction.atomic():
                undone = mail.enqueue(6)
                raise KeyError
        waiting = backend.get_result(results[0].id)
        assert (waiting.status, waiting.args, waiting.kwargs) == ("READY", [-100], {"b": 1})
        assert (waiting.task, waiting.started_at) == (results[0].task, None)
        assert asyncio.run(backend.aget_result(mailed.id)).task.queue_name == "e mail"
        for id in (undone.id, "no such id"):
            with suppress(missing):
                raise SystemExit(backend.get_result(id))

        runner = subprocess.Popen([sys.executable, "manage.py", "duto", "run"])
        try:
            done = until(results[0], "SUCCESSFUL")
            assert (done.return_value, done.attempts, done.errors) == ({"sum": -99}, 1, [])
            assert done.enqueued_at <= done.started_at <= done.finished_at
            assert until(mailed, "SUCCESSFUL").return_value == [1, mailed.id]

            [error] = until(failed := asyncio.run(fail.aenqueue()), "FAILED").errors
            assert error.exception_class is ValueError and "no good" in error.traceback
            while not list(backend.pipeline.pipe("tasks.default").dead()):
                time.sleep(0.02)
            Path("mended").touch()
            assert backend.pipeline.pipe("tasks.default").retry_dead([failed.id]) == 1
            until(failed, "SUCCESSFUL")

            assert until(flaky.using(backend="twice").enqueue(), "SUCCESSFUL").return_value == 1
            [error] = until(crash.using(backend="twice").enqueue(), "FAILED").errors
            assert error.exception_class is duto.JobFailed

            assert until(slow := linger.enqueue(), "RUNNING").started_at
            Path("go").touch()
            until(slow, "SUCCESSFUL")
            assert later.refresh() or later.status == "READY"
        finally:
            runner.terminate()
            runner.wait()
        """
    )
    assert project.notes("order") == ["100", "5", "0", "-100"]
    assert django.site.ledger() == [5]
    assert sorted(project.notes("signals")) == [
        *("enqueued READY", "finished FAILED", "finished SUCCESSFUL"),
        *("started RUNNING", "started RUNNING"),
    ]


def test_tasks_run_on_rabbitmq_with_no_results(tmp_path, servers):
    with Project(tmp_path, servers.shared("rabbitmq").new_url()) as project:
        django = DjangoProject(project, Site("sqlite", tmp_path), 'TASKS["default"]["QUEUES"] = []')
        django.write("tasks", TASKS)
        django.script(
            """
            from shop.tasks import *

            assert not tasks.default_task_backend.supports_get_result
            with transaction.atomic():
                mail.enqueue(5)
            """
        )
        django.manage("duto", "run", "--drain")
        assert django.site.ledger() == [5]


def test_bad_options_are_found_by_djangos_checks(project):
    settings = 'TASKS["default"]["OPTIONS"] = {"atempts": 3}'
    django = DjangoProject(project, Site("sqlite", project.folder), settings)
    assert "Did you mean 'attempts'" in django.manage("check", code=1).stderr
