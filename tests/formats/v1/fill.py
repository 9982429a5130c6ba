"""Leaves work in every state on the broker at `DUTO_URL`, and prints the ids.

Only the release of format 1 can run this, in a folder that has pipeline.py as app.py.
"""

# ruff: noqa: I001 - These modules have moved since.
import base64
import json
import socket
import sys
import time
from contextlib import closing
from importlib import import_module

import msgspec

import duto
from duto.brokers import interface, open_broker, resolve_url
from duto.brokers.records import Claim, Death, Lease, Parcel, PutBack, Round, Settlement
from duto.catalog import Catalog, RunnerNote
from duto.envelope import TEXT, Envelope, Outgoing

YEARS = 9 * 365 * 24 * 3600
LARGE = b"a large body " * 30_000
SETTINGS = {"key": "k", "headers": {"from": "the past"}}


class Holder:
    """A lease that is never closed, as when its process is killed."""

    def __init__(self, broker, id, *, is_runner=True):
        self._broker, self._lease, self._number = broker, Lease(id, 2, is_runner), 0

    def exchange(self, **steps):
        self._number += 1
        return self._broker.exchange(Round(lease=self._lease, number=self._number, **steps))

    def claim(self, pipe):
        while not (claimed := self.exchange(claims=[Claim(pipe, 1)]).claimed):
            time.sleep(0.01)
        return claimed[pipe][0]

    def fail(self, pipe, *, is_fatal):
        delivery = self.claim(pipe)
        delivery.attempts = 2
        fate = {"dead": [Death(delivery, "not yet")]} if is_fatal else {}
        fate = fate or {"put_back": [PutBack(delivery, 1)]}
        self.exchange(settled={pipe: Settlement(**fate)})


def store(broker):
    app = import_module("app").app
    orders, events = app.pipe("orders"), app.pipe("events")
    ids = {"done": orders.send("done"), "parked": orders.send("axb")}
    events.send_many(duto.Message(event, key="k") for event in ("first", "second", "third"))
    app.run(drain=True)
    orders.send("whole")
    app.run(drain=True, only=["split", "capitalise"])
    orders.send("fly")
    app.run(drain=True, only="split")

    runner, receiver = Holder(broker, "runner"), Holder(broker, "receiver", is_runner=False)
    runner.exchange(note=msgspec.json.encode(RunnerNote("runner", "default", "host", 1, {})))
    ids["retried"] = orders.send("retried")
    orders.send("flying")
    events.send_many(duto.Message(event, key="j") for event in ("leader", "follower"))
    app.pipe("plain").send_many(range(200))
    for pipe in ("parts", "events"):
        runner.claim(pipe)
    runner.fail("orders", is_fatal=False)
    runner.claim("orders")
    receiver.claim("plain")

    orders.send("ready", priority=5, ttl=YEARS, **SETTINGS)
    orders.send("delayed", delay=1)
    ids["once"] = orders.send("once", dedupe="only")
    ids["later"] = app.pipe("later").send("later", delay=YEARS)
    app.pipe("large").send(LARGE)
    output = Outgoing("forwarded", Envelope("output", "input", b"forwarded", TEXT))
    broker.forward([Parcel("far", "input", [output])])
    Catalog(broker).set_scale("orders", 2)
    Catalog(broker).set_paused("upper", True)
    return ids


def queue(broker):
    pipe, runner = duto.Pipeline().pipe("events"), Holder(broker, "runner")
    ids = {"dead": pipe.send("first")}
    runner.fail("events", is_fatal=True)
    ids["retried"] = pipe.send("retried")
    runner.fail("events", is_fatal=False)
    ids["flying"] = pipe.send("flying")
    runner.claim("events")
    ids["ready"] = pipe.send({"n": 1}, ttl=YEARS, **SETTINGS)
    ids["delayed"] = pipe.send("delayed", delay=1)
    ids["later"] = duto.Pipeline().pipe("later").send("later", delay=YEARS)
    Catalog(broker).set_scale("events", 2)
    Catalog(broker).set_paused("elsewhere", True)
    return ids


def msmq(broker):
    """On the stand-in for System.Messaging, whose messages are printed too."""
    made = import_module("standin").Msmq()
    import_module("duto.brokers.msmq.runtime").system = lambda: made.system
    ids, queues = queue(broker), {}
    for (_, name), kept in made.queues.items():
        queues[name] = [
            {
                "Body": base64.b64encode(message.BodyStream.data).decode(),
                "Extension": base64.b64encode(message.Extension).decode(),
                "Label": message.Label,
                "Priority": message.Priority,
            }
            for message in kept.messages.values()
        ]
    return ids | {"queues": queues}


def main(kind):
    sys.path.insert(0, "")
    # So that the fixtures keep what would expire in days. The stores are not imported yet.
    interface.DEDUPE_SECONDS = interface.RECEIPT_SECONDS = YEARS
    # Leases and samples name their machine.
    socket.gethostname = lambda: "host"
    import_module("duto.brokers.sqlite.leases")._machine = lambda: "host"
    with closing(open_broker(resolve_url(None))) as broker:
        ids = {"store": store, "queue": queue, "msmq": msmq}[kind](broker)
        if kind != "msmq":
            ids["blob"] = duto.Pipeline(blobs="blobs").pipe("blobbed").send(LARGE)
    print(json.dumps(ids))


if __name__ == "__main__":
    main(sys.argv[1])
