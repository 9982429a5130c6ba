"""What is particular to RabbitMQ."""

import json
import re
import subprocess
import textwrap
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import msgspec
import pika
import pytest

from duto.brokers import open_broker
from duto.brokers.transports.rabbitmq import RabbitQueue, clock, connection, transport
from duto.errors import MAX_SECONDS, BrokerError, BrokerUnavailable, LeaseLost, UsageError
from duto.model.envelope import BYTES, JSON, MAX_HEADER_BYTES, TEXT, Envelope, Outgoing
from duto.model.policy import unfit_to_run
from duto.model.records import Death, Depth, Settlement
from tests.brokers.conformance.holder import Holder, depth, message, settles_at, texts
from tests.brokers.conformance.test_races import race
from tests.brokers.transports.values import read_values, write_values
from tests.project import Project, eventually
from tests.servers import free_port
from tests.servers.rabbitmq import RabbitServer

PASSWORD = "s3cr/et@#"
UPPERCASE = Path(__file__).parents[3] / "examples" / "uppercase.py"
QUORUM = {"x-queue-type": "quorum"}

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", "key", "-out", "certificate"]
    subprocess.run(
        ["openssl", *request.split(), *files], cwd=folder, check=True, capture_output=True
    )
    return SimpleNamespace(port=free_port(), key=folder / "key", certificate=folder / "certificate")


@pytest.fixture(scope="module")
def server(servers, tls):
    """One for this file, as it is slow to start. A test that harms it mends it."""
    return servers.start(
        RabbitServer,
        ssl_listeners=f'[{{"127.0.0.1", {tls.port}}}]',
        ssl_options=f'[{{certfile, "{tls.certificate}"}}, {{keyfile, "{tls.key}"}}]',
    )


@pytest.fixture
def url(server):
    return server.new_url()


@pytest.fixture
def other(url):
    """Another program's channel."""
    with pika.BlockingConnection(pika.URLParameters(url)) as opened:
        channel = opened.channel()
        channel.confirm_delivery()
        yield channel


@pytest.fixture
def project(tmp_path, url):
    with Project(tmp_path, url) as made:
        yield made


def publish(channel, body, **properties):
    channel.basic_publish("", "in", body, pika.BasicProperties(**properties), mandatory=True)


# The URL and the login


@pytest.mark.parametrize(
    ("bad", "remedy"),
    [
        ("amqp://127.0.0.1:99999", "PORT"),
        ("amqp://me:s3cr/et@127.0.0.1", "percent-encoded"),
        ("amqp://me:1/s3cr@127.0.0.1", "percent-encoded"),
        ("amqp://me:1#s3cr@127.0.0.1", "percent-encoded"),
        ("amqp://me:1?s3cr@127.0.0.1", "unknown option"),
        ("amqp://127.0.0.1?heartbeat=soon", "whole seconds"),
        ("amqp://127.0.0.1?namespace=a", "unknown option"),
        ("amqp://127.0.0.1?cacertfile=ca.pem", "amqps://"),
        ("amqp://127.0.0.1?auth_mechanism=magic", "plain or external"),
    ],
)
def test_a_bad_url_is_refused_with_its_remedy(bad, remedy):
    with pytest.raises(UsageError, match=remedy) as refused:
        open_broker(bad)
    assert "s3cr" not in str(refused.value)


def test_a_login_is_checked_and_its_password_never_shown(server, url, connect, caplog):
    caplog.set_level("INFO")
    user, vhost = uuid.uuid4().hex, url.rpartition("/")[2]
    server.evaluate(
        f'ok = rabbit_auth_backend_internal:add_user(<<"{user}">>, <<"{PASSWORD}">>, <<"test">>)'
    )
    server.permit(user, vhost, "^(in$|amq.default$|duto:)")
    right = url.replace("guest:guest", f"{user}:{quote(PASSWORD, safe='')}")
    connect(right).send([message("a", delay=0.1, ttl=60.0)])
    assert texts(Holder(connect(right)).gather(1)) == ["a"]
    for wrong, remedy in [
        (right.replace("%23", ""), "user name and password"),
        (f"{right}-not", "add_vhost"),
        (right, "permissions"),
    ]:
        with pytest.raises(BrokerError, match=remedy) as refused:
            connect(wrong).send([message("a", "forbidden")])
        assert not isinstance(refused.value, BrokerUnavailable)
        assert "s3cr" not in str(refused.value) + caplog.text


