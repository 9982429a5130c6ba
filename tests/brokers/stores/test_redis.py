"""What is particular to Redis and Valkey."""

import os
import random
import re
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from duto.brokers import open_broker
from duto.brokers.stores.redis import client
from duto.errors import BrokerError, BrokerUnavailable, Conflict, LeaseLost, UsageError
from duto.model.bundle import Bundle, bundled
from duto.model.envelope import BYTES, MAX_BODY_BYTES, MIB, Envelope, Membership, Outgoing
from duto.model.records import (
    Claim,
    Death,
    Depth,
    Entry,
    ForwardedHop,
    PutBack,
    Settlement,
    Tally,
    Value,
    Write,
    deliveries,
)
from tests.brokers.conformance.holder import Holder, debounced_message, depth, message, texts
from tests.project import eventually
from tests.servers import free_port
from tests.servers.redis import RedisServer

PASSWORD = "s3cr/et@#"


@pytest.fixture
def start(own_servers):
    return lambda **settings: own_servers.start(RedisServer, **settings)


@pytest.fixture
def server(start):
    return start()


@pytest.fixture
def admin(server):
    with redis.Redis(port=server.port, host="127.0.0.1", retry=Retry(NoBackoff(), 0)) as opened:
        yield opened


@pytest.fixture
def connect():
    opened = []

    def connect(url, create=True):
        opened.append(open_broker(url, create=create))
        return opened[-1]

    yield connect
    for broker in opened:
        broker.close()


@pytest.fixture
def broker(server, connect):
    return connect(url_of(server))


@pytest.fixture
def runner(server, connect):
    return Holder(connect(url_of(server)))


def url_of(server, login="", rest=""):
    return f"redis://{login}127.0.0.1:{server.port}{rest}"


def contents(admin):
    return {key: admin.dump(key) for key in admin.scan_iter()}


def hop(runner, claimed, **steps):
    outputs = [message(text, "out") for text in texts(claimed)]
    return runner.round(settled={"in": Settlement(done=claimed)}, outputs=outputs, **steps)


def split(count, group="g"):
    members = [[Membership("join", group, n.to_bytes(4))] for n in range(count)]
    parts = [message(n, "work", groups=groups) for n, groups in enumerate(members)]
    return bundled([message("whole", "join", id=group, original="root"), *parts])


def join_all(runner):
    while claimed := runner.claim(20_000, "work"):
        runner.finish(claimed, bundled(Outgoing("join", part.envelope) for part in claimed), "work")
    [call] = runner.claim(pipe="join")
    runner.finish([call], pipe="join")
    return texts(call.parts)


# The URL and the login


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        ("redis://127.0.0.1?namespace=a:b", "namespace must be"),
        ("redis://127.0.0.1?namespace=", "give namespace a value"),
        ("redis://127.0.0.1?retry_on_timeout=true", "no option 'retry_on_timeout'"),
        ("redis://127.0.0.1?socket_timeout=soon", "must be numbers"),
        ("redis://127.0.0.1?socket_timeout=0", "above 0"),
        ("redis://127.0.0.1?ssl_ca_certs=ca.pem", "rediss://"),
        ("rediss://127.0.0.1?ssl_cert_reqs=maybe", "required, optional or none"),
        ("redis://127.0.0.1/orders", "DATABASE NUMBER"),
        ("redis://127.0.0.1:99999", "PORT"),
        ("redis://:s3cr/et@127.0.0.1", "percent-encoded"),
        ("redis://:1?s3cr@127.0.0.1", "percent-encoded"),
        ("redis://:1#s3cr@127.0.0.1", "percent-encoded"),
        ("redis://:[s3cr@127.0.0.1", "percent-encoded"),
    ],
)
def test_a_bad_url_is_refused_with_its_remedy(url, remedy):
    with pytest.raises(UsageError, match=remedy) as refused:
        open_broker(url)
    assert "s3cr" not in str(refused.value)


def test_a_password_is_checked_and_never_shown(start, connect):
    server = start(requirepass=PASSWORD)
    right = url_of(server, f":{quote(PASSWORD, safe='')}@")
    connect(right).send([message("a")])
    for url in (url_of(server), url_of(server, ":s3cr@"), url_of(server, rest="?password=s3cr")):
        with pytest.raises(UsageError, match="user name or password") as refused:
            connect(url).pipes()
        assert "s3cr" not in str(refused.value)
    server.kill()
    with pytest.raises(BrokerUnavailable, match=f"127.0.0.1:{server.port}") as refused:
        connect(right).pipes()
    assert "s3cr" not in str(refused.value)


