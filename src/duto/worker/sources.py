"""Calling a source: its tick on the way in, and its cursor and next ticks on the way out."""

from hashlib import blake2b
from typing import Any

from duto.codecs import BodyError, Decoder, Encoder
from duto.errors import UsageError
from duto.loading import body_types as type_loading
from duto.model.arguments import Tick
from duto.model.envelope import Envelope
from duto.model.plan import FilterSpec, Plan
from duto.model.records import Delivery
from duto.model.sources import MAX_CURSOR_BYTES, Cursor, TickBody, WatchedFile
from duto.worker.failures import Refused
from duto.worker.results import Outcome
from duto.worker.routing import Encoded, Router

MOST_PAGE = 10_000


class SourceTick(Tick[Any]):
    """With what Duto's own sources need as well."""

    spec: FilterSpec
    body: TickBody
    page: int
    """About how many outputs one call should give."""
    files: list[WatchedFile]
    """Each is to get a tick of its own."""


class SourceRouter(Router):
    """A source is called once at a time, so this holds the present call's tick."""

    too_many_remedy = "Yield a page at a time: set tick.cursor, and call tick.again()."

    def __init__(self, plan: Plan, spec: FilterSpec, read_cursor: Decoder) -> None:
        super().__init__(plan, spec)
        self.has_plain_outputs = False
        self._read_cursor = read_cursor
        codecs = type_loading.load(plan.bodies).codecs
        self._write_cursor = Encoder(None, MAX_CURSOR_BYTES, codecs, read_cursor, True)
        self._page = min([MOST_PAGE, *(plan.pipes[to].capacity or MOST_PAGE for to in spec.to)])
        if spec.source and spec.source.watch and spec.source.watch.rows:
            # A row that does not fit is then a dead letter of its reader, and spares the others.
            self.encoders = {
                to: Encoder(plan.pipes[to].format, traits.body_limit(plan.pipes[to])).__call__
                for to, traits in self._brokers.items()
            }

    def begin(self, delivery: Delivery) -> SourceTick:
        body, sent = TickBody.of(delivery.envelope), delivery.envelope
        self._before = before = delivery.source.cursor if delivery.source else Cursor()
        try:
            cursor = self._read_cursor(before.body, before.content_type, before.hint)
        except BodyError as error:
            raise Refused(
                f"The stored cursor is not of the type in the tick's annotation. {error}. "
                f"Change the annotation, or run `duto reset {self._spec.name}`."
            ) from None
        assert body.at is not None
        self._tick = tick = SourceTick(cursor=cursor, at=body.at)
        tick.spec, tick.body, tick.page, tick.files = self._spec, body, self._page, []
        self._digest = blake2b(sent.id.encode(), digest_size=5).hexdigest()
        self._id_start = f"{int(sent.sent_at * 1000):011x}"
        return tick

    def _envelope(self, source: Envelope, position: int, pipe: str, encoded: Encoded) -> Envelope:
        """Each output begins a trace of its own."""
        body, content_type, hint = encoded
        id = f"{self._id_start}{self._digest}{position:08x}"
        if not self._is_one_broker:  # Both calls of a repeated tick may land, with other bodies.
            id = self._id_start + blake2b(id.encode() + body, digest_size=9).hexdigest()
        envelope = Envelope(id, id, body, content_type)
        envelope.hint = hint
        return envelope

    def finish(self, outcome: Outcome) -> Outcome:
        tick, pipe = self._tick, self._spec.pipe
        try:
            cursor = Cursor(*self._write_cursor(tick.cursor), reset=self._before.reset)
        except UsageError as error:
            raise Refused(
                f"tick.cursor cannot be kept. {error} Give its type in the annotation, as in "
                "`tick: duto.Tick[MyCursor]`."
            ) from None
        outcome.cursor = None if cursor == self._before else cursor
        following = [
            TickBody(tick.at, "again" if f.rows_sent else "request", f) for f in tick.files
        ]
        if tick._wants_again:
            following.append(TickBody(tick.at, "again"))
        outcome.outputs += [body.addressed_to(pipe) for body in following]
        return outcome