def test_tls(server, tls, url, connect):
    untrusted = url.replace("amqp:", "amqps:").replace(f":{server.port}/", f":{tls.port}/")
    trusted = f"{untrusted}?cacertfile={tls.certificate}"
    runner = Holder(connect(trusted))
    runner.claim()
    connect(trusted).send([message("x" * 3_000_000)])
    eventually(runner.broker.changed)
    assert texts(runner.gather(1)) == ["x" * 3_000_000]
    for wrong, remedy in [
        (untrusted, "not trusted"),
        (f"{trusted}&server_name_indication=another", "another host name"),
        (f"{trusted}.missing", "cannot be used"),
        (trusted.replace(f":{tls.port}/", f":{server.port}/"), "the one for TLS"),
    ]:
        with pytest.raises((BrokerError, UsageError), match=remedy) as refused:
            depth(connect(wrong))
        assert not isinstance(refused.value, BrokerUnavailable)


# Other programs


def test_a_plain_pika_script_feeds_and_reads_the_uppercase_example(project):
    opening = f"""
        import pika
        channel = pika.BlockingConnection(pika.URLParameters({project.url!r})).channel()
    """
    feed = """
        channel.queue_declare("sample_queue", durable=True)
        channel.confirm_delivery()
        for text in "hello", "olá":
            channel.basic_publish("", "sample_queue", text)
    """
    read = """
        while body := channel.basic_get("sample_transformed", auto_ack=True)[2]:
            print(body.decode())
    """
    project.python("-c", textwrap.dedent(opening + feed))
    project.duto("run", UPPERCASE, "--drain")
    printed = project.python("-c", textwrap.dedent(opening + read)).stdout
    assert sorted(printed.split()) == ["HELLO", "OLÁ"]


def test_a_pipe_is_a_quorum_queue_of_plain_persistent_bodies(server, url, broker, other):
    [id] = broker.send([message("a", headers={"colour": "red"})])
    _, properties, body = other.basic_get("in")
    assert (body, properties.message_id, properties.content_type) == (b"a", id, TEXT)
    assert (properties.delivery_mode, properties.headers["colour"]) == (2, "red")
    kinds = server.evaluate(
        "lists:usort(lists:map(fun amqqueue:get_type/1, "
        f'rabbit_amqqueue:list(<<"{url.rpartition("/")[2]}">>)))'
    )
    assert kinds == "[rabbit_quorum_queue]"


@pytest.mark.parametrize("arguments", [{"x-queue-type": "classic", "x-max-priority": 3}, QUORUM])
def test_an_existing_queue_is_used_as_it_is(broker, runner, other, arguments):
    other.queue_declare("in", durable=True, arguments=arguments)
    publish(other, b"plain")
    [first] = runner.gather(1)
    assert (first.envelope.body, first.envelope.content_type) == (b"plain", BYTES)
    first.attempts = 1
    runner.put_back(first, delay=0.1)
    [second] = runner.gather(1)
    assert (second.envelope.id, second.attempts) == (first.envelope.id, 1)
    runner.bury(second)
    settles_at(broker, Depth(dead=1))
    assert broker.retry_dead("in", None) == 1
    eventually(lambda: other.queue_declare("in", True).method.message_count == 1)
    other.queue_declare("in", durable=True, arguments=arguments)


def test_odd_properties_from_other_programs_block_nothing(runner, other):
    other.queue_declare("in", durable=True)
    wrong = {"duto-attempts": "x", "duto-key": 5, "duto-priority": 99, "duto-headers": b"\xc1"}
    typed = {"n": 1, "raw": b"\xff", "table": {"a": [1]}, "at": datetime(2020, 1, 2, tzinfo=UTC)}
    publish(other, b"a", headers=wrong, message_id=b"\xff", timestamp=2**60)
    publish(other, b"b", headers=typed, content_type="Application/LD+JSON; charset=UTF-8")
    publish(other, b"c", content_type="text/plain; charset=latin-1", message_id="mine")
    a, b, c = claimed = runner.gather(3)
    assert (a.attempts, a.envelope.key, a.envelope.priority) == (0, None, 3)
    assert abs(a.envelope.sent_at - time.time()) < 120
    assert b.envelope.headers == {"n": "1", "table": '{"a":[1]}', "at": "2020-01-02T00:00:00Z"}
    assert b.envelope.content_type == JSON
    assert (c.envelope.id, c.envelope.content_type) == ("mine", "text/plain; charset=latin-1")
    for delivery in claimed:
        runner.bury(delivery)
    settles_at(runner.broker, Depth(dead=3))


