"""Whatever Duto parses itself gives a value or its own error, and never another exception.

For a longer run of each test: DUTO_FUZZ_SECONDS=300 pytest tests/test_fuzz.py --timeout=0
"""

import enum
import math
import os
import time
from base64 import b64encode
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import pytest
from azure.storage.queue import QueueMessage
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pika.spec import BasicProperties

from duto.brokers.stores.sqlite import SqliteStore
from duto.brokers.transports.azure import wire as azure
from duto.brokers.transports.msmq import wire as msmq
from duto.brokers.transports.rabbitmq import wire as rabbit
from duto.brokers.transports.transport import Stored
from duto.codecs import XML, BodyError, Decoder, decode
from duto.codecs.files import FileFormat, Source
from duto.errors import UsageError
from duto.model.envelope import BYTES, JSON, MSGPACK, TEXT, Envelope, Outgoing, pack, unpack
from duto.model.message import Message, delivered
from duto.model.policy import unfit_to_run
from duto.model.records import Delivery

pytestmark = pytest.mark.filterwarnings("ignore:Generating overly large repr")

SECONDS = float(os.environ.get("DUTO_FUZZ_SECONDS", 0))


def fuzz(check, *strategies):
    """The same examples each time or, in a longer run, new ones until the time is up."""
    end = time.monotonic() + SECONDS

    @settings(
        max_examples=500 if SECONDS else 150,
        derandomize=not SECONDS,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.tuples(*strategies))
    def run(arguments):
        check(*arguments)

    run()
    while time.monotonic() < end:
        run()


def spliced(data, cuts):
    for at, length, insert in cuts:
        at %= len(data) + 1
        data = data[:at] + insert + data[at + length :]
    return data


def damaged(sound):
    cut = st.tuples(st.integers(0, 999), st.integers(0, 3), st.binary(max_size=3))
    return sound | st.builds(spliced, sound, st.lists(cut, min_size=1, max_size=3))


def joined(*tokens):
    return st.lists(st.sampled_from(tokens) | st.text(max_size=2), max_size=30).map("".join)


