"""How many processes a runner has, and whose they are."""

import json
import time

import psutil
import pytest

import duto
from duto.system import containers, resources
from tests.project import eventually, is_running


def test_forty_filters_finish_on_four_workers_with_their_own_state_and_faults(project):
    project.write("""
        def step(n):
            class Step(duto.Filter):
                def __init__(self):
                    note("built", f"{n} {os.getpid()}")

                def work(self, value):
                    if (n, value) == (20, 3):
                        os._exit(1)
                    return value

                def close(self):
                    note("closed", f"{n} {os.getpid()}")

            class Plain(Step):
                def process(self, value: int):
                    time.sleep(60 if (n, value) == (10, 5) else 0)
                    return self.work(value)

            class Async(Step):
                async def process(self, value: int):
                    await asyncio.sleep(0)
                    return self.work(value)

            options = {"timeout": 0.5} if n == 10 else {"concurrency": 1 + n % 3}
            register = app.filter(f"p{n}", to=f"p{n + 1}", name=f"f{n}", attempts=1, **options)
            register(Async if n % 2 else Plain)

        for n in range(40):
            step(n)
    """)
    project.send("p0", range(30))
    runner, most = project.start("--drain", "--workers", "4"), 0
    while runner.poll() is None:
        try:
            children = runner.descendants()
            time.sleep(0.2)  # A worker that was killed takes a moment to go.
            most = max(most, sum(is_running(child.pid) for child in children))
        except psutil.NoSuchProcess:  # It has just ended.
            continue
    runner.finish(3)
    assert 1 <= most <= 4
    assert sorted(project.bodies("p40")) == [n for n in range(30) if n not in (3, 5)]
    errors = [letter.error[:7] for n in (10, 20) for letter in project.app.pipe(f"p{n}").dead()]
    assert errors == ["Timeout", "The wor"]
    built, closed = project.notes("built"), project.notes("closed")
    assert len(built) == len(set(built))
    assert set() < set(closed) <= set(built)


def test_a_filter_with_an_endless_backlog_starves_no_other(project):
    project.write("""
        @app.filter("loop", to="loop")
        def spin(n: int):
            note("spins")
            time.sleep(0.01)
            return n

        @app.filter("in", to="out")
        def other(n: int):
            return n
    """)
    project.send("loop", range(50))
    runner = project.start("--workers", "1")
    eventually(lambda: project.notes("spins"))
    project.send("in", [1])
    eventually(lambda: project.bodies("out"))
    spins = len(project.notes("spins"))
    eventually(lambda: len(project.notes("spins")) > spins)
    assert len(runner.descendants()) == 1


def test_no_two_live_workers_share_an_entry_of_env(project):
    project.write("""
        GPU = os.environ.get("GPU")

        @app.filter("in", to="out", env=[{"GPU": "0"}, {"GPU": "1"}], max_calls=2)
        class Work(duto.Filter):
            def __init__(self):
                Path(f"gpu-{GPU}").touch(exist_ok=False)

            def process(self, n: int):
                return GPU

            def close(self):
                time.sleep(0.5)
                Path(f"gpu-{GPU}").unlink()
    """)
    project.send("in", range(6))
    log = project.drain().stderr
    assert (set(project.bodies("out")), "failed to start" in log) == ({"0", "1"}, False)


def test_a_filter_may_have_no_worker_while_it_is_idle(project):
    project.write("""
        import duto.runner.sharing
        duto.runner.sharing.IDLE_SECONDS, duto.runner.sharing.IDLE_PER_LOAD_SECOND = 0.2, 0

        @app.filter("in", to="out", workers=(0, 2))
        def work(n: int):
            return os.getpid()
    """)
    runner = project.start()
    eventually(lambda: "Running" in runner.log)
    assert runner.descendants() == []
    for count in (1, 2):
        project.send("in", [count])
        eventually(lambda count=count: len(project.bodies("out")) == count)
        eventually(lambda: not runner.descendants())
    assert len(set(project.bodies("out"))) == 2