def test_a_message_with_headers_too_deep_for_pika_still_arrives(runner, other, monkeypatch):
    other.queue_declare("in", durable=True)
    headers = {}
    for _ in range(40):
        headers = {"deeper": headers}
    with monkeypatch.context() as patch:
        patch.setattr(pika.data, "_MAX_FIELD_NESTING_DEPTH", 100)
        publish(other, b"deep", headers=headers)
    assert texts(runner.gather(1)) == ["deep"]


def test_headers_that_mean_something_to_the_server_travel_as_text(broker, runner):
    broker.send([message("first", "elsewhere")])
    headers = {"CC": "elsewhere", "duto-attempts": "9", "x-death": "no", "n" * 300: "long"}
    broker.send([message("a", headers=headers)])
    [delivery] = runner.gather(1)
    assert (delivery.envelope.headers, delivery.attempts) == (headers, 0)
    assert texts(broker.peek("elsewhere")) == ["first"]


def test_the_largest_message_can_be_sent_and_buried(broker, runner):
    body, headers = bytes(RabbitQueue.max_body_bytes), {"h": "x" * (MAX_HEADER_BYTES - 1)}
    sent = Envelope("i" * 1000, "t" * 1000, body, BYTES, key="k" * 1000, headers=headers)
    broker.send([Outgoing("in", sent)])
    death = Death(runner.gather(1)[0], "é" * 100_000, "é" * 100_000 + "the end")
    runner.exchange(settled={"in": Settlement(dead=[death])})
    [letter] = broker.dead_letters("in")
    assert msgspec.structs.replace(letter.envelope, sent_at=sent.sent_at) == sent
    assert letter.traceback.endswith("the end")


@pytest.mark.parametrize("how", ["put back", "abandoned", "peeked"])
@pytest.mark.parametrize("maker", ["duto", "other"])
def test_no_message_is_dropped_after_twenty_deliveries(broker, runner, other, maker, how):
    if maker == "other":
        # What RabbitMQ 4 assumes. Version 3 has to be told.
        other.queue_declare("in", durable=True, arguments=QUORUM | {"x-delivery-limit": 20})
    [id] = broker.send([message("a")])
    for _ in range(25):
        if how == "put back":
            runner.put_back(runner.gather(1)[0])
        elif how == "abandoned":
            receiver = Holder(runner.broker, is_runner=False)
            receiver.gather(1)
            receiver.exchange(last=True)
        else:
            eventually(lambda: list(broker.peek("in")), 30)
    settles_at(broker, Depth(ready=1))
    assert [envelope.id for envelope in broker.peek("in")] == [id]
    assert runner.gather(1)[0].strikes <= 1


def test_only_deaths_are_strikes_and_twenty_make_a_message_unfit_to_run(broker, connect):
    [id] = broker.send([message("a")])
    strikes = []
    for deaths in range(21):
        doomed = Holder(connect())
        [delivery] = doomed.gather(1)
        if deaths == 15:
            doomed.put_back(delivery)
            eventually(lambda: list(broker.peek("in")))
            doomed.gather(1)
            doomed.exchange(last=True)
            doomed = Holder(doomed.broker)
            [delivery] = doomed.gather(1)
        strikes.append(delivery.strikes)
        doomed.broker.close()
    assert strikes == [0] * 10 + list(range(1, 12))
    assert delivery.envelope.id == id
    assert "runners in a row died" in unfit_to_run(delivery, time.time()).error


def test_a_message_with_no_id_keeps_the_one_that_its_runner_saw(runner, other):
    other.queue_declare("in", durable=True)
    publish(other, b"a")
    [first] = runner.gather(1)
    runner.put_back(first)
    assert runner.gather(1)[0].envelope.id == first.envelope.id