WHOLE = st.integers(-(2**63), 2**63 - 1) | st.integers(-1, 9)
WORDS = st.text(max_size=8) | st.sampled_from(["a\0", "é" * 600, "x" * 3000, TEXT, JSON])
VALUES = st.recursive(
    st.none() | st.booleans() | WHOLE | st.floats() | WORDS | st.binary(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
SOUND = Envelope("id", "trace", b"body", TEXT, 1.7e9, key="k", headers={"a": "b"}, ttl=60.0)
ODD_FIELDS = {
    **dict.fromkeys(["id", "trace", "content_type", "key", "dedupe", "original", "blob"], WORDS),
    **dict.fromkeys(["sent_at", "ttl"], st.floats()),
    "priority": WHOLE,
    "headers": st.dictionaries(WORDS, WORDS, max_size=2),
    "groups": st.just([["pipe", "group", b""]]),
}
ENVELOPES = st.just(SOUND) | st.one_of(
    values.map(lambda value, name=name: msgspec.structs.replace(SOUND, **{name: value}))
    for name, values in ODD_FIELDS.items()
)


def assert_can_travel(envelope, store):
    """A runner can judge it, a filter can be given it, and a store can keep what comes of it."""
    assert unpack(pack(envelope)) == envelope
    delivered(envelope, None)
    Message(None, key=envelope.key or None, priority=envelope.priority)
    assert all("\0" not in name and len(name) <= 2000 for name in (envelope.id, envelope.trace))
    assert envelope.groups is envelope.original is None
    store.send([Outgoing("pipe", envelope)])
    assert store.purge("pipe", None) <= 1


def test_stored_envelopes():
    def check(data):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            once = pack(unpack(data))
            assert pack(unpack(once)) == once

    fuzz(check, damaged((ENVELOPES | VALUES).map(pack)))


def test_azure_messages(tmp_path):
    def check(text, bodies):
        message = QueueMessage(text, id="from-azure", inserted_on=datetime.now(UTC))
        stored, is_bare = azure.read(message, bodies, may_be_wrapped=True)
        if is_bare and stored.error:
            assert stored.envelope.body == text.encode()
        assert 0 <= min(stored.attempts, stored.strikes) <= stored.attempts + stored.strikes < 2**31
        assert math.isfinite(stored.due_at)
        datetime.fromtimestamp(stored.died_at, UTC)
        azure.wrap(stored)
        assert_can_travel(stored.envelope, store)

    marks = {"attempts": WHOLE, "strikes": WHOLE, "due_at": st.floats(), "died_at": st.floats()}
    stored = st.builds(Stored, ENVELOPES) | st.one_of(
        st.builds(Stored, st.just(SOUND), **{name: values}) for name, values in marks.items()
    )
    sealed = damaged((stored | VALUES).map(pack)).map(lambda d: f"duto1:{b64encode(d).decode()}")
    with closing(SqliteStore(f"sqlite:///{tmp_path}/duto.db", create=True)) as store:
        texts = sealed | joined("duto1:", "duto0:", "QUJD", "=", "\n")
        fuzz(check, texts, st.sampled_from(["envelope", "text", "base64"]))


def test_msmq_messages(tmp_path):
    def check(extension):
        stored = msmq.read(msmq.Properties(b"body", extension, id="from-msmq"))
        assert stored.envelope.body == b"body"
        assert 0 <= stored.attempts < 2**31
        assert math.isfinite(stored.due_at)
        datetime.fromtimestamp(stored.died_at, UTC)
        msmq.write(stored)
        assert_can_travel(stored.envelope, store)

    odd = {"attempts": WHOLE, "due_at": st.floats(), "died_at": st.floats()}
    marks = st.one_of(st.builds(msmq.Marks, **{name: values}) for name, values in odd.items())
    pairs = st.tuples(ENVELOPES, st.builds(msmq.Marks)) | st.tuples(st.just(SOUND), marks)
    mark = msmq._MAGIC + bytes([msmq._VERSION])
    with closing(SqliteStore(f"sqlite:///{tmp_path}/duto.db", create=True)) as store:
        fuzz(check, damaged((pairs | VALUES).map(pack)).map(lambda data: mark + data))


@pytest.mark.parametrize(("ttl", "kept"), [(60.0, 60.0), (math.nan, None), (-1.0, None)])
def test_an_envelope_with_an_impossible_ttl_is_not_trusted(ttl, kept):
    envelope = msgspec.structs.replace(SOUND, ttl=ttl)
    message = QueueMessage(azure.wrap(Stored(envelope)), id="from-azure")
    assert azure.read(message, "envelope", may_be_wrapped=True)[0].envelope.ttl == kept
    assert msmq.read(msmq.write(Stored(envelope))).envelope.ttl == kept


def test_rabbitmq_messages(tmp_path):
    def read(sent):
        got = BasicProperties().decode(b"".join(sent.encode()))
        return rabbit.read(rabbit.Received(1, "consumer", got, got.headers or {}, b"body", False))

    def check(headers, content_type, id, timestamp):
        sent = BasicProperties(content_type, headers=headers, message_id=id, timestamp=timestamp)
        stored = read(sent)
        unfit_to_run(Delivery(1, stored.envelope, stored.attempts, stored.strikes), time.time())
        datetime.fromtimestamp(stored.died_at, UTC)
        for again in (
            Stored(stored.envelope, stored.attempts, stored.strikes, stored.alone),
            Stored(stored.envelope, stored.attempts, error="why", died_at=time.time()),
        ):
            envelope = read(rabbit.properties_of(again)).envelope
            assert (envelope.id, envelope.key) == (stored.envelope.id, stored.envelope.key)
            assert envelope.headers == stored.envelope.headers
        assert_can_travel(stored.envelope, store)

    own = "id trace key priority ttl headers sent-at attempts strikes alone error died-at"
    short = st.text(max_size=8) | st.binary(max_size=8)
    names = st.sampled_from([f"duto-{name}" for name in own.split()]) | short
    values = st.recursive(
        st.none() | st.booleans() | WHOLE | WORDS | damaged(VALUES.map(pack)),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(short, inner, max_size=2),
        max_leaves=3,
    )
    content_types = short | st.sampled_from([JSON, "text/plain; charset=utf-16", "a+json;;="])
    with closing(SqliteStore(f"sqlite:///{tmp_path}/duto.db", create=True)) as store:
        headers, timestamps = st.dictionaries(names, values, max_size=4), st.integers(0, 2**64 - 1)
        fuzz(check, headers, st.none() | content_types, st.none() | short, st.none() | timestamps)


class Colour(enum.Enum):
    Red = 1


@dataclass
class Order:
    id: int = 0
    price: Decimal | None = None
    at: datetime | None = None
    colour: Colour | None = None
    lines: "list[Order] | None" = None


ANNOTATIONS = [Any, str, int, float, bool, bytes, Decimal, date, datetime, UUID, Colour, Order]
ANNOTATIONS += [list[int], list[Order], dict[str, int], tuple[int, str], set[Any], int | str | None]


def check_body(body, content_type, annotation, format):
    with suppress(BodyError):
        Decoder(annotation, format)(body, content_type)
    # Commands show any body, even a damaged one.
    shown = decode(body, content_type, format)
    assert content_type != BYTES or format or shown == body


def element(name, attribute, children):
    return f"<{name}{attribute}>{''.join(children)}</{name}>"


def test_xml_bodies():
    kinds = "string int long char boolean double decimal dateTime date guid base64Binary anyType"
    members = "Order Id Price At Colour Lines ArrayOfInt ArrayOfOrder _xD800_ _x0000_ xsi:a"
    names = st.sampled_from(f"{kinds} {members}".split())
    attributes = st.sampled_from(["", "", " xsi:nil='true'", " Id='1'", " xmlns='urn:a'"])
    attributes |= names.map(" xsi:type='xsd:{}'".format)
    odd = ["", "1", "-1", "55296", "9" * 5000, "1e999", "sNaN", "INF", "true", "Red", "&#0;", "&a;"]
    odd += ["9999-12-31T23:59:59.9999999-14:00", "0001-01-01", "QQ==", "<![CDATA[<]]>", "9" * 30]
    texts = st.sampled_from(odd) | st.text(max_size=4)
    contents = st.recursive(
        texts, lambda inner: st.builds(element, names, attributes, st.lists(inner, max_size=3))
    )
    spaces = " xmlns:xsi='http://www.w3.org/2001/XMLSchema-instance'"
    spaces += " xmlns:xsd='http://www.w3.org/2001/XMLSchema'"
    roots = st.builds(
        element, names, attributes.map(spaces.__add__), st.lists(contents, max_size=3)
    )
    charsets = ["utf-8", "utf-16", "utf-7", "cp1252", "shift_jis", "idna", "hex", "unknown"]
    prologs = st.sampled_from(charsets).map("<?xml version='1.0' encoding='{}'?>".format)
    prologs |= st.sampled_from(["", "", "\ufeff", "<!DOCTYPE a [<!ENTITY a 'b'>]>"])
    documents = st.builds(
        lambda prolog, root, encoding: (prolog + root).encode(encoding),
        *(prologs, roots, st.sampled_from(["utf-8", "utf-8", "utf-16"])),
    )
    content_types = st.sampled_from([XML, BYTES, TEXT])
    fuzz(
        check_body, damaged(documents), content_types, st.sampled_from(ANNOTATIONS), st.just("xml")
    )


def test_json_and_msgpack_bodies():
    rows = st.dictionaries(st.sampled_from(["id", "Id", "price", "at", "colour", "lines"]), VALUES)
    values = VALUES | rows | st.sampled_from(["1e999", "sNaN", "0000-00-00", "9" * 5000])
    stamps = st.builds(msgspec.msgpack.Ext, st.just(-1), st.binary(min_size=12, max_size=12))
    bodies = values.map(msgspec.json.encode) | (values | stamps).map(pack)
    bodies |= st.dictionaries(st.tuples(WHOLE), WHOLE).map(pack) | st.just(b"\x81\x80\x01")
    content_types = st.sampled_from([JSON, MSGPACK, TEXT, BYTES])
    formats = st.sampled_from([None, "msgpack"])
    fuzz(check_body, damaged(bodies), content_types, st.sampled_from(ANNOTATIONS), formats)


def test_input_files(tmp_path):
    path = tmp_path / "input"

    def check(data, format, encoding):
        path.write_bytes(data)
        try:
            with Source(str(path), format, encoding) as source:
                records = list(source)
                assert records == list(source)
        except UsageError as error:
            assert str(error).isprintable()
            return
        for record in records:
            if record.content_type == JSON:
                msgspec.json.decode(record.body, type=msgspec.Raw)
            if record.content_type != BYTES:
                record.body.decode()

    table = joined("a", "b", "1", ",", ",", ";", "\t", '"', '""', "\n", "\n", "\r\n", "\r", "sep=")
    tokens = [*"[]{},:\n ", '"a"', '"\\ud800"', '"\\', "1", "-", "1e999", "NaN", "null", "9" * 5000]
    values = st.lists(VALUES.map(msgspec.json.encode).map(bytes.decode), max_size=3)
    texts = table | joined(*tokens, "[" * 2000) | values.map("\n".join)
    texts |= values.map(",".join).map("[{}]".format)
    encodings = st.sampled_from(["utf-8", "utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-7"])
    files = damaged(texts.map(str.encode) | st.builds(str.encode, texts, encodings))
    fuzz(check, files, st.sampled_from(FileFormat), encodings | st.just("cp1252"))