def test_a_user_needs_only_the_grant_that_the_error_names(server, admin, connect):
    admin.execute_command("ACL SETUSER app on >pw ~duto:* +@all -@stream")
    broker = connect(url_of(server, "app:pw@"))
    with pytest.raises(UsageError, match="XADD") as refused:
        broker.send([message("a")])
    assert admin.keys() == []
    grant = str(refused.value).partition("Grant it ")[2]
    admin.execute_command(f"ACL SETUSER app reset on >pw {grant}")
    runner = Holder(broker)
    runner.claim(entries=[Entry("history", b"x", 60, 100)])
    broker.changed()
    connect(url_of(server)).send([message("a")])
    eventually(broker.changed)
    assert texts(runner.claim()) == ["a"]
    [warning] = broker.warnings()
    assert "does not show its appendfsync" in warning


def test_a_user_with_no_channel_still_works(server, admin, connect):
    admin.execute_command("ACL SETUSER app on >pw ~duto:* resetchannels +@all")
    runner = Holder(connect(url_of(server, "app:pw@")))
    assert texts(runner.claim(outputs=[message("a")])) == ["a"]
    assert not runner.broker.changed()


def test_permission_is_checked_for_every_command_that_the_script_uses():
    folder = Path(client.__file__).parent / "lua"
    source = "".join(path.read_text() for path in folder.iterdir())
    used = set(re.findall(r"\(\s*'([A-Z]+)',", source))
    checked = set(re.findall(r"\{ '([A-Z]+)', STORE", source))
    assert used - checked == {"PUBLISH"}


def test_tls(start, connect, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)
    start(tls_port=port, tls_cert_file=certificate, tls_key_file=key, tls_ca_cert_file=certificate)
    options = f"ssl_certfile={certificate}&ssl_keyfile={key}"
    url = f"rediss://127.0.0.1:{port}?{options}&ssl_ca_certs={certificate}"
    runner = Holder(connect(url))
    runner.claim()
    runner.broker.changed()
    connect(url).send([message("x" * 3_000_000)])
    eventually(runner.broker.changed)
    assert texts(runner.claim()) == ["x" * 3_000_000]
    assert connect(f"rediss://127.0.0.1:{port}?{options}&ssl_cert_reqs=none").pipes() == ["in"]
    untrusted, no_file = f"rediss://127.0.0.1:{port}?{options}", f"{url}.missing"
    for bad in (untrusted, no_file, url.replace("127.0.0.1", "localhost")):
        with pytest.raises(UsageError, match="ssl_ca_certs"):
            connect(bad).pipes()


def test_namespaces_and_databases_stay_apart(server, admin, connect):
    places = ["", "?namespace=other", "/1"]
    for place in places:
        connect(url_of(server, rest=place)).send([message(place)])
    assert [texts(connect(url_of(server, rest=p)).peek("in")) for p in places] == [
        [place] for place in places
    ]
    assert {key.partition(b":")[0] for key in contents(admin)} == {b"duto", b"other"}
    with pytest.raises(UsageError, match="no database of that number"):
        connect(url_of(server, rest="/99")).pipes()


def test_cluster_mode_is_refused(start, connect):
    server = start(cluster_enabled="yes", cluster_port=free_port())
    with pytest.raises(UsageError, match="cluster mode"):
        connect(url_of(server)).send([message("a")])
    # A Valkey 9 cluster may have several databases, so it faults only the number.
    with pytest.raises(UsageError, match=r"cluster mode|no database of that number"):
        connect(url_of(server, rest="/1")).send([message("a")])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, []),
        ({"appendfsync": "everysec"}, ["appendfsync everysec"]),
        ({"appendonly": "no", "maxmemory_policy": "allkeys-lru"}, ["pipes", "appendonly off"]),
        ({"maxmemory_policy": "volatile-lru"}, ["dedupe keys"]),
    ],
)
def test_risky_settings_are_warned_of(start, connect, settings, expected):
    warnings = connect(url_of(start(**settings))).warnings()
    assert len(warnings) == len(expected)
    assert all(words in warning for words, warning in zip(expected, warnings, strict=True))


# The stored format