def test_a_full_queue_holds_up_its_feeder_and_loses_nothing(broker, runner, other):
    full = {"x-queue-type": "classic", "x-max-length": 2, "x-overflow": "reject-publish"}
    other.queue_declare("out", durable=True, arguments=full)
    broker.send([message("input")])
    runner.finish(runner.gather(1), [message(n, "out") for n in range(5)])
    assert depth(broker).in_flight == 1
    with pytest.raises(BrokerUnavailable, match="max-length"):
        broker.send([message("refused", "out")])
    seen = []

    def consume():
        claimed = runner.claim(pipe="out")
        runner.finish(claimed, pipe="out")
        seen.extend(texts(claimed))
        return len(seen) >= 5

    eventually(consume)
    assert sorted(seen) == list("01234")
    settles_at(broker, Depth())


def test_a_refused_send_is_not_taken_for_another_with_its_id(broker, other):
    full = {"x-queue-type": "classic", "x-max-length": 1, "x-overflow": "reject-publish"}
    other.queue_declare("in", durable=True, arguments=full)
    publish(other, b"fills it")
    with pytest.raises(BrokerUnavailable, match="max-length"):
        broker.send([message("given up", id="reused")])
    other.queue_purge("in")
    broker.send([message("wanted", id="reused")])
    assert texts(broker.peek("in")) == ["wanted"]


def test_a_deleted_queue_is_made_again(broker, runner, other):
    broker.send([message("a")])
    runner.finish(runner.gather(1))
    other.queue_delete("in")
    broker.send([message("b")])
    assert texts(runner.gather(1)) == ["b"]


# Policies


@pytest.fixture
def set_policy(server, url):
    def apply(definition, pattern=".*", priority=0):
        vhost, escaped = url.rpartition("/")[2], json.dumps(json.dumps(definition))
        server.evaluate(
            f'ok = rabbit_policy:parse_set(<<"{vhost}">>, <<"{priority}">>, <<"{pattern}">>, '
            f'<<{escaped}>>, <<"{priority}">>, <<"queues">>, <<"test">>)'
        )

    return apply


DEAD_LETTERING = {"dead-letter-exchange": "theirs", "dead-letter-routing-key": "failed"}


def test_a_dead_letter_policy_strands_no_delay_and_shortens_none(broker, runner, set_policy):
    set_policy(DEAD_LETTERING)
    before, delays = time.monotonic(), [0.1, 0.6, 1.3]
    broker.send([message(delay, delay=delay) for delay in delays])
    for _ in delays:
        [delay] = map(float, texts(runner.gather(1)))
        assert time.monotonic() - before >= delay
    settles_at(runner.broker, Depth(in_flight=3))


def test_a_dead_letter_policy_does_not_hide_the_clock(broker, set_policy):
    set_policy(DEAD_LETTERING)
    broker.send([message("a", ttl=60.0)])
    assert texts(broker.peek("in")) == ["a"]


def test_looking_does_not_use_up_a_policys_delivery_limit(broker, runner, connect, set_policy):
    set_policy({"delivery-limit": 12})
    write_values(broker, {"a": b"1"})
    broker.send([message("dead")])
    runner.bury(*runner.gather(1))
    for _ in range(15):
        assert read_values(connect()) == {"a": b"1"}
        assert texts(eventually(lambda: list(broker.dead_letters("in")), 30)) == ["dead"]


def test_the_documented_policy_keeps_others_off_dutos_queues(broker, runner, set_policy):
    page = (Path(__file__).parents[3] / "docs/brokers/rabbitmq.md").read_text()
    priority, pattern, definition = re.search(r"--priority (\d+).* '(.+)' '(.+)'", page).groups()
    set_policy({"delivery-limit": 1, "max-length": 1})
    set_policy(json.loads(definition), pattern, int(priority))
    for body in "ab":
        broker.send([message(body)])
        runner.bury(*runner.gather(1))
    for _ in range(4):
        settles_at(broker, Depth(dead=2))
        assert texts(broker.dead_letters("in")) == ["a", "b"]


# Counts, delays and records


def test_depths_count_each_state(broker, runner):
    broker.send([message(n) for n in range(6)] + [message("later", delay=30.0)])
    dead, *_ = runner.gather(3)
    runner.bury(dead)
    settles_at(runner.broker, Depth(ready=3, delayed=1, in_flight=2, dead=1))
    settles_at(broker, Depth(ready=3, delayed=1, in_flight=1, dead=1))


def test_a_delayed_message_counts_as_work_all_the_way(broker, runner):
    broker.send([message("a", delay=1.8)])
    counted = []
    deadline = time.monotonic() + 60
    while not counted or not counted[-1].ready:
        assert time.monotonic() < deadline
        counted.append(runner.exchange(watch={"in": 1}).depths["in"])
    assert all(found.work for found in counted)


