"""What is particular to PostgreSQL."""

import gc
import gzip
import os
import re
import signal
import subprocess
import sys
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import cache
from pathlib import Path

import psycopg
import pytest
from psycopg.rows import dict_row

import duto
from duto.api.within import _arrive
from duto.brokers import open_broker
from duto.brokers.stores.postgres import schema as schemas
from duto.brokers.stores.postgres import session, vacuum
from duto.database.links import link_to, perform
from duto.errors import BrokerError, BrokerUnavailable, Conflict, DutoError, LeaseLost, UsageError
from duto.model.envelope import MIB, Membership
from duto.model.records import Claim, Depth, Entry, ForwardedHop, Settlement, Value, Write
from tests.brokers.conformance.holder import Holder, debounced_message, depth, message, texts
from tests.brokers.conformance.test_races import race, until
from tests.project import Project, eventually
from tests.servers.postgres import PASSWORD, PgBouncer, Postgres


def send_within(broker, connection, messages):
    link = link_to(connection)
    return perform(_arrive(link, broker.arrival(messages)), link)


@pytest.fixture
def server(servers):
    return servers.shared("postgres")


@pytest.fixture
def url(server):
    return server.new_url()


@pytest.fixture
def schema(url):
    return url.partition("namespace=")[2]


@pytest.fixture
def application(server):
    """Opens connections as a user's own program does."""
    with ExitStack() as opened:
        yield lambda url=None, **options: opened.enter_context(
            closing(psycopg.connect(url or server.url(), **options))
        )


@pytest.fixture
def background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def new_database(server, options=""):
    name = f"db_{uuid.uuid4().hex}"
    server.sql(f"CREATE DATABASE {name} TEMPLATE template0 {options}")
    return name


def someone_waits_for_a_lock(server):
    return server.sql("SELECT FROM pg_locks WHERE NOT granted")


# Addresses and set-up


@pytest.mark.parametrize(
    ("faulty", "said"),
    [
        ("duto:wr0ng-word@{host}/postgres", "user and password"),
        ("duto@{host}/postgres?password=wr0ng-word", "user and password"),
        ("duto@{host}/postgres", "user and password"),
        ("duto:{password}@{host}/absent", "Create the database"),
        ("duto:{password}@{host}/postgres?colour=red", 'unknown option "colour"'),
        ("duto:{password}@{host}/postgres?sslmode=maybe", "Correct the URL's options"),
        ("duto:{password}@{host}/postgres?connect_timeout=soon", "Correct the URL's options"),
        ("duto:{password}@{host}/postgres?sslmode=require", "Check sslmode"),
        ("duto:{password}@{host}/postgres?namespace=a;b", "cannot name a schema"),
        ("duto:wr0ng-word%zz@{host}/postgres", "not a well-formed URL"),
        ("duto:a@wr0ng-word@{host}/postgres", "%40"),
        ("duto:a/wr0ng-word@{host}/postgres", "%2F"),
    ],
)
def test_a_faulty_url_gives_a_remedy_and_no_password(server, connect, faulty, said):
    faulty = "postgres://" + faulty.format(host=f"127.0.0.1:{server.port}", password=PASSWORD)
    with pytest.raises(UsageError, match=said) as raised:
        connect(faulty).pipes()
    shown = "".join(traceback.format_exception(raised.value))
    assert "wr0ng-word" not in shown and PASSWORD not in shown
    assert "\n" not in str(raised.value)


def test_only_create_makes_a_store(server, connect, schema):
    with pytest.raises(UsageError, match="no Duto store"):
        connect(create=False).pipes()
    assert server.sql("SELECT FROM pg_namespace WHERE nspname = %s", schema) == []


@pytest.mark.parametrize("schema_exists", [False, True])
def test_clients_that_race_to_set_up_share_one_store(
    server, schema, broker, connect, schema_exists
):
    if schema_exists:
        server.sql(f"CREATE SCHEMA {schema}")
    clients = [connect() for _ in range(8)]
    race(*[lambda n=n: clients[n].send([message(n)]) for n in range(8)])
    assert sorted(texts(broker.peek("in"))) == list("01234567")


def test_every_call_checks_the_oldest_writer(server, broker, connect, schema, application):
    caller = application(autocommit=True)
    send_within(broker, caller, [message("a")])
    server.sql(f"INSERT INTO {schema}.duto_format VALUES (98, 2)")
    assert (broker.format(), texts(connect().peek("in"))) == (98, ["a"])
    connected = [connect() for _ in range(3)]
    for client in connected:
        client.pipes()
    server.sql(f"INSERT INTO {schema}.duto_format VALUES (99, 99)")
    for call in (
        connect().pipes,
        connected[0].pipes,
        lambda: connected[1].send([message("b")]),
        lambda: Holder(connected[2]).claim(),
    ):
        with pytest.raises(UsageError, match=r"newer Duto \(format 99"):
            call()
    with pytest.raises(UsageError, match="Upgrade Duto"):
        send_within(broker, caller, [message("b")])