def test_only_a_creating_client_makes_a_store(server, admin, connect):
    looker = connect(url_of(server), create=False)
    for use in (looker.pipes, Holder(looker).claim):
        with pytest.raises(UsageError, match="no Duto store"):
            use()
    assert admin.keys() == []
    senders = [connect(url_of(server)) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda sender: sender.send([message("a")]), senders))
    assert depth(looker) == Depth(ready=8)


def test_a_newer_format_is_refused_even_on_an_open_connection(broker, admin):
    broker.send([message("a")])
    admin.hincrby("duto:store", "format", 1)
    broker.send([message("a newer format that still allows this one")])
    admin.hincrby("duto:store", "oldest_writer", 1)
    before = contents(admin)
    for use in (broker.format, Holder(broker).claim, lambda: broker.send([message("b")])):
        with pytest.raises(UsageError, match=r"format 3.*Upgrade Duto"):
            use()
    assert contents(admin) == before


def test_a_new_store_is_in_the_current_format(broker, admin):
    assert broker.upgrade(print)
    broker.send([message("a")])
    assert admin.hmget("duto:store", "format", "oldest_writer") == [b"2", b"2"]


def make_format_1(admin):
    admin.hset("duto:store", "format", 1)
    admin.hset("duto:records", mapping={"filter/a": b"\xff", "paused/a": b"1"})


def test_format_1_keeps_its_values_where_the_release_reads_them(broker, admin):
    make_format_1(admin)
    broker.write([Write("paused/a", delete=True), Write("scale/a", b"2")])
    assert broker.values(["scale/", "paused/"]) == {"scale/a": Value(b"2")}
    assert admin.hgetall("duto:records") == {b"filter/a": b"\xff", b"scale/a": b"2"}
    assert lasting_keys(admin) == {"duto:store", "duto:records"}
    assert admin.hgetall("duto:store") == {b"format": b"1"}


def test_an_upgrade_waits_for_runners_but_not_for_receivers(server, connect, broker, runner, admin):
    make_format_1(admin)
    receiver = Holder(connect(url_of(server)), is_runner=False)
    broker.send([message("a"), message("b")])
    received = receiver.claim(1)
    runner.claim()
    before = contents(admin)
    assert (broker.upgrade(print), broker.format(), contents(admin)) == (False, 1, before)
    runner.exchange(last=True)
    assert broker.upgrade(print)
    receiver.finish(received)
    receiver.broker.write([Write("paused/a", add=2, expect=1)])
    assert (receiver.broker.format(), texts(broker.peek("in"))) == (2, ["b"])
    expected = {"filter/a": Value(b"\xff", 0, 1), "paused/a": Value(b"1", 2, 2)}
    assert broker.values([""]) == expected


def test_expired_values_go_with_a_later_write(broker, admin):
    broker.write([Write(str(n), b"x", keep=0.0) for n in range(5)] + [Write("brief", keep=0.01)])
    eventually(lambda: broker.values([""]) == {})
    broker.write([Write("other", delete=True)])
    assert lasting_keys(admin) == {"duto:store"}


def test_a_conflict_names_any_value_and_writes_nothing(runner, admin):
    name = 'a "b" <c>\n, with args é'
    with pytest.raises(Conflict) as refused:
        runner.exchange(outputs=[message("a")], writes=[Write("fine"), Write(name, expect=1)])
    assert (refused.value.names, admin.keys()) == ([name], [])


def test_a_key_of_the_wrong_type_stops_a_round_before_it_writes(broker, runner, admin):
    claimed = runner.claim(outputs=[message("a")])
    round = hop(runner, claimed, note=b"n", entries=[Entry("history", b"x", 60, 100)])
    round.writes = [Write("v", keep=60.0)]
    round.outputs += [message("late", "out", 60.0, key="k", dedupe="d"), *split(1)]
    foreign = "pipe:out:ready pipe:out:delayed pipe:out:keys pipe:work:messages pipe:join:calls "
    foreign += "dedupe:out:d groups parts open_groups notes journal:history journal_bytes "
    foreign += "values value_names value_expiries"
    for key in foreign.split():
        admin.rpush(f"duto:{key}", "another program's")
        before = contents(admin)
        with pytest.raises(UsageError, match="nothing was changed"):
            runner.broker.exchange(round)
        assert contents(admin) == before
        admin.delete(f"duto:{key}")
    runner.broker.exchange(round)
    assert depth(broker, "out") == Depth(ready=1, delayed=1)