def test_the_longest_delay_is_accepted(broker):
    broker.send([message("a", delay=MAX_SECONDS)])
    assert depth(broker) == Depth(delayed=1)


def test_a_last_round_that_settles_many_out_of_order_repeats_none(broker, runner):
    broker.send([message(n) for n in range(1500)])
    _, *done = runner.gather(1500)
    runner.exchange(settled={"in": Settlement(done=done)}, last=True)
    runner.broker.close()
    settles_at(broker, Depth(ready=1))


def test_a_ttl_follows_the_clock_of_the_server(broker, monkeypatch):
    skewed = SimpleNamespace(time=lambda: time.time() + 600, monotonic=time.monotonic)
    monkeypatch.setattr(clock, "time", skewed)
    monkeypatch.setattr(transport, "time", skewed)
    broker.send([message("a", ttl=60.0)])
    [envelope] = broker.peek("in")
    assert abs(envelope.sent_at - time.time()) < 120


def test_clients_that_race_on_a_new_broker_all_get_through(server, connect):
    def work(broker, n):
        if n % 2:
            write_values(broker, {str(n): b"x"})
        broker.send([message(n)])
        holder = Holder(broker)
        holder.claim()
        holder.exchange(last=True)

    for _ in range(4):
        url = server.new_url()
        brokers = [connect(url) for _ in range(6)]
        race(*[lambda b=b, n=n: work(b, n) for n, b in enumerate(brokers)])
        settles_at(brokers[0], Depth(ready=6))
        assert read_values(connect(url)) == dict.fromkeys("135", b"x")


def test_racing_writers_lose_no_record(broker, connect):
    def write(name):
        own = connect()
        for n in range(10):
            write_values(own, {f"{name}{n}": b"x", f"{name}{n - 2}": None})
            read_values(own)

    race(*[lambda name=name: write(name) for name in "abc"])
    assert sorted(read_values(broker)) == ["a8", "a9", "b8", "b9", "c8", "c9"]


@pytest.mark.parametrize(
    ("stored", "remedy"),
    [(msgspec.msgpack.encode({"format": 2}), "Upgrade Duto"), (b"stray", "Purge that queue")],
)
def test_records_of_an_unknown_format_are_refused(broker, other, stored, remedy):
    write_values(broker, {"a": b"1"})
    other.basic_publish("", "duto:records", stored)
    with pytest.raises(BrokerError, match=remedy):
        read_values(broker)


# Outages


def test_a_silent_runner_loses_its_messages_and_cannot_commit(broker, runner, connect):
    [id] = broker.send([message("a")])
    frozen = Holder(connect(), seconds=1.0)
    stale = frozen.gather(1)
    [again] = runner.gather(1)
    assert (again.envelope.id, again.attempts) == (id, 0)
    with pytest.raises(LeaseLost):
        frozen.finish(stale, [message("stale", "out")])
    assert depth(broker, "out") == Depth()


def test_a_stalled_server_is_an_outage_that_ends(server, broker, monkeypatch):
    broker.send([message("a")])
    server.freeze()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(connection, "SILENCE_SECONDS", 0.5)
            for _ in "connected", "connecting":
                with pytest.raises(BrokerUnavailable, match="not answering"):
                    depth(broker)
                assert not broker.changed()
    finally:
        server.thaw()
    assert texts(broker.peek("in")) == ["a"]


def test_a_round_waits_out_a_memory_alarm_and_applies_once(server, broker, runner):
    broker.send([message("a")])
    claimed = runner.gather(1)
    round = runner.round(settled={"in": Settlement(done=claimed)}, outputs=[message("b", "out")])
    server.evaluate("rabbit_alarm:set_alarm({{resource_limit, memory, node()}, []})")
    try:
        eventually(lambda: server.evaluate("rabbit_alarm:get_alarms()") != "[]")
        for _ in range(2):
            with pytest.raises(BrokerUnavailable, match="alarm"):
                runner.broker.exchange(round)
    finally:
        server.evaluate("rabbit_alarm:clear_alarm({resource_limit, memory, node()})")

    def repeat():
        with suppress(BrokerUnavailable):
            return runner.broker.exchange(round)

    eventually(repeat)
    settles_at(broker, Depth())
    assert texts(broker.peek("out")) == ["b"]


