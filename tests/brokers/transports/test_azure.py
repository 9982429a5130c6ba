"""What is particular to Azure Queue Storage, on Microsoft's emulator."""

import base64
import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError
from azure.storage.queue import QueueServiceClient

import duto
from duto.brokers import open_broker
from duto.brokers.transports.azure import AzureQueue, client, wire
from duto.brokers.transports.azure.address import Address
from duto.brokers.transports.transport import Stored
from duto.errors import BrokerError, BrokerUnavailable, UsageError
from duto.model.envelope import BYTES, MAX_KEY_BYTES, TEXT, Envelope, Outgoing
from duto.model.records import Depth, Settlement
from tests.brokers.conformance.holder import Holder, depth, message, texts
from tests.brokers.transports.values import read_values, write_values
from tests.project import Project, eventually
from tests.servers import free_port
from tests.servers.azure import ACCOUNT, VARIABLE, AzuriteServer

DAY = 24 * 3600


@pytest.fixture
def bodies():
    return "envelope"


@pytest.fixture
def url(servers, bodies):
    return f"{servers.shared('azure').new_url()}&bodies={bodies}"


@pytest.fixture
def service(url):
    with QueueServiceClient.from_connection_string(os.environ[VARIABLE]) as opened:
        yield opened


@pytest.fixture
def foreign(url, service):
    """Another program's client for the queue of pipe `in`."""
    return service.create_queue(Address(url).queues("in").main)


@pytest.fixture
def project(tmp_path, url):
    with Project(tmp_path, url) as made:
        yield made


def with_bodies(*modes):
    return pytest.mark.parametrize("bodies", modes)


def contents(queue):
    return sorted(found.content or "" for found in queue.peek_messages(32))


def binary(body, pipe="in"):
    return Outgoing(pipe, Envelope("binary", "binary", body, BYTES))


# URLs, names and credentials


@pytest.mark.parametrize(
    ("bad", "remedy"),
    [
        ("azurequeue://AccountName=a;AccountKey=s3cret", "malformed"),
        ("azurequeue://?sig=s3cret", "unknown option"),
        ("azurequeue://?endpoint=https://127.0.0.1", "unknown option"),
        ("azurequeue://?bodies=s3cret", "envelope, text or base64"),
        ("azurequeue://?namespace=A_b", "a-z 0-9"),
        ("azurequeue://account?endpoint=http://127.0.0.1", "https://"),
        ("azurequeue://", f"{VARIABLE}, which is not set"),
    ],
)
def test_a_bad_url_is_refused_with_the_remedy(monkeypatch, bad, remedy):
    monkeypatch.delenv(VARIABLE, raising=False)
    with pytest.raises(UsageError, match=remedy) as refusal:
        open_broker(bad)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("setting", "fault"),
    [
        ("s3cret", UsageError),
        ("AccountName={account};AccountKey=s3cretAA;QueueEndpoint={live}", BrokerError),
        ("AccountName={account};AccountKey=s3cretA;QueueEndpoint={live}", BrokerError),
        ("SharedAccessSignature=sv=2021-02-12&sig=s3cret;QueueEndpoint={live}", BrokerError),
        ("SharedAccessSignature=sv=2021-02-12&sig=s3cret;QueueEndpoint={down}", BrokerUnavailable),
    ],
)
def test_no_error_shows_a_secret(servers, monkeypatch, setting, fault):
    ports = {"live": servers.shared("azure").port, "down": free_port()}
    endpoints = {name: f"http://127.0.0.1:{port}/{ACCOUNT}" for name, port in ports.items()}
    monkeypatch.setenv(VARIABLE, setting.format(account=ACCOUNT, **endpoints))
    with pytest.raises(duto.DutoError) as refusal:
        open_broker("azurequeue://").send([message("a")])
    assert type(refusal.value) is fault
    assert "s3cret" not in str(refusal.value) and "\n" not in str(refusal.value)


def test_legal_names_stay_and_no_two_pipes_share_a_queue():
    address = Address("azurequeue://account")
    assert address.endpoint == "https://account.queue.core.windows.net"
    for legal in ("orders", "sample-queue", "orders-poison", "123", "x" * 63):
        assert address.queues(legal).main == legal
    # Names are a stored format: another one would strand the messages.
    assert address.queues("sample_queue").main == "sample-queue-duto6dd83285f6755f5c"
    pipes = {"a", "ab", "a--b", "ab-", "Orders", "orders", "orders-dead", "x" * 64, "x" * 80}
    pipes |= {"sample_queue", "sample.queue", "sample-queue", "x" * 41 + "_y"}
    pipes |= {queue for pipe in pipes for queue in address.queues(pipe)}
    names = [queue for pipe in pipes for queue in address.queues(pipe)]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"(?!.*--)[a-z0-9][a-z0-9-]{1,61}[a-z0-9]", name) for name in names)