@pytest.mark.parametrize("part", ["messages", "ready", "state"])
def test_an_evicted_key_is_reported(broker, runner, admin, part):
    broker.send([message("a")])
    admin.delete(f"duto:pipe:in:{part}")
    with pytest.raises(BrokerError, match=r"duto:pipe:in:\* .* evicted or deleted"):
        runner.claim()
    admin.delete(*admin.keys("duto:pipe:in:*"))
    assert texts(Holder(broker).claim(outputs=[message("b")])) == ["b"]


@pytest.mark.parametrize("evicted", [["groups"], ["parts"], ["groups", "parts"]])
@pytest.mark.parametrize("is_whole", [False, True])
def test_an_evicted_group_stops_a_round_before_it_writes(runner, admin, evicted, is_whole):
    parts = runner.claim(pipe="work", outputs=split(2))
    arrived = parts if is_whole else parts[:1]
    runner.finish(arrived, [Outgoing("join", part.envelope) for part in arrived], "work")
    admin.delete(*(f"duto:{key}" for key in evicted))
    before = contents(admin)
    with pytest.raises(BrokerError, match=r"duto:groups.* evicted or deleted"):
        runner.claim(pipe="join", outputs=[message("a")])
    assert contents(admin) == before


def lasting_keys(admin):
    return {key.decode() for key in contents(admin) if admin.ttl(key) < 0}


def test_empty_pipes_leave_only_fixed_state(broker, runner, admin):
    broker.set_fair("work", True)
    broker.send([debounced_message("a", pipe="work"), message("b", "last", cost=2.0)])
    broker.purge("work", None)
    runner.finish(runner.claim(pipe="last"), pipe="last")
    broker.set_ordered("in", True)
    broker.send([message(n, delay=600.0 * (n == 3), key="k", dedupe=str(n)) for n in range(4)])
    broker.forward([ForwardedHop("far", "1", [message("plain"), message("plain")])])
    first, second, _ = runner.claim(note=b"note")
    runner.bury(first)
    runner.put_back(second)
    runner.exchange(outputs=split(3))
    join_all(runner)
    runner.exchange(outputs=split(3, "purged"), last=True)
    broker.delete_dead("in", None)
    broker.purge("in", None)
    broker.purge("work", None)
    states = {f"duto:pipe:{pipe}:state" for pipe in ("in", "work", "join", "last")}
    assert lasting_keys(admin) == {"duto:store", "duto:pipes", *states}


def test_an_idle_round_writes_nothing(runner, admin):
    runner.claim()
    before = admin.info("persistence")["aof_current_size"]
    runner.claim(recover=True, watch={"in": 10}, tallies={"in": Tally()})
    assert admin.info("persistence")["aof_current_size"] == before


# Sizes


def test_the_largest_body_passes(start, connect):
    runner = Holder(connect(url_of(start(appendonly="no"), rest="?socket_timeout=120")))
    body = os.urandom(MAX_BODY_BYTES)
    runner.broker.send(
        [message("a"), Outgoing("in", Envelope("b", "b", body, BYTES)), message("c")]
    )
    small, large = runner.claim()
    assert texts([small]) == ["a"]
    assert large.envelope.body == body
    assert texts(runner.claim()) == ["c"]


def test_a_split_into_100_000_parts_is_joined(server, connect):
    runner = Holder(connect(url_of(server, rest="?socket_timeout=120")))
    runner.exchange(outputs=split(100_000))
    assert join_all(runner) == [str(n) for n in range(100_000)]


def commands_for(admin, work):
    before = admin.info("stats")["total_commands_processed"]
    work()
    return admin.info("stats")["total_commands_processed"] - before


def test_a_group_costs_in_proportion_to_its_parts(runner, admin):
    def cost(count):
        return commands_for(
            admin, lambda: (runner.exchange(outputs=split(count)), join_all(runner))
        )

    assert cost(10_000) <= 10 * cost(1_000)


def test_a_claim_costs_the_same_behind_any_backlog(broker, runner, admin):
    broker.set_ordered("in", True)
    costs = []
    for count in (10, 10_000):
        broker.send([message(n, key="k") for n in range(count)])
        broker.send([message(n, delay=600.0) for n in range(count)])
        runner.finish(runner.claim())
        costs.append(commands_for(admin, lambda: runner.finish(runner.claim())))
    assert costs[0] == costs[1]


