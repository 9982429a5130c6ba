"""A call with `transaction=True`: its writes and its receipt commit together, once."""

from collections.abc import Callable, Generator
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import msgspec

from duto.database import receipts
from duto.database.base import Database, Transaction, refuse_commit
from duto.database.links import Link
from duto.database.receipts import Aborted, Ended, Receipts
from duto.database.sql import is_outage, summary
from duto.errors import DutoError, Reject
from duto.model.plan import Plan
from duto.model.policy import Failure, Verdict
from duto.model.records import Delivery
from duto.worker.failures import Refused
from duto.worker.layers import Layer, current_db, last_error
from duto.worker.outputs import within_limits
from duto.worker.results import Outcome

if TYPE_CHECKING:
    from duto.worker.hop import Hop

T = TypeVar("T")

OUTAGE_SECONDS = 1.0
_ENDED = (
    "The filter has transaction=True, but ended its transaction itself, by a commit, a rollback "
    "or a statement that implies one. Remove that, and use a savepoint to undo a part of the "
    "call. Some of its writes may have been kept, so check them before you retry this message."
)
_ABORTED = (
    "The filter returned although its transaction had failed or was rolled back, so nothing was "
    "written. To go on after a database error, put the statement in a savepoint."
)
_unpack = msgspec.msgpack.Decoder(Outcome).decode

_Work = Generator[tuple[list[Delivery], object], list[Outcome], list[Outcome]]
"""It yields the messages of a call and their `db`, is sent the outcomes, and blocks in between."""