class FakeIdentity:
    """Gives the kind of token that the emulator checks, which needs no signature."""

    audience = "https://storage.azure.com"

    def get_token(self, *scopes, **options):
        if self.audience is None:
            raise ClientAuthenticationError("Nobody is signed in.\nMore advice.")
        now = int(time.time())
        claims = {"aud": self.audience, "iss": "https://sts.windows.net/tenant/"}
        claims |= {"iat": now - 60, "nbf": now - 60, "exp": now + 3600}
        parts = [json.dumps(part).encode() for part in ({"alg": "HS256"}, claims, "unsigned")]
        token = b".".join(base64.urlsafe_b64encode(part).rstrip(b"=") for part in parts)
        return AccessToken(token.decode(), now + 3600)


def test_an_identity_signs_in_over_tls(own_servers, tmp_path, monkeypatch):
    monkeypatch.setattr("azure.identity.DefaultAzureCredential", FakeIdentity)
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=localhost"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    server = own_servers.start(
        AzuriteServer, options=["--oauth", "basic", "--cert", certificate, "--key", key]
    )
    url = f"azurequeue://{ACCOUNT}?endpoint=https://127.0.0.1:{server.port}/{ACCOUNT}"
    with pytest.raises(BrokerUnavailable, match="certificate"):
        open_broker(url).send([message("untrusted")])
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    open_broker(url).send([message("a")])
    assert texts(open_broker(url).peek("in")) == ["a"]
    for audience in ("https://example.com", None):
        monkeypatch.setattr(FakeIdentity, "audience", audience)
        with pytest.raises(BrokerError, match="Storage Queue Data Contributor"):
            open_broker(url).send([message("refused")])


# What is stored


def test_nothing_expires(broker, runner, service, url):
    broker.send([message("dead"), message("retried")])
    dead, retried = runner.gather(2)
    runner.bury(dead)
    runner.put_back(retried, delay=0.1)
    broker.send([message("ready")])
    for queue in Address(url).queues("in"):
        [found] = eventually(service.get_queue_client(queue).peek_messages)
        assert found.expires_on.year == 9999


@with_bodies("envelope", "text", "base64")
def test_the_largest_body_fits_as_a_retry_and_as_a_dead_letter(broker, runner, bodies):
    body = "<" * AzureQueue.max_body_bytes
    broker.send([message(body, key="k" * MAX_KEY_BYTES, headers={"h": "v" * 5000})])
    [delivery] = runner.gather(1)
    delivery.attempts = 1
    runner.put_back(delivery)
    runner.bury(*runner.gather(1), error="ValueError: " + "é" * 20_000)
    [letter] = broker.dead_letters("in")
    assert (texts([letter]), letter.attempts) == ([body], 1)
    assert letter.error.startswith("ValueError: ééé")


def test_a_blob_reference_survives_retries_and_death(broker, runner):
    broker.send([message("", blob="name")])
    runner.put_back(*runner.gather(1), delay=0.1)
    runner.bury(*runner.gather(1))
    broker.retry_dead("in", None)
    assert [delivery.envelope.blob for delivery in runner.gather(1)] == ["name"]


def test_a_delay_may_be_longer_than_azure_hides_a_message(broker, runner, service, url):
    broker.send([message("a", delay=30.0 * DAY)])
    # The text of such a message, as it shows after its first seven days.
    later = service.get_queue_client(Address(url).queues("in").later)
    later.send_message(wire.wrap(Stored(message("a").envelope, due_at=time.time() + 23 * DAY)))
    assert depth(broker) == Depth(ready=1, delayed=1)
    assert runner.claim() == []
    assert depth(broker) == Depth(delayed=2)


def test_an_error_is_cut_to_fit_beside_the_largest_body(broker, runner):
    broker.send([message("x" * broker.max_body_bytes, error="😀" * 2000)])
    [delivery] = runner.gather(1)
    assert set(delivery.envelope.error) == {"😀"}
    assert 1500 < len(delivery.envelope.error) < 2000