def test_sends_reads_and_upgrades_cost_the_same_at_any_size(broker, admin):
    broker.values([])  # Loads the script for reading.
    costs = []
    for count in (1, 5_000):
        broker.send([message(n, key="k") for n in range(count)])
        broker.write([Write(f"many/{n}") for n in range(count)] + [Write("one")])
        send = commands_for(admin, lambda: broker.send([message("a")], capacity=10**6))
        read = commands_for(admin, lambda: broker.values(["one"]))
        make_format_1(admin)
        costs.append((send, read, commands_for(admin, lambda: broker.upgrade(print))))
    assert costs[0] == costs[1]


def test_a_request_may_be_longer_than_the_server_allows_an_argument(start, connect, monkeypatch):
    monkeypatch.setattr(client, "ARGUMENT_BYTES", MIB)
    broker = connect(url_of(start(proto_max_bulk_len=MIB)))
    sent = [letter * 200_000 for letter in "abcdefg"] + ["large" * 100_000]
    broker.send([message(text) for text in sent])
    assert texts(broker.peek("in")) == sent


# The state machine's bundles are small, so full ones are held to SQLite on random work.


class Twin:
    """Takes the steps that a seed chooses, and says what it saw."""

    def __init__(self, broker, seed):
        self.broker, self.random = broker, random.Random(seed)
        self.holder, self.held, self.sent = Holder(broker), [], 0

    def step(self):
        steps = [self.send, self.hop, self.hop, self.hop, self.operate, self.replace_runner]
        seen = self.random.choice(steps)()
        waiting = [(e.id, e.body) for e in self.broker.peek("in")]
        return seen, depth(self.broker), waiting, texts(self.broker.dead_letters("in"))

    def messages(self):
        odd = [{"priority": 5}, {"key": "k"}, {"delay": 600.0}, {"dedupe": "d"}, {"ttl": 900.0}]
        made = []
        for _ in range(self.random.choice([1, 3, 30, 150])):
            self.sent += 1
            fields = self.random.choice(odd) if self.random.random() < 0.05 else {}
            padding = " " * self.random.choice([0] * 50 + [300, 20_000, 40_000])
            made.append(message(f"{self.sent}{padding}", id=str(self.sent), **fields))
        return made

    def some(self, items):
        share = self.random.choice([0, 0.1, 0.9, 1])
        return [item for item in items if self.random.random() < share]

    def send(self):
        return self.broker.send(self.messages(), self.random.choice([None, 100]))

    def hop(self):
        settled = self.some(self.held)
        self.held = [delivery for delivery in self.held if delivery not in settled]
        self.random.shuffle(settled)
        back, dead, done = settled[:3], settled[3:5], settled[5:]
        for delivery in back:
            delivery.attempts += 1
        returns = [PutBack(delivery, self.random.choice([0.0, 600.0])) for delivery in back]
        settlement = Settlement(done, returns, [Death(delivery, "broken") for delivery in dead])
        outputs = self.messages() if self.random.random() < 0.3 else []
        limit = self.random.choice([1, 7, 64, 200])
        claimed = self.holder.claim(limit, settled={"in": settlement}, outputs=outputs)
        self.held += claimed
        return [(d.envelope.id, d.envelope.body, d.envelope.ttl, d.attempts) for d in claimed]

    def operate(self):
        ids = self.some([str(n) for n in range(self.sent + 1)])
        act = self.random.choice(["purge", "retry_dead", "delete_dead", "set_ordered"])
        return getattr(self.broker, act)("in", bool(ids) if act == "set_ordered" else ids)

    def replace_runner(self):
        self.holder.exchange(last=True)
        self.holder, self.held = Holder(self.broker), []


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_random_work_goes_as_on_sqlite(broker, admin, connect, tmp_path, seed):
    here, reference = Twin(broker, seed), Twin(connect(f"sqlite:///{tmp_path}/duto.db"), seed)
    for _ in range(150):
        assert here.step() == reference.step()
    here.replace_runner()
    broker.purge("in", None)
    broker.delete_dead("in", None)
    assert lasting_keys(admin) == {"duto:store", "duto:pipes", "duto:pipe:in:state"}


def test_each_message_of_a_recovered_bundle_gets_its_strike(broker, runner):
    broker.send([message(n) for n in range(100)])
    Holder(broker, seconds=0.01).claim(70)
    time.sleep(0.05)
    claims = [runner.claim(limit, recover=True) for limit in (5, 100, 100)]
    assert [[d.strikes for d in claimed] for claimed in claims] == [[1] * 5, [1] * 65, [0] * 30]
    assert [text for claimed in claims for text in texts(claimed)] == list(map(str, range(100)))