class Transactional:
    """Without `keeps_receipts`, as in a test, no message comes twice and no table is needed."""

    def __init__(
        self,
        hop: "Hop",
        inner: Layer,
        plan: Plan,
        database: Database,
        *,
        keeps_receipts: bool,
        commits: bool,
    ) -> None:
        self._hop = hop
        self._inner = inner
        self._database = database
        self._keeps_receipts = keeps_receipts
        self._commits = commits
        self._reads_store = plan.reads_store(hop.spec)
        self._owner = receipts.owner_of(plan.name, hop.spec.pipe)

    def call(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self._database.is_async:
            step = partial(self._database.step, partial(self._call, deliveries))
            outcomes = self._hop.loop.run(step, context := copy_context())
            last_error.set(context.get(last_error))
            return outcomes
        return self._call(deliveries)

    def _call(self, deliveries: list[Delivery]) -> list[Outcome]:
        work, outcomes = self._work(deliveries), None
        try:
            while not isinstance(step := _resume(work, outcomes), list):
                token = current_db.set(step[1])
                outcomes = self._inner.call(step[0])
                current_db.reset(token)
            return step
        finally:
            work.close()

    async def call_async(self, deliveries: list[Delivery]) -> list[Outcome]:
        work, outcomes = self._work(deliveries), None
        while True:
            step = await self._database.step(partial(_resume, work, outcomes))
            if isinstance(step, list):
                return step
            token = current_db.set(step[1])
            outcomes = await self._inner.call_async(step[0])
            current_db.reset(token)

    def _work(self, deliveries: list[Delivery]) -> _Work:
        pipe, is_store = self._hop.spec.pipe, self._reads_store
        ids = [receipts.id_of(pipe, delivery.envelope, is_store) for delivery in deliveries]
        left = dict(zip(ids, deliveries, strict=True))  # A plain queue may give one twice.
        settled: dict[bytes, Outcome] = {}
        while left:
            settled |= yield from self._try(left)
            left = {id: delivery for id, delivery in left.items() if id not in settled}
        return [self._hop.with_blobs(settled[id]) for id in ids]

    def _try(
        self, given: dict[bytes, Delivery]
    ) -> Generator[tuple[list[Delivery], object], list[Outcome], dict[bytes, Outcome]]:
        """One transaction. It settles some of the messages, and the others get another."""
        ids, deliveries = list(given), list(given.values())
        try:
            transaction, taken = self._begin(ids)
            if taken is None:
                return self._replay(ids)
        except Exception as error:
            return dict(zip(ids, self._not_begun(deliveries, error), strict=True))
        try:
            outcomes = dict(zip(ids, (yield deliveries, transaction.db), strict=True))
            if transaction.was_denied_commit and any(o.failure for o in outcomes.values()):
                refuse_commit()
            packed = {id: _checked(outcome) for id, outcome in outcomes.items()}
            # One message's failure undoes the writes of all, since nobody knows which were its.
            if failed := {id: outcome for id, outcome in outcomes.items() if outcome.failure}:
                return failed
            if self._hop.jobs.are_cancelled(deliveries):
                raise Refused("The job was cancelled")
            self._commit(transaction, taken, packed)
            return outcomes
        except Exception as error:
            transaction.rollback()
            failure = self._explained(error, ids)
            return dict(zip(ids, self._hop.failed_together(deliveries, failure), strict=True))
        finally:
            transaction.rollback()

    def _begin(self, ids: list[bytes]) -> tuple[Transaction, Receipts | None]:
        """With no `Receipts` if one existed already, and the transaction has then ended."""
        try:
            return self._begin_once(ids)
        except Exception as error:
            if not is_outage(error):
                self._database.has_tables = False  # They may have been dropped.
            return self._begin_once(ids)  # An idle connection may have ended.

    def _begin_once(self, ids: list[bytes]) -> tuple[Transaction, Receipts | None]:
        if self._keeps_receipts:
            self._database.ensure_tables()
        transaction = self._database.begin(is_async=self._hop.spec.is_async)
        try:
            taken = Receipts(transaction, self._owner, self._database.has_functions)
            if taken.take(ids if self._keeps_receipts else ()):
                return transaction, taken
        except BaseException:
            transaction.rollback()
            raise
        transaction.rollback()
        return transaction, None

    def _commit(
        self, transaction: Transaction, taken: Receipts, packed: dict[bytes, bytes]
    ) -> None:
        transaction.flush()
        if transaction.is_abandoned:
            raise Aborted
        taken.complete(packed if self._keeps_receipts else {})
        if self._commits:
            transaction.commit()

    def _replay(self, ids: list[bytes]) -> dict[bytes, Outcome]:
        found = self._in_transaction(lambda link: receipts.read(link, ids))
        if unfinished := [id for id, packed in found.items() if packed is None]:
            self._in_transaction(lambda link: receipts.drop_unfinished(link, unfinished))
        ended = Failure(Verdict.REJECT, _ENDED)
        return {
            id: Outcome([], failure=ended) if packed is None else _unpack(packed)
            for id, packed in found.items()
        }

    def _in_transaction(self, work: Callable[[Link], T]) -> T:
        transaction = self._database.begin(is_async=self._hop.spec.is_async)
        try:
            result = work(transaction.link)
            transaction.flush()
            transaction.commit()
            return result
        finally:
            transaction.rollback()

    def _explained(self, error: Exception, ids: list[bytes]) -> Exception:
        if isinstance(error, Aborted):
            return DutoError(_ABORTED)
        if not isinstance(error, Ended):
            return error
        # A batch runs again in halves, each of which must find its receipts and stop there.
        if self._keeps_receipts and len(ids) == 1:
            with suppress(Exception):  # A retry would then find the receipt, and do this.
                self._in_transaction(lambda link: receipts.drop_unfinished(link, ids))
        return Reject(_ENDED)

    def _not_begun(self, deliveries: list[Delivery], error: Exception) -> list[Outcome]:
        """While the database is down, no message is to blame."""
        if not (self._keeps_receipts and is_outage(error)):
            return self._hop.failed_together(deliveries, error)
        self._database.has_tables = False
        text = f"The database is unavailable: {summary(error)}"
        last_error.set(error)
        failure = Failure(Verdict.PAUSE, text, delay=OUTAGE_SECONDS)
        return [Outcome([], failure=failure) for _ in deliveries]


def _resume(
    work: _Work, outcomes: list[Outcome] | None
) -> tuple[list[Delivery], object] | list[Outcome]:
    try:
        return next(work) if outcomes is None else work.send(outcomes)
    except StopIteration as end:
        result: list[Outcome] = end.value
        return result


def _checked(outcome: Outcome) -> bytes:
    """Packed. One that the runner would refuse is made a failure now, before the commit."""
    packed = within_limits(outcome)
    if outcome.outputs:
        try:
            outcome.failure = _unpack(packed).failure
        except msgspec.ValidationError as error:
            text = f"An output has a setting or a header of the wrong type: {error}"
            outcome.failure = Failure(Verdict.REJECT, text)
        if outcome.failure:
            outcome.outputs = []
    return packed