def test_a_newer_format_is_refused_and_kept(broker, runner, foreign):
    foreign.send_message("duto2:AAAA")
    with pytest.raises(BrokerError, match=r"format 2.*Upgrade Duto"):
        runner.claim()
    assert depth(broker).work == 1


def test_racing_writers_keep_every_record(broker, connect):
    def write(name):
        own = connect()
        write_values(own, {"shared": b"", f"filter/{name}": name.encode(), f"old/{name}": b"x"})
        write_values(own, {f"old/{name}": None, "never": None})

    names = ["a_b", "a.b", "A" * 80]
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, names))
    assert read_values(broker) == {"shared": b""} | {f"filter/{n}": n.encode() for n in names}


def test_a_look_past_the_first_page_leaves_no_mark(broker, runner):
    broker.send([message(n) for n in range(50)])
    assert len(set(texts(islice(broker.peek("in"), 40)))) == 40
    assert [delivery.strikes for delivery in runner.claim()] == [0] * 50


def test_a_purge_spares_what_is_claimed(broker, runner):
    broker.send([message("claimed", delay=0.1)])
    [claimed] = runner.gather(1)
    broker.send([message("waiting")])
    assert depth(broker) == Depth(ready=1, in_flight=1)
    assert broker.purge("in", None) == 1
    runner.put_back(claimed)
    assert texts(broker.peek("in")) == ["claimed"]


def test_messages_that_outlive_their_runner_earn_a_strike_and_come_apart(broker, runner, connect):
    broker.send([message("a"), message("b")])
    Holder(connect(), seconds=1).gather(2)
    broker.send([message("new")])
    eventually(lambda: depth(broker).ready == 3)
    claims = [[(*texts([d]), d.strikes) for d in runner.claim()] for _ in range(2)]
    assert claims == [[("a", 1), ("b", 1)], [("new", 0)]]


def test_messages_with_three_strikes_come_one_by_one(runner, foreign):
    for body in "abc":
        foreign.send_message(wire.wrap(Stored(message(body).envelope, strikes=3)))
    assert [[d.strikes for d in runner.claim()] for _ in range(4)] == [[3], [3], [3], []]


# Other programs


@with_bodies("text")
def test_text_bodies_are_bare(broker, runner, foreign):
    samples = sorted(["", " <a> & é 🙂\n", '{"n": 1}', "duto2:AAAA"])
    ids = broker.send([message(sample) for sample in samples])
    assert contents(foreign) == samples
    assert set(ids) == {found.id for found in foreign.peek_messages(32)}
    foreign.clear_messages()
    for sample in samples:
        foreign.send_message(sample)
    claimed = runner.gather(len(samples))
    assert sorted(texts(claimed)) == samples
    assert {delivery.envelope.content_type for delivery in claimed} == {TEXT}


@with_bodies("base64")
def test_base64_bodies_are_bare_and_a_damaged_one_is_dead(broker, runner, foreign):
    broker.send([binary(b"\xff\x00")])
    assert contents(foreign) == ["/wA="]
    foreign.send_message("not base64!")
    foreign.send_message("aGk=")
    found = {(d.envelope.body, d.envelope.content_type) for d in runner.gather(2)}
    assert found == {(b"\xff\x00", BYTES), (b"hi", TEXT)}
    assert texts(broker.dead_letters("in")) == ["not base64!"]


@with_bodies("text")
@pytest.mark.parametrize("size", [10, 64 * 1024])
def test_a_foreign_message_of_any_size_is_retried_and_buried(broker, runner, foreign, size):
    id = foreign.send_message("x" * size).id
    [delivery] = runner.gather(1)
    delivery.attempts = 1
    runner.put_back(delivery, delay=0.1)
    [again] = runner.gather(1)
    assert (again.envelope.id, again.attempts) == (id, 1)
    runner.bury(again)
    assert (depth(broker), texts(broker.dead_letters("in"))) == (Depth(dead=1), ["x" * size])
    assert broker.retry_dead("in", None) == 1
    [revived] = runner.gather(1)
    assert (texts([revived]), revived.attempts) == (["x" * size], 0)