def test_a_hop_costs_by_the_bundle_whatever_its_keys_and_priority(broker, runner, admin):
    def cost(count):
        messages = [message(n, key=str(n), priority=5) for n in range(count)]
        round = runner.round(outputs=bundled(messages), claims=[Claim("in", count)])
        [bundle] = runner.broker.exchange(round).claimed["in"]
        assert (bundle.keys, bundle.priority) == ([str(n) for n in range(count)], 5)
        settled = {"in": Settlement(done_bundles=[bundle])}
        return commands_for(admin, lambda: runner.exchange(settled=settled))

    cost(2)  # Loads the scripts.
    assert cost(2) == cost(250)


def test_a_bundle_that_order_cut_in_flight_is_given_again(broker, runner):
    keys = ["a", None, 'é/"\\\n😀', "a"]
    broker.send([message(n, key=key) for n, key in enumerate(keys)])
    round = runner.round(claims=[Claim("in", 4)])
    [bundle] = runner.broker.exchange(round).claimed["in"]
    assert bundle.keys == keys
    broker.set_ordered("in", True)
    assert texts(runner.broker.exchange(round).claimed["in"]) == ["0", "1", "2", "3"]
    runner.exchange(settled={"in": Settlement(returned_bundles=[bundle])})
    assert depth(broker) == Depth(ready=3, held=1)


def test_format_1_gets_only_bundles_that_the_release_can_cut(broker, runner, admin):
    make_format_1(admin)
    sent = [
        *(message(n) for n in range(250)),
        *(message(n, priority=1) for n in range(2)),
        *(message(n, priority=0, key="k") for n in range(2)),
    ]
    broker.send(sent)
    broker.send([message(n, "keyed", key="k") for n in range(2)])
    reply = runner.broker.exchange(runner.round(claims=[Claim("in", 999), Claim("keyed", 9)]))
    claimed = reply.claimed["in"] + reply.claimed["keyed"]
    assert [len(item) if type(item) is Bundle else 1 for item in claimed] == [127, 123, *[1] * 6]
    assert texts(reply.claimed["in"]) == texts(sent)


def test_recovery_costs_by_the_bundle(broker, runner, admin):
    broker.send([message(n) for n in range(4000)])
    Holder(broker, seconds=0.0).claim(4000)
    assert commands_for(admin, lambda: runner.exchange(recover=True)) < 60
    assert depth(broker) == Depth(ready=4000)


def test_a_group_opens_again_while_its_join_waits(runner):
    for count in (2, 1):
        parts = runner.claim(pipe="work", outputs=split(count))
        runner.finish(parts, [Outgoing("join", part.envelope) for part in parts], "work")
    calls = runner.claim(pipe="join")
    assert [texts(call.parts) for call in calls] == [["0", "1"], ["0"]]
    runner.finish(calls, pipe="join")


def test_a_listing_repeats_nothing_when_its_bundles_are_cut_meanwhile(broker, runner):
    ids = broker.send([message(n, priority=5) for n in range(1500)])
    listing = broker.peek("in")
    seen = [next(listing)]
    broker.purge("in", ids[900:901])
    assert [envelope.id for envelope in [*seen, *listing]] == ids


# Faults


class Relay:
    """Passes connections on to a server, and can lose an answer or hold up a request."""

    def __init__(self, server):
        self._server_port = server.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.lose_answer = self.hold_request = False
        self.release, self.late_answer = threading.Event(), threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.release.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        server = socket.create_connection(("127.0.0.1", self._server_port))
        with client, server, suppress(OSError):
            while ready := select.select([client, server], [], [])[0]:
                if not (data := ready[0].recv(65536)):
                    return
                is_script = ready[0] is client and b"EVALSHA" in data
                if is_script and self.lose_answer:
                    self.lose_answer = False
                    server.sendall(data)
                    server.recv(1)
                    return
                if is_script and self.hold_request:
                    self.hold_request = False
                    client.shutdown(socket.SHUT_RDWR)
                    self.release.wait()
                    server.sendall(data)
                    server.recv(1)
                    self.late_answer.set()
                    return
                (server if ready[0] is client else client).sendall(data)


@pytest.fixture
def relay(server):
    made = Relay(server)
    yield made
    made.close()


