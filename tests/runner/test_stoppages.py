"""Single messages that could hang a worker, or stop every runner that meets them."""

from dataclasses import replace

import pytest

import duto
from tests.project import Project

# The real limits are hundreds of megabytes.
SMALL_LIMITS = """
import duto.brokers.stores.postgres.requests, duto.brokers.stores.postgres.schema
import duto.worker.hop

MIB = 2**20
duto.brokers.stores.postgres.requests.MAX_COMMIT_BYTES = 40 * MIB
duto.brokers.stores.postgres.schema._CONSTANTS["group_bytes"] = 9 * MIB
duto.worker.outputs.MAX_OUTPUT_BYTES = 5 * MIB
duto.worker.outputs.MAX_SETTINGS_BYTES = MIB
"""


@pytest.fixture
def on_postgres(servers, tmp_path):
    with Project(tmp_path, servers.shared("postgres").new_url()) as made:
        yield made


def drain_with_one_dead(project, pipe="in"):
    project.spawn("run", "app.py", "--drain").finish(code=3)
    [letter] = project.dead(pipe)
    return letter


@pytest.mark.parametrize(
    ("kind", "error"),
    [("async def", "BaseException()"), ("def", "KeyboardInterrupt"), ("def", "Unspeakable()")],
)
def test_an_odd_error_among_concurrent_calls_strands_nothing(project, kind, error):
    project.write(f"""
        class Unspeakable(duto.Reject):
            def __str__(self):
                return self.missing

        @app.filter("in", to="out", concurrency=2, workers=1, attempts=1)
        {kind} work(number):
            if number == 1:
                raise {error}
            return number
    """)
    project.send("in", range(4))
    assert drain_with_one_dead(project)["body"] == 1
    assert sorted(project.bodies("out")) == [0, 2, 3]


@pytest.mark.parametrize(
    ("result", "named"),
    [
        ("replace(message, key=17)", "key"),
        ("replace(message, key='a\\0b')", "key"),
        ("replace(message, priority=2**40)", "priority"),
        ("with_a_number_in_its_headers()", "str"),
    ],
)
def test_an_output_with_unusable_settings_is_a_dead_letter(on_postgres, result, named):
    on_postgres.write(f"""
        from dataclasses import replace

        def with_a_number_in_its_headers():
            message = duto.Message(1)
            message.headers["count"] = 1
            return message

        @app.filter("in", to="out", workers=1)
        def work(message: duto.Message[int]):
            return {result} if message.body == 1 else message
    """)
    on_postgres.send("in", range(4))
    assert named in drain_with_one_dead(on_postgres)["error"]
    assert sorted(on_postgres.bodies("out")) == [0, 2, 3]


def test_a_received_message_is_checked_when_it_is_sent_again(project):
    project.send("in", ["a"])
    [message] = project.app.pipe("in").peek()
    with pytest.raises(duto.DutoError, match="key must be text"):
        project.app.pipe("in").send(replace(message, key=17))
    project.app.pipe("in").send(replace(message, key="17"))
    assert project.bodies("in") == ["a", "a"]


@pytest.mark.parametrize("source", ["None", "'sqlite:///edge.db'"])
def test_hops_too_large_for_one_commit_take_several(on_postgres, source):
    on_postgres.write(f"""{SMALL_LIMITS}
inputs = app.pipe("in", url={source})

@app.filter("in", to="out", batch=12, batch_wait=5, workers=1)
def swell(numbers: list[int]):
    note("calls")
    return [bytes([number]) * 4 * MIB for number in numbers]
""")
    on_postgres.python("-c", "import app; app.inputs.send_many(range(12))")
    on_postgres.drain()
    assert [body[0] for body in on_postgres.bodies("out")] == list(range(12))
    assert len(on_postgres.notes("calls")) == 1


@pytest.mark.parametrize(
    ("to", "result"),
    [
        ([f"out{n}" for n in range(10)], "bytes(size)"),
        ("out0", "(duto.Message(1, key='k' * 1000) for _ in range(size // 500 + 1))"),
    ],
)
def test_a_hop_too_large_for_any_commit_is_a_dead_letter(on_postgres, to, result):
    on_postgres.write(f"{SMALL_LIMITS}\napp.filter('in', to={to!r})(lambda size: {result})")
    on_postgres.send("in", [2**20, 1])
    assert "over" in drain_with_one_dead(on_postgres)["error"]
    assert len(on_postgres.bodies("out0")) == 1


@pytest.mark.slow
def test_a_group_too_large_for_postgres_to_return_is_a_dead_letter(on_postgres):
    on_postgres.write(f"""{SMALL_LIMITS}
app.filter("in", to="parts", name="split")(lambda count: (n for n in range(count)))
app.filter("parts", to="large", name="swell")(lambda number: bytes(MIB))
app.join("large", of="in", to="out", name="count")(lambda parts: len(parts))
""")
    on_postgres.drain()  # The limit is written into a new store.
    on_postgres.send("in", [10, 2])
    assert "blobs=" in drain_with_one_dead(on_postgres, "large")["error"]
    assert on_postgres.bodies("out") == [2]
    on_postgres.duto("dead", "delete", "large", "--all")
    on_postgres.drain()


def test_headers_cannot_grow_past_their_limit_from_hop_to_hop(project):
    project.write("""
        @app.filter("in", to="in", workers=1)
        def add(number):
            return duto.Message(number + 1, headers={str(number): "a" * 50_000})
    """)
    project.send("in", [0])
    letter = drain_with_one_dead(project)
    assert letter["body"] == 1
    assert "headers take" in letter["error"]
