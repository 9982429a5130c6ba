"""Reading and changing the holds of filters."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from duto.brokers.interface import Queue
from duto.errors import Conflict
from duto.model.holds import PREFIX, Hold
from duto.model.records import Value, Write

Change = Callable[[Hold | None], Hold | None]


def holds_in(values: Mapping[str, Value]) -> dict[str, Hold]:
    """By pipe."""
    return {
        name.removeprefix(PREFIX): msgspec.json.decode(value.data, type=Hold)
        for name, value in values.items()
        if name.startswith(PREFIX)
    }


def change_hold(broker: Queue, pipe: str, change: Change) -> tuple[Hold | None, bool]:
    """Gives the hold as it then is, and whether this call changed it."""
    name = PREFIX + pipe
    while True:
        values = broker.values([name])
        if (new := change(old := holds_in(values).get(pipe))) == old:
            return old, False
        version = values.get(name, Value()).version
        with suppress(Conflict):
            broker.write([Write(name, msgspec.json.encode(new), delete=not new, expect=version)])
            return new, True


def probe_now(hold: Hold | None) -> Hold | None:
    """And soon again, in case that probe is poison. A pause just ends."""
    is_outage = hold is not None and hold.cause == "outage"
    return msgspec.structs.replace(hold, until=0.0, probes=0) if hold and is_outage else None