@pytest.mark.parametrize(
    ("bodies", "unfit", "remedy"),
    [
        ("text", binary(b"\xff"), "bodies=base64"),
        ("text", message("\0"), "bodies=base64"),
        ("base64", message("a", ttl=5.0), "bodies=envelope"),
        ("text", message("", blob="name"), "cannot follow a blob"),
        ("envelope", message("a", headers={"h": "v" * 60_000}), "fewer headers"),
    ],
)
def test_an_unfit_send_is_refused_and_an_unfit_output_is_dead(broker, runner, unfit, remedy):
    with pytest.raises(UsageError, match=remedy):
        broker.send([message("fine"), unfit])
    assert depth(broker) == Depth()
    runner.exchange(outputs=[message("fine"), unfit])
    [letter] = broker.dead_letters("in")
    assert letter.envelope.body == unfit.envelope.body and remedy in letter.error
    assert texts(broker.peek("in")) == ["fine"]


# Faults


def test_a_round_is_repeated_through_a_restart_and_a_stall(own_servers, monkeypatch):
    server = own_servers.start(AzuriteServer)
    broker = open_broker(server.new_url())
    runner = Holder(broker)
    broker.send([message("a")])
    outputs = [message(n, "out") for n in range(25)]
    round = runner.round(settled={"in": Settlement(done=runner.gather(1))}, outputs=outputs)
    monkeypatch.setitem(client._SETTINGS, "read_timeout", 1)
    broker.close()
    for harm, heal in [(server.kill, server.start), (server.freeze, server.thaw)]:
        harm()
        with pytest.raises(BrokerUnavailable):
            broker.exchange(round)
        heal()
    monkeypatch.undo()
    broker.close()
    assert depth(broker) == Depth(in_flight=1)
    broker.exchange(round)
    assert depth(broker) == Depth()
    assert {found.id for found in broker.peek("out")} == {m.envelope.id for m in outputs}


def test_an_input_stays_until_all_its_outputs_are_sent(broker, runner, monkeypatch):
    broker.send([message("a")])
    outputs = [message(n, "out") for n in range(20)]
    round = runner.round(settled={"in": Settlement(done=runner.gather(1))}, outputs=outputs)
    # A queue's name that Azure refuses makes the last request fail.
    outputs.append(message("last", "refused"))
    queues = Address.queues
    with monkeypatch.context() as patch, pytest.raises(BrokerError):
        patch.setattr(
            Address,
            "queues",
            lambda self, pipe: queues(self, pipe)._replace(
                **({"main": "x"} if pipe == "refused" else {})
            ),
        )
        runner.broker.exchange(round)
    assert depth(broker) == Depth(in_flight=1)
    runner.broker.exchange(round)
    assert (depth(broker), depth(broker, "out")) == (Depth(), Depth(ready=20))


def test_sigkill_of_a_runner_loses_nothing(project):
    project.write("""
        @app.filter("sample_queue", to="middle", workers=1, concurrency=4)
        def first(n: int) -> int:
            if n == 20:
                note("stuck")
                wait_for("go")
            return n

        @app.filter("middle", to="done", workers=1)
        def second(n: int) -> int:
            return n
    """)
    project.send("sample_queue", range(40))
    doomed = project.start("--lease", 2)
    eventually(lambda: project.notes("stuck"))
    doomed.kill()
    doomed.wait()
    project.touch("go")
    project.drain()
    results = {(found.body, found.id) for found in project.app.pipe("done").peek(limit=1000)}
    assert sorted(body for body, _ in results) == list(range(40))


@with_bodies("text")
def test_a_call_longer_than_the_lease_starts_once(project, foreign, connect):
    project.write("""
        @app.filter("in", to="out", workers=2)
        def slow(text: str) -> str:
            note("started")
            time.sleep(7)
            return text.upper()
    """)
    foreign.send_message("hello")
    running = project.start("--lease", 3, "--drain")
    eventually(lambda: project.notes("started"))
    rival = Holder(connect())
    while running.poll() is None:
        assert rival.claim() == []
        time.sleep(0.1)
    running.finish()
    assert (len(project.notes("started")), project.bodies("out")) == (1, ["HELLO"])


def test_commands_follow_the_records(project):
    project.write("""
        @app.filter("sample_queue", to="out", attempts=2, backoff=0.1, workers=1)
        def invert(n: int) -> float:
            return 1 / n
    """)
    project.send("sample_queue", [0, 2])
    running = project.start()
    eventually(lambda: project.bodies("out"))
    project.duto("wait", code=3)
    project.duto("pause", "invert")
    eventually(lambda: "paused" in running.log.lower())
    project.send("sample_queue", [4])
    counts = project.status()["pipes"]["sample_queue"]
    assert (counts["ready"], counts["dead"]) == (1, 1)
    [letter] = project.dead("sample_queue")
    assert (letter["body"], letter["attempts"]) == (0, 2)
    running.stop()