def test_a_runner_says_when_it_serves_two_versions_of_the_code(project):
    code = """
        @app.filter("in", to="out", max_calls=1)
        def work(n: int):
            return {}
    """
    project.write(code.format(1))
    runner = project.start()
    eventually(lambda: "Running" in runner.log)
    project.write(code.format(222))
    project.send("in", [1, 2])
    eventually(lambda: project.bodies("out") == [1, 222])
    eventually(lambda: project.status()["edited_files"] == [str(project.folder / "app.py")])
    assert runner.log.count("no longer serves one version") == 1


def test_a_profile_blames_the_line_that_computes_and_not_the_one_that_frees_the_gil(project):
    project.write("""
        @app.filter("a", workers=1)
        def work(n: int):
            until = time.thread_time() + 0.002
            while time.thread_time() < until: pass
            time.sleep(0.0002)
    """)
    project.send("a", range(50_000))
    project.start()
    eventually(lambda: "work" in project.status()["filters"])
    profile = json.loads(project.duto("profile", "work", "--seconds", "1.5", "--json").stdout)
    shares = {line["text"]: line["share"] for line in profile["lines"]}
    # Loosely, since on a crowded machine the sleep may truly take longest.
    assert shares.get("while time.thread_time() < until: pass", 0) > 0.05


def test_a_profile_names_the_lines_of_threads_and_tasks(project):
    project.write("""
        @app.filter("a", concurrency=2, workers=1)
        def threads(n: int):
            note("started")
            time.sleep(600)

        async def fetch():
            await asyncio.sleep(600)

        @app.filter("b", to="out", concurrency=3, workers=1)
        async def tasks(n: int):
            note("started")
            yield await fetch() if n else await asyncio.Event().wait()
    """)
    project.send("a", range(2))
    project.send("b", range(3))
    project.start()
    eventually(lambda: len(project.notes("started")) == 5)
    profiles = [
        project.spawn("profile", name, "--seconds", "1.5", "--json", "--out", f"{name}.json")
        for name in ("threads", "tasks")
    ]
    found = []
    for profile in profiles:
        profile.finish()
        lines = json.loads(profile.log)["lines"]
        source = (project.folder / "app.py").read_text().splitlines()
        assert all(source[line["line"] - 1].strip() == line["text"] for line in lines)
        found += [(line["function"], round(line["share"], 2)) for line in lines]
    assert found == [("threads", 1), ("fetch", 0.67), ("tasks", 0.33)]
    graph = json.loads((project.folder / "tasks.json").read_text())
    longest = [graph["shared"]["frames"][n]["name"] for n in graph["profiles"][0]["samples"][0]]
    assert [name.partition(":")[0] for name in longest[-3:]] == ["tasks", "fetch", "sleep"]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/cpu.max": "75000 100000",
            "sys/fs/cgroup/pod/app/memory.max": "{limit}",
            "sys/fs/cgroup/pod/app/memory.stat": "anon 5\nfile 900\nshmem 2",
        },
        {
            "proc/self/cgroup": "4:memory:/unseen\n3:cpu,cpuacct:/unseen",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "75000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "{limit}",
            "sys/fs/cgroup/memory/memory.stat": "cache 900\ntotal_rss 5\ntotal_shmem 2",
        },
    ],
    ids=["version 2", "version 1"],
)
@pytest.mark.parametrize(("limit", "budget"), [(2**40, 6), (2**20, 1)])
def test_the_budget_follows_a_containers_limits(tmp_path, monkeypatch, files, limit, budget):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(limit=limit))
    monkeypatch.setattr(containers, "ROOT", tmp_path)
    assert (resources.cores(), list(containers.memory())) == (0.75, [(limit, 7)])
    assert resources.worker_budget() == budget


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": {"GPU": "0"}}, "a dict for each worker"),
        ({"env": [{"GPU": 0}]}, "must be text"),
        ({"env": [{"GPU": "0"}], "workers": 2}, "Repeat an entry"),
        ({"workers": 0}, "workers must be"),
        ({"workers": (0, 0)}, "workers must be"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(duto.UsageError, match=words):
        duto.Pipeline().filter("in", **options)(len)
