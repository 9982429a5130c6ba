"""What the next commit to one broker will carry. Nothing else assembles a round."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from duto.model.bundle import Bundle, count_of
from duto.model.envelope import MIB, Outgoing, new_id
from duto.model.history import StepBatch
from duto.model.records import (
    Claim,
    Claimed,
    Death,
    Delivery,
    Depth,
    Entry,
    ForwardedHop,
    Lease,
    PutBack,
    Round,
    Settlement,
    Tally,
    Write,
)
from duto.runner.headroom import Headroom
from duto.runner.history import UnwrittenHistory
from duto.runner.reporting import Counts, RunRecord

Action = Callable[[], None]

MAX_CLAIM = 16_000
ROUND_BYTES = 32 * MIB
"""The most that a round's outputs take, unless they are those of one hop."""
GATHER_SECONDS = 0.1
"""How long results wait for others, while the workers that gave them have more to do."""


@dataclass
class _Contents:
    round: Round
    size: int = 0
    forwarded: list[ForwardedHop] = field(default_factory=list)
    after_forward: list[Action] = field(default_factory=list)
    after_commit: list[Action] = field(default_factory=list)
    counted: Iterable[str] = ()
    run_counts: Counts = field(default_factory=Counter)


class RoundBuilder:
    """One round is sealed at a time. Whatever is added meanwhile joins the next."""

    def __init__(self, lease: Lease, headroom: Headroom) -> None:
        self._next = self._sealed = _Contents(Round(lease=lease, number=1))
        self._headroom = headroom
        self._history = UnwrittenHistory()
        self._overflow: list[tuple[int, Action]] = []
        self._forwarding: Counter[str] = Counter()
        self._run: RunRecord | None = None
        self._stores_run = False
        self._note: bytes | None = None
        self._sent_note: bytes | None = None
        self._output_pipes: set[str] = set()
        self._capacities: dict[str, int] = {}
        self._loads: dict[str, float] = {}
        self._load_changes: Counter[str] = Counter()

    @property
    def lease(self) -> Lease:
        return self._next.round.lease

    @property
    def has_results(self) -> bool:
        round = self._next.round
        return bool(round.settled or round.outputs or self._history or self.is_urgent)

    @property
    def is_urgent(self) -> bool:
        """Another broker's commit, or another round, waits for this one."""
        return bool(self._next.forwarded or self._overflow)

    @property
    def is_overflowing(self) -> bool:
        """Finished hops wait for a round with room for their outputs."""
        return bool(self._overflow)

    @property
    def settled_pipes(self) -> list[str]:
        return list(self._next.round.settled)

    @property
    def free_bytes(self) -> float:
        return self._headroom.free

    def load(self, pipe: str) -> float:
        """What a pipe holds once the next round commits. Infinite, until it is counted."""
        return self._loads.get(pipe, math.inf) + self._load_changes[pipe]

    def forwarding(self, source: str) -> int:
        """Inputs of a pipe on another broker whose outputs have yet to be committed here."""
        return self._forwarding[source]

    def watch_outputs(self, pipes: Iterable[str], capacities: Mapping[str, int]) -> None:
        """Count the pipes with a capacity in every round, and the rest while the broker is full."""
        self._output_pipes.update(pipes)
        self._capacities |= capacities

    def report_to(self, run: RunRecord, *, is_stored: bool) -> None:
        self._run, self._stores_run = run, is_stored

    # Adding to the next round

    def when_room(self, size: int, add: Action) -> None:
        """Call `add` once the next round can take this many more bytes."""
        self._headroom.spend(size)
        self._add_or_postpone(size, add)

    def add_outputs(self, outputs: list[Outgoing | Bundle]) -> None:
        self._next.round.outputs += outputs

    def forward(self, source: str, hops: list[ForwardedHop], then: Action) -> None:
        def forwarded() -> None:
            self._forwarding[source] -= len(hops)
            then()

        self._forwarding[source] += len(hops)
        self._next.forwarded += hops
        self._next.after_forward.append(forwarded)

    def remove(self, pipe: str, done: Claimed) -> None:
        settlement = self._settlement(pipe)
        settlement.done += [item for item in done if isinstance(item, Delivery)]
        settlement.done_bundles += [item for item in done if isinstance(item, Bundle)]
        self.change_load(pipe, -count_of(done))

    def put_back(self, pipe: str, item: PutBack | Bundle) -> None:
        if isinstance(item, Bundle):
            self._settlement(pipe).returned_bundles.append(item)
        else:
            self._settlement(pipe).put_back.append(item)

    def add_dead_letter(self, pipe: str, death: Death) -> None:
        self._settlement(pipe).dead.append(death)
        self.change_load(pipe, -1)

    def change_load(self, pipe: str, change: int) -> None:
        self._load_changes[pipe] += change

    def tally(self, pipe: str, *, processed: int = 0, dropped: int = 0, failed: int = 0) -> None:
        tally = self._next.round.tallies.setdefault(pipe, Tally())
        tally.processed += processed
        tally.dropped += dropped
        tally.failed += failed

    def count_for_run(self, filter: str, kind: str, count: int) -> None:
        self._next.run_counts[filter, kind] += count

    def add_progress(self, by_job: Mapping[str, str]) -> None:
        self._next.round.jobs |= by_job

    def add_history(self, batch: StepBatch) -> None:
        self._history.add(batch)

    def add_writes(self, writes: list[Write]) -> None:
        self._next.round.writes += writes

    def add_entry(self, entry: Entry) -> None:
        self._next.round.entries.append(entry)

    def set_note(self, note: bytes) -> None:
        self._note = note

    def after_commit(self, action: Action) -> None:
        self._next.after_commit.append(action)

    # Committing it

    def seal(
        self, claims: list[Claim], watch: Mapping[str, int], *, recover: bool, last: bool
    ) -> tuple[list[ForwardedHop], Round]:
        """What to commit, in that order. `committed` or `refused` must follow."""
        sealed = self._sealed = self._next
        round = sealed.round
        round.claims, round.recover, round.last = claims, recover, last
        sealed.counted = {*self._capacities, *(self._output_pipes if self.free_bytes <= 0 else ())}
        round.watch = {pipe: self._capacities.get(pipe, 0) + MAX_CLAIM for pipe in sealed.counted}
        for pipe, limit in watch.items():
            round.watch[pipe] = max(limit, round.watch.get(pipe, 0))
        if self._note != self._sent_note:
            round.note = self._sent_note = self._note
        round.entries += self._history.take_entries()
        if self._run and self._stores_run:
            round.writes += self._run.writes(sealed.run_counts, is_last=last)
        for pipe in self._loads:
            self._loads[pipe] += self._load_changes[pipe]
        self._load_changes.clear()
        self._next = _Contents(Round(lease=round.lease, number=round.number + 1))
        overflow, self._overflow = self._overflow, []
        for size, add in overflow:
            self._add_or_postpone(size, add)
        return sealed.forwarded, round

    def committed(self, depths: Mapping[str, Depth]) -> None:
        sealed = self._release_sealed()
        self._loads = {pipe: depths[pipe].load for pipe in sealed.counted}
        if self._run:
            self._run.add(sealed.run_counts)
        for action in sealed.after_commit:
            action()

    def refused(self) -> None:
        """The lease is lost. Only hops from other brokers outlive it, as those still hold them."""
        self._release_sealed()
        lease = Lease(new_id(), self.lease.seconds, self.lease.is_runner)
        self._next.round, self._next.after_commit = Round(lease=lease, number=1), []
        self._history.discard()
        self._next.run_counts.clear()
        self._sent_note, self._loads = None, {}
        self._load_changes = Counter(o.pipe for hop in self._next.forwarded for o in hop.outputs)

    def _release_sealed(self) -> _Contents:
        sealed, self._sealed = self._sealed, self._next  # So that its messages are freed.
        self._headroom.confirm(sealed.size)
        for action in sealed.after_forward:
            action()
        return sealed

    def _add_or_postpone(self, size: int, add: Action) -> None:
        if self._overflow or (self._next.size and self._next.size + size > ROUND_BYTES):
            self._overflow.append((size, add))
        else:
            self._next.size += size
            add()

    def _settlement(self, pipe: str) -> Settlement:
        return self._next.round.settled.setdefault(pipe, Settlement())