def test_a_send_whose_answer_was_lost_is_stored_once(broker, relay, connect):
    [first] = broker.send([message("first", dedupe="k")])
    messages = [message("twin", dedupe="k"), *(message(n) for n in range(5))]
    relay.lose_answer = True
    with pytest.raises(BrokerUnavailable):
        connect(url_of(relay)).send(messages, 4)
    assert depth(broker) == Depth(ready=4)
    assert broker.send(messages, 4) == [first, *(m.envelope.id for m in messages[1:4])]
    assert texts(broker.peek("in")) == ["first", "0", "1", "2"]


def test_a_round_whose_answer_was_lost_applies_once(broker, relay, connect):
    broker.send([message(n) for n in range(5)])
    runner = Holder(connect(url_of(relay)))
    claimed = runner.claim(2)
    runner.finish([], [message("warms the script", "other")])
    round = hop(runner, claimed, claims=[Claim("in", 2)])
    relay.lose_answer = True
    with pytest.raises(BrokerUnavailable):
        runner.broker.exchange(round)
    assert depth(broker, "out") == Depth(ready=2)
    assert texts(runner.broker.exchange(round).claimed["in"]) == ["2", "3"]
    assert (depth(broker), depth(broker, "out")) == (Depth(ready=1, in_flight=2), Depth(ready=2))


@pytest.mark.parametrize("rounds_between", [0, 1])
def test_a_request_that_arrives_after_its_repeat_does_nothing(
    broker, relay, connect, rounds_between
):
    runner = Holder(connect(url_of(relay)))
    runner.claim()
    round = runner.round(claims=[Claim("in", 5)])
    relay.hold_request = True
    with pytest.raises(BrokerUnavailable):
        runner.broker.exchange(round)
    assert runner.broker.exchange(round).claimed == {}
    for _ in range(rounds_between):
        runner.exchange(note=b"written")
    broker.send([message("a")])
    relay.release.set()
    eventually(relay.late_answer.is_set)
    assert texts(runner.claim()) == ["a"]


def test_work_goes_on_after_a_kill_and_a_script_flush(server, broker, runner, admin):
    broker.send([message("a"), message("b")])
    round = hop(runner, runner.claim(1))
    server.kill()
    with pytest.raises(BrokerUnavailable):
        runner.broker.exchange(round)
    runner.broker.changed()
    server.start()
    runner.broker.exchange(round)
    admin.script_flush()
    runner.broker.exchange(hop(runner, runner.claim()))
    assert texts(broker.peek("out")) == ["a", "b"]
    runner.broker.changed()
    broker.send([message("c")])
    eventually(runner.broker.changed)


def test_kills_in_the_midst_of_hops_lose_and_double_nothing(server, broker, runner):
    sent = [str(n) for n in range(3000)]
    broker.send([message(text) for text in sent])
    claimed = runner.claim(50)
    with ThreadPoolExecutor(1) as killer:
        while claimed:
            round = hop(runner, claimed, claims=[Claim("in", 50)])
            killing = killer.submit(server.kill) if round.number % 10 == 0 else None
            try:
                reply = runner.broker.exchange(round)
            except BrokerUnavailable:
                reply = None
            if killing:
                killing.result()
                server.start()
            claimed = deliveries((reply or runner.broker.exchange(round)).claimed.get("in", []))
    assert (depth(broker), texts(broker.peek("out"))) == (Depth(), sent)


def test_a_lease_ends_if_the_server_has_lost_commits(start, connect):
    server = start(appendonly="no")
    runner = Holder(connect(url_of(server)))
    runner.claim()
    redis.Redis("127.0.0.1", server.port).save()
    forgotten = runner.claim(outputs=[message("forgotten")])
    server.kill()
    server.start()
    runner.broker.send([message("has the same ticket")])
    with pytest.raises(LeaseLost, match="lost its latest commits"):
        runner.finish(forgotten)
    assert texts(Holder(runner.broker).claim()) == ["has the same ticket"]


def test_a_frozen_server_is_given_up_on(server, connect):
    runner = Holder(connect(url_of(server, rest="?socket_timeout=0.5")))
    round = runner.round(outputs=[message("once")])
    server.freeze()
    for _ in range(2):
        with pytest.raises(BrokerUnavailable, match="Timeout"):
            runner.broker.exchange(round)
    runner.broker.close()
    server.thaw()
    patient = connect(url_of(server))
    patient.exchange(round)
    assert texts(patient.peek("in")) == ["once"]