def test_a_schema_with_other_tables_is_left_alone(server, broker, schema):
    server.sql(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.messages (text text)")
    with pytest.raises(UsageError, match="not Duto's"):
        broker.pipes()


def test_a_database_that_cannot_hold_every_text_is_refused(server, connect):
    with pytest.raises(UsageError, match="LATIN1"):
        connect(server.url(new_database(server, "ENCODING 'LATIN1'"))).pipes()


def test_a_user_needs_no_more_than_a_schema_of_its_own(server, connect):
    name = f"Plain-{uuid.uuid4().hex}"
    server.sql(f"""CREATE USER "{name}" PASSWORD 'p@ss/word'""")
    broker = connect(f"{server.url(user=name, password='p%40ss%2Fword')}?namespace={name}")
    with pytest.raises(UsageError, match="CREATE on the database"):
        broker.pipes()
    server.sql(f'CREATE SCHEMA "{name}" AUTHORIZATION "{name}"')
    assert texts(Holder(broker).claim(outputs=[message("a")])) == ["a"]


def test_a_dump_restores_to_a_working_store(server, schema, broker, connect, application):
    broker.send([message("in flight"), message("waiting", dedupe="d")])
    Holder(connect(), seconds=0.01).claim(1)
    copy = server.url(new_database(server))
    dump = subprocess.check_output([server.tool("pg_dump"), "-Fc", "-n", schema, server.url()])
    subprocess.run([server.tool("pg_restore"), "-d", copy], input=dump, check=True)
    restored = connect(f"{copy}?namespace={schema}", create=False)
    caller = application(copy, autocommit=True)
    send_within(restored, caller, [message("twin", dedupe="d"), message("new")])
    assert texts(Holder(restored).gather(3, recover=True)) == ["in flight", "waiting", "new"]
    assert depth(restored) == Depth(in_flight=3)


def test_tls_and_warnings_follow_the_server(own_servers, connect, tmp_path):
    for name in ("server", "stranger"):
        subprocess.run(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt".split(),
            cwd=tmp_path,
            check=True,
            capture_output=True,
        )
    server = own_servers.start(Postgres)
    assert connect(server.url()).warnings() == []
    server.stop()
    server.settings |= {
        "ssl": "on",
        "ssl_key_file": server.write("key", (tmp_path / "server.key").read_text()),
        "ssl_cert_file": server.write("crt", (tmp_path / "server.crt").read_text()),
        "fsync": "off",
    }
    server.start()
    verified = f"{server.new_url()}&sslmode=verify-full&sslrootcert={tmp_path}"
    runner = Holder(connect(f"{verified}/server.crt"))
    assert texts(runner.claim(outputs=[message("a")])) == ["a"]
    connect(f"{verified}/server.crt").send([message("b")])
    eventually(runner.broker.changed)
    [warning] = runner.broker.warnings()
    assert "Set fsync = on" in warning and PASSWORD not in warning
    with pytest.raises(UsageError, match="certificate verify failed"):
        connect(f"{verified}/stranger.crt").pipes()


# Outages and locks


def test_commits_outlive_a_kill_whatever_the_default(own_servers, connect):
    # With this delay, a commit that did not flush itself would be lost.
    server = own_servers.start(Postgres, synchronous_commit="off", wal_writer_delay="10s")
    runner = Holder(connect(server.new_url()))
    runner.broker.send([message("a"), message("b")])
    runner.finish(runner.claim(1), [message("c", "out")])
    server.kill()
    for _ in range(2):
        with pytest.raises(BrokerUnavailable) as raised:
            runner.broker.pipes()
        assert PASSWORD not in str(raised.value)
        assert not runner.broker.changed()
    server.start()
    assert (texts(runner.claim()), texts(runner.claim(pipe="out"))) == (["b"], ["c"])


def test_a_claim_that_a_crash_undid_fences_its_runner_out(own_servers, connect):
    server = own_servers.start(Postgres, wal_writer_delay="10s")
    url = server.new_url()
    stale, other = Holder(connect(url)), Holder(connect(url))
    stale.exchange()
    stale.broker.send([message("a")])
    held = stale.claim()
    stale.broker.close()
    server.kill()
    server.start()
    # Whether the claim reached the disk is up to the server. If it did, undo it as a crash would.
    server.sql(f"""
        SET search_path = {url.partition("namespace=")[2]};
        UPDATE messages SET state = 'ready', place = rank; UPDATE leases SET round = 1
    """)
    other.finish(other.claim(), [message("once", "out")])
    with pytest.raises(LeaseLost):
        stale.finish(held, [message("twice", "out")])
    assert texts(other.claim(pipe="out")) == ["once"]


def test_a_stalled_server_is_given_up_on_and_repeats_apply_once(own_servers, connect, monkeypatch):
    server = own_servers.start(Postgres)
    url = server.new_url()
    sender, runner = connect(url), Holder(connect(url))
    sender.send([message("a"), message("b")])
    round = runner.round(
        settled={"in": Settlement(done=runner.claim(1))},
        outputs=[message("hopped", "out")],
        claims=[Claim("in", 5)],
    )
    sent = [message("sent", "out")]
    server.freeze()
    with monkeypatch.context() as patch:
        patch.setattr(session, "SILENCE_SECONDS", 0.3)
        for stalled in (lambda: sender.send(sent), lambda: runner.broker.exchange(round)):
            with pytest.raises(BrokerUnavailable, match="no answer"):
                stalled()
    with pytest.raises(BrokerUnavailable, match="timeout"):
        connect(f"{url}&connect_timeout=2").pipes()
    # The abandoned calls are still in the server's sockets, and now race their repeats.
    server.thaw()
    assert sender.send(sent) == [sent[0].envelope.id]
    assert texts(runner.broker.exchange(round).claimed["in"]) == ["b"]
    assert sorted(texts(sender.peek("out"))) == ["hopped", "sent"]


def test_a_round_that_always_outlasts_the_silence_gets_through(own_servers, connect, monkeypatch):
    server = own_servers.start(Postgres)
    runner = Holder(connect(server.url()))
    runner.broker.send([message("a")])
    server.sql(
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_sleep(0.5); RETURN NEW; END';"
        "CREATE TRIGGER slow BEFORE UPDATE ON duto.leases FOR EACH ROW EXECUTE FUNCTION slow()"
    )
    monkeypatch.setattr(session, "SILENCE_SECONDS", 0.2)
    round, replies = runner.round(claims=[Claim("in", 5)]), []
    with pytest.raises(BrokerUnavailable, match="no answer"):
        runner.broker.exchange(round)

    def answered():
        with suppress(BrokerUnavailable):
            replies.append(runner.broker.exchange(round))
        return replies

    eventually(answered)
    assert texts(replies[0].claimed["in"]) == ["a"]


def test_a_repeated_send_gets_the_first_answer_although_all_was_consumed(broker, runner):
    [first] = broker.send([message("first", dedupe="k")])
    messages = [message("twin", dedupe="k"), message("fits"), message("does not")]
    ids = broker.send(messages, 2)
    runner.finish(runner.claim())
    assert broker.send(messages, 2) == ids == [first, messages[1].envelope.id]
    assert depth(broker) == Depth()


def test_a_round_that_was_held_up_on_its_way_moves_nothing(broker, runner, connect):
    late = runner.round(claims=[Claim("in", 5)], outputs=[message("once", "out")])
    runner.broker.exchange(late)
    broker.send([message("a")])
    connect().exchange(late)
    assert texts(runner.claim(1)) == ["a"]
    broker.send([message("b")])
    connect().exchange(late)
    assert (depth(broker), depth(broker, "out")) == (Depth(ready=1, in_flight=1), Depth(ready=1))


def test_a_runner_frozen_in_mid_round_holds_no_lock(server, url, schema, runner, application):
    runner.broker.set_ordered("in", True)
    # More than the sockets hold, so that the server cannot finish its answer.
    runner.broker.send([message("x" * 24 * MIB, key="k")])
    gate = application()
    gate.execute(f"LOCK {schema}.leases")
    claim = (
        "import sys; from duto.brokers import open_broker; from duto.model.records import *\n"
        "round = Round(lease=Lease('frozen', 0.1), number=1, claims=[Claim('in', 1)])\n"
        "open_broker(sys.argv[1]).exchange(round)"
    )
    with subprocess.Popen([sys.executable, "-c", claim, url]) as frozen:
        try:
            eventually(lambda: someone_waits_for_a_lock(server))
            frozen.send_signal(signal.SIGSTOP)
            gate.rollback()
            stuck = "SELECT FROM pg_stat_activity WHERE wait_event = 'ClientWrite'"
            eventually(lambda: server.sql(stuck))
            assert runner.gather(1, recover=True)[0].strikes == 1
        finally:
            frozen.kill()


def test_recovery_passes_over_a_commit_in_progress(
    server, schema, broker, runner, connect, application, background
):
    broker.send([message("a")])
    late = Holder(connect(), seconds=0.01)
    claimed = late.claim()
    time.sleep(0.05)
    gate = application()
    gate.execute(f"LOCK {schema}.journals")
    commit = background(
        late.exchange,
        settled={"in": Settlement(done=claimed)},
        outputs=[message("b", "out")],
        entries=[Entry("history", b"entry", 60, 100)],
    )
    eventually(lambda: someone_waits_for_a_lock(server))
    assert runner.claim(recover=True) == []
    gate.rollback()
    commit.result()
    assert (depth(broker), depth(broker, "out")) == (Depth(), Depth(ready=1))


def fail_once(server, schema, action):
    """Have the server do this at the next message that is added."""
    server.sql(f"""
        CREATE SEQUENCE {schema}.tries;
        CREATE FUNCTION {schema}.fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('{schema}.tries') = 1 THEN {action}; END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER fail BEFORE INSERT ON {schema}.messages
            FOR EACH ROW EXECUTE FUNCTION {schema}.fail()
    """)


@pytest.mark.parametrize(
    ("state", "text", "said"),
    [
        ("25P04", "too long", "raise transaction_timeout"),
        ("57014", "too long", "raise statement_timeout"),
        ("25P03", "idle", "idle"),
        ("57P05", "idle", "idle"),
        ("55P03", "locked", "locked"),
        ("55006", "in use", "in use"),
        ("72000", "snapshot too old", "too old"),
        ("53100", "no space", "Free space"),
        ("54000", "database is not accepting commands to avoid wraparound", "wraparound"),
        ("54000", "too many notifications in the NOTIFY queue", "NOTIFY"),
    ],
)
def test_a_fault_that_can_pass_is_waited_out(server, schema, broker, state, text, said):
    broker.pipes()
    fail_once(server, schema, f"RAISE '{text}' USING ERRCODE = '{state}'")
    messages = [message("a")]
    with pytest.raises(BrokerUnavailable, match=said):
        broker.send(messages)
    broker.send(messages)
    assert texts(broker.peek("in")) == ["a"]


def test_a_runner_outlives_a_transaction_timeout(server, url, schema, tmp_path):
    action = "RAISE 'too long' USING ERRCODE = '25P04'"
    if server.sql("SELECT FROM pg_settings WHERE name = 'transaction_timeout'"):
        url, action = f"{url}&options=-ctransaction_timeout%3D3s", "PERFORM pg_sleep(10)"
    with Project(tmp_path, url) as project:
        project.write("app.filter('in', to='out', attempts=1)(lambda text: text)")
        project.send("in", ["a"])
        fail_once(server, schema, action)
        assert "raise transaction_timeout" in project.drain().stderr
        assert project.bodies("out") == ["a"]


def test_a_healthy_connection_sends_to_a_new_pipe_after_a_restart(own_servers, application):
    server = own_servers.start(Postgres)
    app = duto.Pipeline(url=server.new_url())
    old, new = app.pipe("old", capacity=5), app.pipe("new", capacity=5)
    before = application(server.url(), autocommit=True)
    old.send("a", connection=before)
    server.stop()
    server.start()
    new.send("b", connection=application(server.url(), autocommit=True))
    with pytest.raises(BrokerError, match="Connect again"):
        old.send("c", connection=before)
    assert [m.body for m in old.peek() + new.peek()] == ["a", "b"]


def test_a_deadlock_is_retried(server, schema, runner, application, background):
    runner.exchange()
    other = application()
    other.execute(f"SET deadlock_timeout = '1min'; LOCK {schema}.journals")
    entry = Entry("history", b"entry", 60, 100)
    commit = background(runner.exchange, outputs=[message("a")], entries=[entry])
    eventually(lambda: someone_waits_for_a_lock(server))
    other.execute(f"SELECT FROM {schema}.leases FOR UPDATE")
    other.rollback()
    commit.result()
    assert texts(runner.claim()) == ["a"]


def test_racing_senders_keep_to_a_capacity_whatever_the_default_isolation(broker, connect, url):
    strict = f"{url}&options=-cdefault_transaction_isolation%3Drepeatable%5C%20read"
    senders = [connect(strict) for _ in range(4)]
    for capacity in range(1, 20):
        race(*[lambda s=s, c=capacity: s.send([message("a")], c) for s in senders])
        assert depth(broker) == Depth(ready=capacity)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_drops_the_broker_leaves_its_connection_open(url):
    broker = open_broker(url)
    broker.send([message("a")])
    if (child := os.fork()) == 0:
        del broker
        gc.collect()
        os._exit(0)
    os.waitpid(child, 0)
    with closing(broker):
        assert texts(broker.peek("in")) == ["a"]


# Upkeep


def test_only_news_of_its_own_pipes_wakes_a_runner(broker, runner):
    runner.claim(outputs=[message("own")])
    broker.send([message("a", "elsewhere")])
    time.sleep(0.2)
    assert not runner.broker.changed()
    broker.send([message("b")])
    eventually(runner.broker.changed)


def test_a_busy_runner_clears_its_dead_rows(server, schema, runner):
    many = [message(n) for n in range(vacuum.CLAIMS_BETWEEN)]
    runner.claim(len(many), outputs=many)
    count = "SELECT vacuum_count FROM pg_stat_user_tables WHERE relid = %s::regclass"
    eventually(lambda: server.sql(count, f"{schema}.messages") == [(1,)])


def rows_read(server, schema, inserted):
    """By the clients that were named for the schema, once they have gone."""
    # A backend reports its counts as it ends, and before version 15 they show a moment later.
    backends = "SELECT FROM pg_stat_activity WHERE application_name = %s"
    eventually(lambda: not server.sql(backends, schema))
    inserts = "SELECT n_tup_ins FROM pg_stat_user_tables WHERE relid = %s::regclass"
    eventually(lambda: server.sql(inserts, f"{schema}.messages") == [(inserted,)])
    return server.sql(
        "SELECT sum(seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes "
        "WHERE relid = t.relid)) FROM pg_stat_user_tables AS t "
        "WHERE schemaname = %s AND relname IN ('messages', 'loads')",
        schema,
    )[0][0]


def fill(server, schema, pipe, count):
    server.sql(
        f"INSERT INTO {schema}.messages (pipe, state, place, rank, sent_at, id, envelope) "
        "SELECT %s, 'ready', -3, -3, 0, n, '' FROM generate_series(1, %s) AS n",
        *(pipe, count),
    )


def test_a_send_with_a_capacity_reads_no_backlog(server, url, schema, connect):
    sender = connect(f"{url}&application_name={schema}")
    sender.pipes()
    fill(server, schema, "deep", 30_000)
    read = {}
    for pipe, stored in (("empty", 30_000), ("deep", 30_100)):
        sender.close()
        before = rows_read(server, schema, stored)
        for _ in range(100):
            assert sender.send([message("a", pipe)], 30_100)
        sender.close()
        read[pipe] = rows_read(server, schema, stored + 100) - before
    assert 0 < read["deep"] < 2 * read["empty"]
    assert sender.send([message("no room", "deep")], 30_100) == []
    # One commit in ten, at random, merges the changes to a pipe's count.
    changes = f"SELECT count(*) FROM {schema}.loads WHERE pipe = 'deep'"
    eventually(lambda: sender.send([message("a", "deep")]) and server.sql(changes)[0][0] < 40)


def test_counts_hold_while_senders_callers_and_runners_race(
    server, schema, broker, connect, application
):
    stays_open = application()
    send_within(broker, stays_open, [message("last")])

    def send(within):
        sender, caller = connect(), application()
        caller.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        for n in range(60):
            send_within(sender, caller, [message(n)]) if within else sender.send([message(n)], 999)
            caller.commit() if n % 4 else caller.rollback()

    def work():
        runner = Holder(connect())
        for n in range(40):
            for claimed in runner.claim(1):
                runner.finish([claimed]) if n % 4 else runner.bury(claimed)

    race(*[lambda within=within: send(within) for within in (True, False) * 2], work, work)
    stays_open.commit()
    [(rows,)] = server.sql(f"SELECT count(*) FROM {schema}.messages WHERE state <> 'dead'")
    assert depth(broker).load == rows >= 131


def test_racing_writers_lose_no_add_and_expired_values_are_cleared(server, schema, broker, connect):
    broker.write([Write(f"old/{n}", b"x", keep=3600) for n in range(40)])
    server.sql(f"UPDATE {schema}.records SET expires_at = 0")
    deadlocks = server.log.count("deadlock detected")
    winners = []

    def write(names):
        runner = Holder(connect())
        for n in range(20):
            writes = [Write(name, add=1) for name in names]
            runner.exchange(writes=writes) if n % 2 else runner.broker.write(writes)
            with suppress(Conflict):
                runner.broker.write([Write(f"once/{n}", expect=0)])
                winners.append(n)

    race(*[lambda names=names: write(names) for names in ("xyz", "zyx", "yzx")])
    assert broker.values("xyz") == dict.fromkeys("xyz", Value(b"", 60, 60))
    assert sorted(winners) == list(range(20))
    assert server.log.count("deadlock detected") == deadlocks
    assert server.sql(f"SELECT FROM {schema}.records WHERE name ^@ 'old/'") == []


def test_a_hop_reads_no_backlog_whatever_the_statistics_say(server, schema, broker, connect):
    runner = Holder(connect(f"{server.url()}?namespace={schema}&application_name={schema}"))
    runner.broker.set_ordered("in", True)
    server.sql(f"VACUUM ANALYZE {schema}.messages")
    runner.broker.send([message("late", delay=600.0) for _ in range(3000)])
    runner.broker.send([message(n, key="k") for n in range(3000)])
    runner.broker.close()
    before = rows_read(server, schema, 6000)
    for n in range(5):
        [claimed] = runner.claim(watch={"in": 5}, recover=True)
        runner.finish([claimed], [message("more", key="k", dedupe=str(n))])
    runner.exchange(last=True)
    runner.broker.close()
    assert 0 < rows_read(server, schema, 6005) - before < 1000


def test_finished_and_discarded_groups_leave_no_rows(server, schema, broker, runner):
    outputs = []
    for group in ("finished", "discarded"):
        member = [Membership("join", group, b"\0")]
        outputs += [message(group, "join", id=group, original="root")]
        outputs += [message("part", "join", groups=member)]
    broker.forward([ForwardedHop("far", "1", [*outputs, message("lost", groups=member)])])
    [call] = runner.claim(pipe="join")
    runner.finish([call], pipe="join")
    broker.purge("in", None)
    for table in ("messages", "groups", "parts"):
        assert server.sql(f"SELECT FROM {schema}.{table}") == []


def test_an_expired_dedupe_key_is_free_again_and_is_cleared(server, schema, broker):
    broker.send([message("a", dedupe="a"), message("b", dedupe="b")])
    server.sql(f"UPDATE {schema}.seen SET expires_at = expires_at - 24 * 3600")
    broker.send([message("a again", dedupe="a")])
    assert texts(broker.peek("in")) == ["a", "b", "a again"]
    assert server.sql(f"SELECT key FROM {schema}.seen WHERE scope = 'in'") == [("a",)]


# Sending inside the caller's transaction


def test_a_send_commits_and_rolls_back_with_its_caller(broker, runner, application):
    caller = application(
        row_factory=dict_row, cursor_factory=psycopg.ClientCursor, client_encoding="LATIN1"
    )
    caller.execute("SET search_path = pg_catalog")
    caller.commit()
    send_within(broker, caller, [message("undone", key="鍵", dedupe="鍵"), message("undone")])
    caller.rollback()
    ids = send_within(broker, caller, [message("a", key="鍵", dedupe="鍵"), message("b")])
    send_within(broker, caller, [message("late", key="鍵", delay=600.0)])
    assert caller.execute("SHOW search_path").fetchone() == {"search_path": "pg_catalog"}
    assert runner.claim() == []
    caller.commit()
    eventually(runner.broker.changed)
    assert [(d.envelope.id, d.envelope.key) for d in runner.claim()] == [
        (ids[0], "鍵"),
        (ids[1], None),
    ]
    assert depth(broker) == Depth(delayed=1, in_flight=2)


def test_a_job_commits_and_rolls_back_with_its_caller(url, runner, application):
    pipe, caller = duto.Pipeline(url=url).pipe("in"), application()
    undone = pipe.submit("undone", connection=caller)
    caller.rollback()
    jobs = [pipe.submit("a", connection=caller, dedupe=key) for key in ("k", "k", None)]
    keyed = pipe.submit("keyed", connection=caller, key="k")
    caller.commit()
    runner.finish(runner.claim())
    assert jobs[0].id == jobs[1].id
    assert [job.result(0) for job in (*jobs, keyed)] == [None] * 4
    with pytest.raises(UsageError, match="unknown"):
        undone.status()


def test_an_open_transaction_stalls_nobody_and_its_late_rows_run(broker, runner, application):
    caller = application()
    slow = [message("plain"), message("k slow", key="k"), message("twin", key="j", dedupe="d")]
    send_within(broker, caller, [*slow, message("j next", key="j")])
    broker.set_ordered("in", True)
    broker.send([message("k first", key="k")], 10)
    first, winner = runner.claim(outputs=[message("winner", dedupe="d")])
    runner.finish([winner])
    caller.commit()
    assert texts(runner.claim()) == ["plain", "j next"]
    runner.put_back(first)
    assert texts(runner.claim()) == ["k first"]
    runner.finish([first])
    assert texts(runner.claim()) == ["k slow"]


def test_a_committed_send_comes_before_later_ones(broker, runner, application):
    broker.set_ordered("in", True)
    [id] = send_within(broker, application(autocommit=True), [message("1", key="k", dedupe="d")])
    assert broker.send([message("twin", dedupe="d"), message("2", key="k")])[0] == id
    assert broker.send([message("no room")], 2) == []
    assert texts(broker.peek("in")) == ["1", "2"]
    assert texts(runner.claim()) == ["1"]


def test_a_callers_messages_join_a_pipe_that_became_fair(broker, runner, application):
    caller = application()
    send_within(broker, caller, [message(f"none{n}") for n in range(3)])
    send_within(broker, caller, [message(name, key="k") for name in ("k0", "k1")])
    broker.set_fair("in", True)
    caller.commit()
    assert texts(runner.claim()) == ["none0", "k0", "none1", "k1", "none2"]


def test_callers_debounce_with_each_other_and_with_senders(broker, runner, application):
    caller = application(autocommit=True)
    broker.set_fair("in", True)
    broker.set_ordered("in", True)
    broker.send([debounced_message("replaced", key=key) for key in "ab"])
    for name in ("a1", "a2", "b1"):
        send_within(broker, caller, [debounced_message(name, 0.001, key=name[0])])
    broker.send([debounced_message("b2", 0.001, key="b")])
    eventually(lambda: depth(broker) == Depth(ready=2))
    assert texts(runner.claim()) == ["a2", "b2"]


def test_callers_with_one_dedupe_key_get_one_id(server, broker, connect, application, background):
    [stored] = broker.send([message("stored", dedupe="old")])
    one, other = application(), application()
    ids = send_within(broker, one, [message(key, dedupe=key) for key in ("new", "new", "old")])
    assert ids == [ids[0], ids[0], stored]
    waiting = background(send_within, connect(), other, [message("twin", dedupe="new")])
    eventually(lambda: someone_waits_for_a_lock(server))
    one.commit()
    assert waiting.result() == [ids[0]]
    other.commit()
    assert texts(broker.peek("in")) == ["stored", "new"]
    assert broker.purge("in", [ids[0]]) == 1
    assert send_within(broker, one, [message("again", dedupe="new")]) != [ids[0]]


def test_a_caller_whose_snapshot_is_older_than_the_store_can_send(broker, runner, application):
    caller = application()
    caller.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    caller.execute("SELECT")
    send_within(broker, caller, [message("a", key="k", dedupe="d")])
    caller.commit()
    assert texts(runner.claim()) == ["a"]


def test_callers_that_race_runners_keep_each_key_in_order(broker, connect, application):
    broker.set_ordered("in", True)
    finished = {key: [] for key in "abc"}

    def send(key):
        sender, caller = connect(), application()
        for n in range(40):
            if n % 3:
                send_within(sender, caller, [message(n, key=key, dedupe=f"{key} {n}")])
                caller.commit()
            else:
                sender.send([message(n, key=key)])

    def work():
        runner = Holder(connect())
        for _ in until(lambda: all(len(done) >= 40 for done in finished.values())):
            for delivery in runner.claim():
                finished[delivery.envelope.key].append(int(delivery.envelope.body))
                runner.finish([delivery])

    race(*[lambda key=key: send(key) for key in finished], work, work)
    assert list(finished.values()) == [list(range(40))] * 3


def test_a_caller_of_another_user_is_told_the_grants_it_needs(server, schema, broker, application):
    user = f"shop_{uuid.uuid4().hex}"
    server.sql(f"CREATE USER {user} PASSWORD '{PASSWORD}'")
    caller = application(server.url(user=user), autocommit=True)
    sent = [message("a", key="k", dedupe="d")]
    for grant in (
        f"USAGE ON SCHEMA {schema}",
        f"SELECT, INSERT ON {schema}.messages",
        f"SELECT ON {schema}.seen",
    ):
        with pytest.raises(UsageError, match="needs USAGE on the schema"):
            send_within(broker, caller, sent)
        server.sql(f"GRANT {grant} TO {user}")
    send_within(broker, caller, sent)
    assert texts(broker.peek("in")) == ["a"]


def test_a_connection_that_cannot_serve_is_refused(server, broker, connect, schema, application):
    with pytest.raises(UsageError, match="connection= takes"):
        send_within(broker, object(), [message("a")])
    elsewhere = server.url(new_database(server))
    with pytest.raises(UsageError, match="not connected to the database"):
        send_within(broker, application(elsewhere), [message("a")])
    connect(f"{elsewhere}?namespace={schema}").pipes()
    with pytest.raises(UsageError, match="not connected to the database"):
        send_within(broker, application(elsewhere), [message("a")])
    ended = application()
    ended.close()
    with pytest.raises(DutoError) as raised:
        send_within(broker, ended, [message("a")])
    # Unavailable would invite a repeat, but the transaction is gone.
    assert type(raised.value) is BrokerError


# Versions of the routines, and formats


def test_versions_of_the_routines_stand_side_by_side_and_old_ones_go(
    server, schema, broker, connect, monkeypatch
):
    def installed():
        return server.sql(
            "SELECT count(DISTINCT right(proname, 12)) FROM pg_proc "
            "WHERE pronamespace = %s::regnamespace AND proname ~ '_[0-9a-f]{12}$'",
            schema,
        )[0][0]

    broker.send([message("first")])
    source = schemas.routine_source()
    for n in range(5):
        with monkeypatch.context() as patch:
            patch.setattr(schemas, "routine_source", lambda n=n: f"{source} -- {n}")
            patch.setattr(schemas, "routines", cache(schemas.routines.__wrapped__))
            connect().send([message(n)])
        assert installed() == min(n + 2, 5)
    assert texts(broker.peek("in")) == ["first", *"01234"]


@pytest.fixture
def format_1(server, schema):
    """A store that the release wrote, with the release's routines. Its runner is gone."""
    dump = gzip.decompress((Path(__file__).parents[2] / "formats/v1/postgres.sql.gz").read_bytes())
    server.sql(re.sub(r"\bfixture\b", schema, dump.decode()))
    server.sql(f"UPDATE {schema}.leases SET expires_at = 0")


def call_as_the_release(connection, schema, operation, request):
    connection.execute(f"CALL {schema}.call(%s, %s, '', NULL, NULL)", (operation, request))


def catalogue(server, schema):
    return server.sql(
        "SELECT oid, xmin FROM pg_proc WHERE pronamespace = %s::regnamespace UNION ALL "
        "SELECT oid, xmin FROM pg_class WHERE relnamespace = %s::regnamespace ORDER BY 1",
        *(schema, schema),
    )


def ignore(done, total):
    pass


@pytest.mark.usefixtures("format_1")
def test_format_1_serves_unchanged_and_clients_follow_the_upgrade(
    server, url, schema, broker, runner, connect, application
):
    before = catalogue(server, schema)
    caller, receiver = application(), Holder(connect(), is_runner=False)
    broker.send([message("a"), message("purged"), message("b")], 5)
    send_within(broker, caller, [message("c", key="k")])
    caller.commit()
    assert broker.purge("in", [list(broker.peek("in"))[1].id]) == 1
    receiver.bury(*receiver.claim(1))
    assert broker.retry_dead("in", None) == 1
    broker.write([Write("mine", b"yes"), Write("missing", delete=True)])
    assert broker.values(["mine"]) == {"mine": Value(b"yes")}
    with pytest.raises(UsageError, match="duto migrate"):
        broker.write([Write("count", add=1)])
    held = receiver.claim(1)
    runner.exchange()
    assert (broker.upgrade(ignore), broker.format()) == (False, 1)
    assert catalogue(server, schema) == before

    runner.exchange(last=True)
    depths, told = broker.depths(broker.pipes()), []
    assert connect().upgrade(lambda *counts: told.append(counts))
    assert told == server.sql(f"SELECT count(*), count(*) FROM {schema}.messages")
    send_within(broker, caller, [message("d")])
    caller.commit()
    receiver.finish(held)
    assert broker.depths(depths) == depths | {"in": Depth(ready=3)}
    assert (broker.format(), texts(broker.peek("in"))) == (2, ["b", "c", "d"])
    assert broker.values(["mine"]) == {"mine": Value(b"yes", 0, 1)}


@pytest.mark.usefixtures("format_1")
def test_a_user_who_may_only_read_can_read_either_format(server, schema, broker, connect):
    user = f"reader_{uuid.uuid4().hex}"
    server.sql(f"""
        CREATE USER {user} PASSWORD '{PASSWORD}';
        GRANT USAGE ON SCHEMA {schema} TO {user};
        GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {user}
    """)
    reader = connect(f"{server.url(user=user)}?namespace={schema}", create=False)

    def read():
        pipes = reader.pipes()
        return reader.depths(pipes), texts(reader.peek("orders")), list(reader.values([""]))

    before = read()
    assert broker.upgrade(ignore)
    assert read() == before


@pytest.mark.usefixtures("format_1")
def test_an_upgrade_waits_for_an_open_transaction_and_counts_what_it_sent(broker, application):
    caller = application()
    send_within(broker, caller, [message("a")])
    with pytest.raises(BrokerUnavailable, match="while a transaction"):
        broker.upgrade(ignore)
    assert broker.format() == 1
    caller.commit()
    assert broker.upgrade(ignore)
    assert depth(broker) == Depth(ready=1)


@pytest.mark.usefixtures("format_1")
def test_a_runner_that_starts_just_before_the_lock_stops_the_upgrade(
    server, schema, broker, application, background
):
    starting = application()
    starting.execute(
        f"INSERT INTO {schema}.leases (id, is_runner, expires_at) VALUES ('', true, 9e9)"
    )
    upgraded = background(broker.upgrade, ignore)
    eventually(lambda: someone_waits_for_a_lock(server))
    starting.commit()
    assert (upgraded.result(), broker.format()) == (False, 1)


@pytest.mark.usefixtures("format_1")
@pytest.mark.parametrize("is_killed", [False, True])
def test_calls_that_meet_an_upgrade_half_way(
    server, url, schema, broker, connect, application, background, is_killed
):
    sender, writer, caller = connect(), connect(), application(autocommit=True)
    send_within(broker, caller, [message("a")])
    gate = application()
    # The upgrade comes to this function when it has locked the tables.
    gate.execute(f"ALTER FUNCTION {schema}.dispatch COST 7")

    def wait_until_blocked(count):
        eventually(lambda: len(someone_waits_for_a_lock(server)) == count)

    sender.pipes()
    upgraded = background(connect(f"{url}&application_name={schema}").upgrade, ignore)
    wait_until_blocked(1)
    old = application(autocommit=True)
    released = background(call_as_the_release, old, schema, "sweep", '{"pipe":"in","state":"dead"}')
    current = [
        background(sender.send, [message("b")]),
        background(send_within, broker, caller, [message("c")]),
        background(writer.write, [Write("mine", b"yes")]),
    ]
    wait_until_blocked(5)
    if is_killed:
        upgrader = "FROM pg_stat_activity WHERE application_name = %s"
        server.sql(f"SELECT pg_terminate_backend(pid) {upgrader}", schema)
        assert isinstance(upgraded.exception(), BrokerUnavailable)
    gate.rollback()
    for call in current:
        call.result()
    if is_killed:
        released.result()
        assert broker.format() == 1 and broker.upgrade(ignore)
    else:
        assert upgraded.result() and "Upgrade Duto" in str(released.exception())
    with pytest.raises(psycopg.Error, match="Upgrade Duto"):
        call_as_the_release(old, schema, "read", '{"pipe":"in","state":"dead"}')
    assert (depth(broker), sorted(texts(broker.peek("in")))) == (Depth(ready=3), ["a", "b", "c"])
    assert broker.values(["mine"])["mine"].data == b"yes"


# Behind a pooler


@pytest.mark.usefixtures("format_1")
def test_clients_race_to_upgrade_through_a_pooler(server, schema, own_servers, connect):
    bouncer = own_servers.start(PgBouncer, server=server)
    idle, *clients = [connect(f"{bouncer.url()}?namespace={schema}") for _ in range(4)]
    idle.send([message("a")])
    outcomes = []
    race(*[lambda client=client: outcomes.append(client.upgrade(ignore)) for client in clients])
    assert outcomes == [True] * 3
    assert len(idle.send([message("b"), message("no room")], 2)) == 1


def test_nothing_is_left_on_a_poolers_connections(server, own_servers, connect, application):
    bouncer = own_servers.start(PgBouncer, server=server)
    runner = Holder(connect(bouncer.new_url()))
    for n in range(10):
        runner.finish(runner.claim(outputs=[message(n)]), [message(n, "out")])
    assert depth(runner.broker, "out") == Depth(ready=10)
    # Each open transaction takes another of the pool's connections.
    for _ in range(bouncer.pool_size):
        left = application(bouncer.url()).execute(
            "SELECT name FROM pg_settings WHERE source = 'session' "
            "AND name NOT IN ('application_name', 'client_encoding') "
            "UNION ALL SELECT pg_listening_channels() "
            "UNION ALL SELECT name FROM pg_prepared_statements "
            "UNION ALL SELECT locktype FROM pg_locks "
            "WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
        )
        assert left.fetchall() == []


def test_runners_work_through_pgbouncer_in_transaction_mode(server, own_servers, tmp_path):
    bouncer = own_servers.start(PgBouncer, server=server)
    with Project(tmp_path, bouncer.new_url()) as project:
        project.write("""
            @app.filter("texts", to="words", workers=1)
            def split(text: str):
                yield from text.split()

            @app.filter("words", to="loud", workers=1, ordered=True)
            def shout(word: str) -> str:
                return word.upper()

            @app.join("loud", of="texts", to="done", workers=1)
            def glue(words: list[str]) -> str:
                return " ".join(words)
        """)
        runners = [project.start() for _ in range(2)]
        project.send("texts", [f"text number {n}" for n in range(30)])
        eventually(lambda: len(project.bodies("done")) >= 30)
        # The runners are idle by now, and hear of this only by polling.
        with psycopg.connect(bouncer.url()) as caller:
            project.app.pipe("texts").send("in a transaction", key="k", connection=caller)
        eventually(lambda: len(project.bodies("done")) >= 31)
        for runner in runners:
            runner.stop()
        expected = ["IN A TRANSACTION", *(f"TEXT NUMBER {n}" for n in range(30))]
        assert sorted(project.bodies("done")) == sorted(expected)
    assert "WARNING" not in bouncer.log