@pytest.mark.slow
def test_sigkill_just_after_the_first_send_to_a_pipe_loses_nothing(server, broker):
    broker.send([message("a")])
    server.kill()
    broker.close()
    with pytest.raises(BrokerUnavailable, match="out of reach: Connection refused"):
        depth(broker)
    server.start()
    assert depth(broker) == Depth(ready=1)
    assert texts(Holder(broker).gather(1)) == ["a"]


@pytest.mark.slow
def test_sigkill_of_the_server_under_a_runner_loses_nothing(own_servers, tmp_path):
    # Or a delayed message that finds its next queue still recovering may wait three minutes.
    server = own_servers.start(RabbitServer, dead_letter_worker_publisher_confirm_timeout=2000)
    with Project(tmp_path, server.new_url()) as project:
        project.write("""
            @app.filter("in", to="middle")
            def first(n: int):
                if n < 0:
                    raise duto.Reject("negative")
                return n

            @app.filter("middle", to="out")
            def second(n: int):
                if n == 300:
                    note("reached")
                    wait_for("killed")
                return n
        """)
        project.send("in", range(-1, 1000))
        running = project.start()
        eventually(lambda: project.notes("reached") and project.dead("in"))
        project.app.pipe("in").send(1000, delay=2)
        server.kill()
        project.touch("killed")
        server.start()
        outputs = project.app.pipe("out")
        eventually(lambda: {m.body for m in outputs.peek(limit=10**6)} == set(range(1001)))
        running.stop()
        assert len({m.id for m in outputs.peek(limit=10**6)}) == 1001
        assert {letter["body"] for letter in project.dead("in")} == {-1}
        assert set(project.status()["filters"]) == {"first", "second"}


@pytest.fixture
def impatient(server):
    """A `consumer_timeout` of 2 s, looked at every 0.1 s, on channels opened from now on."""
    settings = {"consumer_timeout": 2000, "channel_tick_interval": 100}
    before = {n: server.evaluate(f"application:get_env(rabbit, {n}, none)") for n in settings}

    def apply(values):
        for name, value in values.items():
            server.evaluate(f"application:set_env(rabbit, {name}, {value})")

    apply(settings)
    yield
    apply(before)


@pytest.mark.parametrize("maker", ["duto", "other"])
@pytest.mark.slow
def test_a_call_and_a_delay_that_outlast_consumer_timeout(
    server, impatient, project, other, broker, maker
):
    project.write("""
        @app.filter("slow", to="out", workers=1)
        def slow(text: str):
            note("slow")
            time.sleep(4)
            return text

        @app.filter("retried", to="out", backoff=4, workers=1)
        def retried(message: duto.Message[str]):
            note("retried", message.attempt)
            if message.attempt == 1:
                raise ValueError("not yet")
            return message.body
    """)
    if maker == "other":
        other.queue_declare("slow", durable=True, arguments=QUORUM)
    # Making these queues while it holds a message could take a busy server past the timeout.
    broker.send([message("made", "retried", delay=7.9), message("made", "out")])
    assert broker.purge("out", None) + broker.purge("retried", None) == 2
    project.send("slow", ["long call"])
    project.send("retried", ["long delay"])
    if maker == "duto" and server.version() >= (3, 12):
        project.drain()
        assert sorted(project.bodies("out")) == ["long call", "long delay"]
    else:
        project.drain(code=3)
        assert project.bodies("out") == ["long delay"]
        [letter] = project.dead("slow")
        assert "consumer_timeout" in letter["error"]
    assert (project.notes("slow"), project.notes("retried")) == ([""], ["1", "2"])


# Commands


def test_pause_resume_and_status_work_through_the_records(project):
    project.write("""
        @app.filter("in", to="out")
        def echo(text: str):
            return text
    """)
    project.drain()
    project.duto("pause", "echo")
    project.send("in", ["a", "b"])
    assert "paused" in project.drain(code=1).stderr
    assert project.status()["pipes"]["in"]["ready"] == 2
    project.duto("resume", "echo")
    project.drain()
    assert sorted(project.duto("receive", "out").stdout.split()) == ["a", "b"]


def test_what_it_cannot_do_is_refused_at_start(project):
    project.write("""
        @app.filter("in", ordered=True)
        def sink(text: str): ...
    """)
    refusal = project.drain(code=2).stderr
    assert "ordered" in refusal and "RabbitMQ" in refusal