def read_only(server, admin):
    # Its primary accepts the connection and never answers.
    with socket.create_server(("127.0.0.1", 0)) as primary:
        admin.replicaof("127.0.0.1", primary.getsockname()[1])
        yield "read.?only"
        admin.replicaof("NO", "ONE")


def busy(server, admin):
    admin.config_set("busy-reply-threshold", 1)
    with socket.create_connection(("127.0.0.1", server.port)) as hog:
        hog.sendall(b'EVAL "while true do end" 0\r\n')
        eventually(lambda: fails(admin.ping))
        yield "BUSY"
        admin.script_kill()
        hog.recv(1000)


def failing_to_save(server, admin):
    (server.folder / "dump.rdb").mkdir()
    admin.config_set("save", "3600 1")
    admin.bgsave()
    eventually(lambda: admin.info("persistence")["rdb_last_bgsave_status"] == "err")
    yield "MISCONF"
    admin.config_set("save", "")


def lacking_replicas(server, admin):
    admin.config_set("min-replicas-to-write", 1)
    yield "NOREPLICAS"
    admin.config_set("min-replicas-to-write", 0)


def fails(command):
    with suppress(redis.ResponseError):
        command()
        return False
    return True


@pytest.mark.parametrize("fault", [read_only, busy, failing_to_save, lacking_replicas])
def test_a_passing_fault_is_waited_out(server, broker, runner, admin, fault):
    round = hop(runner, runner.claim(outputs=[message("a")]))
    for words in fault(server, admin):
        with pytest.raises(BrokerUnavailable, match=f"(?i){words}"):
            runner.broker.exchange(round)
    runner.broker.exchange(round)
    assert (depth(broker), texts(broker.peek("out"))) == (Depth(), ["a"])


def test_a_server_that_is_loading_is_waited_for(start, connect):
    # With these, each key takes 0.1 s to load and the server answers in between.
    slow = {"key_load_delay": 100_000, "loading_process_events_interval_bytes": 1024}
    server = start(appendonly="no", **slow)
    broker = connect(url_of(server))
    broker.send([message("a")])
    with redis.Redis("127.0.0.1", server.port) as admin:
        admin.mset({f"padding {n}": os.urandom(2000) for n in range(3000)})
        admin.save()
    server.kill()
    server.launch()

    def is_loading():
        with pytest.raises(BrokerUnavailable) as refused:
            broker.send([message("b")])
        return "loading" in str(refused.value)

    eventually(is_loading)


def test_a_full_server_takes_no_more_but_can_be_drained(broker, runner, admin):
    broker.send([message(n) for n in range(3)])
    admin.config_set("maxmemory", 1)
    with pytest.raises(BrokerUnavailable, match="maxmemory"):
        broker.send([message("refused")])
    runner.broker.exchange(hop(runner, runner.claim(2)))
    assert (texts(broker.peek("out")), broker.purge("out", None)) == (["0", "1"], 2)
    growing = hop(runner, runner.claim())
    growing.outputs += [message(n, "out") for n in range(9)]
    with pytest.raises(BrokerUnavailable, match="maxmemory"):
        runner.broker.exchange(growing)
    assert (depth(broker), depth(broker, "out")) == (Depth(in_flight=1), Depth())
    admin.config_set("maxmemory", 0)
    runner.broker.exchange(growing)
    assert (depth(broker), depth(broker, "out")) == (Depth(), Depth(ready=10))


def test_a_dropped_idle_connection_fails_no_call(broker, admin):
    broker.send([message("a")])
    admin.client_kill_filter(_type="normal", skipme=True)
    assert depth(broker) == Depth(ready=1)


def test_only_news_from_others_of_its_own_pipes_wakes_a_runner(broker, runner):
    runner.claim()
    runner.broker.changed()
    runner.exchange(outputs=[message("own")])
    broker.send([message("a", "elsewhere")])
    time.sleep(0.1)
    assert not runner.broker.changed()
    broker.send([message("b")])
    eventually(runner.broker.changed)


def test_a_forked_child_leaves_its_parents_connections_alone(server, admin):
    code = f"""
import gc, os, sys
from duto.brokers import open_broker
from tests.brokers.conformance.holder import Holder
runner = Holder(open_broker({url_of(server)!r}))
runner.claim()
if os.fork() == 0:
    del runner
    gc.collect()
    sys.exit()
os.wait()
runner.claim()
"""
    before = admin.info("stats")["total_connections_received"]
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])
    assert admin.info("stats")["total_connections_received"] - before == 2
