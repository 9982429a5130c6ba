"""Drives a broker's interface as a runner or a receiver does."""

import time
from itertools import chain

from duto.model.envelope import TEXT, Envelope, Outgoing, new_id
from duto.model.records import Claim, Death, Lease, PutBack, Round, Settlement, deliveries
from tests.project import eventually


def message(body, pipe="in", delay=0.0, id=None, **fields):
    id = id or new_id()
    return Outgoing(pipe, Envelope(id, id, str(body).encode(), TEXT, **fields), delay)


def debounced_message(body, seconds=600.0, key="k", pipe="in"):
    return Outgoing(pipe, message(body, key=key).envelope, debounce=seconds)


def texts(items):
    return [getattr(item, "envelope", item).body.decode() for item in deliveries(items)]


def depth(broker, pipe="in"):
    return broker.depths([pipe])[pipe]


def settles_at(broker, expected, pipe="in"):
    """A plain queue may count a moment late."""
    deadline = time.monotonic() + 30
    while (found := depth(broker, pipe)) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == expected


class Holder:
    def __init__(self, broker, seconds=60.0, is_runner=True):
        self.broker = broker
        self.lease = Lease(new_id(), seconds, is_runner)
        self.number = 0

    def round(self, **steps):
        self.number += 1
        return Round(lease=self.lease, number=self.number, **steps)

    def exchange(self, **steps):
        reply = self.broker.exchange(self.round(**steps))
        reply.claimed = {pipe: deliveries(claimed) for pipe, claimed in reply.claimed.items()}
        for call in chain(*reply.claimed.values()):
            if call.part_bundles:
                call.parts = sorted(call.each_part(), key=lambda part: part.groups[0].path)
                call.part_bundles = None
        return reply

    def claim(self, limit=100, pipe="in", **steps):
        return self.exchange(claims=[Claim(pipe, limit)], **steps).claimed.get(pipe, [])

    def gather(self, count, pipe="in", **steps):
        """Claim until there are that many, as a broker that pushes may give them late."""
        claimed = []

        def enough():
            claimed.extend(self.claim(count - len(claimed), pipe, **steps))
            return len(claimed) >= count

        eventually(enough, 30)
        return claimed

    def finish(self, done, outputs=(), pipe="in"):
        self.exchange(settled={pipe: Settlement(done=list(done))}, outputs=list(outputs))

    def put_back(self, delivery, delay=0.0, pipe="in"):
        self.exchange(settled={pipe: Settlement(put_back=[PutBack(delivery, delay)])})

    def bury(self, delivery, error="broken", pipe="in"):
        self.exchange(settled={pipe: Settlement(dead=[Death(delivery, error, "Traceback")])})
