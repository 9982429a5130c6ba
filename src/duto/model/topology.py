"""Which pipes lead to which, and the shapes that cannot work."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from operator import attrgetter

from duto.errors import UsageError
from duto.model.plan import FilterSpec, PipeOptions
from duto.model.text import did_you_mean


class Topology:
    def __init__(self, filters: Iterable[FilterSpec]) -> None:
        self.readers = {spec.pipe: spec for spec in filters}
        self.joins = [spec for spec in self.readers.values() if spec.of is not None]

    def outputs(self, pipe: str) -> tuple[str, ...]:
        return self.readers[pipe].to if pipe in self.readers else ()

    def feeders(self, pipe: str) -> list[FilterSpec]:
        return [spec for spec in self.readers.values() if pipe in spec.to]

    def downstream(self, pipe: str, *, stop_at: Iterable[str | None] = ()) -> set[str]:
        """The pipes one or more hops away, going on from none of `stop_at`."""
        ends = set(stop_at)
        found: set[str] = set()
        frontier = list(self.outputs(pipe))
        while frontier:
            if (reached := frontier.pop()) not in found:
                found.add(reached)
                if reached not in ends:
                    frontier += self.outputs(reached)
        return found

    def upstream(self, pipe: str) -> set[str]:
        return set(self._upstream.get(pipe, ()))

    @cached_property
    def _upstream(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for pipe in self.readers:
            for reached in self.downstream(pipe):
                found.setdefault(reached, []).append(pipe)
        return found

    def guarded_outputs(self, pipe: str, pipes: Mapping[str, PipeOptions]) -> dict[str, int]:
        """The capacities that can stop a filter. One on an edge of a cycle would deadlock."""
        return {
            output: capacity
            for output in self.outputs(pipe)
            if (capacity := pipes.get(output, PipeOptions()).capacity) is not None
            and pipe not in self.downstream(output) | {output}
        }

    def region(self, join: FilterSpec) -> set[str]:
        """The pipes in which a join's parts travel, its own included."""
        assert join.of is not None
        after_split = self.downstream(join.of, stop_at=(join.of, join.pipe)) - {join.of}
        return {
            pipe
            for pipe in after_split
            if pipe == join.pipe or join.pipe in self.downstream(pipe, stop_at=[join.of])
        }

    def in_flow_order(self) -> list[FilterSpec]:
        """Upstream first; within a cycle, as declared."""
        return sorted(self.readers.values(), key=lambda s: len(self.upstream(s.pipe) | {s.pipe}))

    def check_joins(self) -> None:
        for join in self.joins:
            if join.of not in self.readers:
                raise UsageError(
                    f"Join {join.name!r} has of={join.of!r}, but no filter reads that pipe. "
                    "`of` names the pipe whose filter splits or fans out."
                    + did_you_mean(str(join.of), self.readers)
                )
            if join.pipe not in self.region(join):
                raise UsageError(
                    f"Join {join.name!r} would never be called: nothing from {join.of!r} reaches "
                    f"its pipe {join.pipe!r}. Check `of`, and the `to` of the filters between."
                )
        for outer in self.joins:
            region = self.region(outer)
            for spec in filter(attrgetter("seals"), map(self.readers.__getitem__, region)):
                raise UsageError(
                    f"{spec.declared_name!r} collects the parts of join {outer.name!r}, and would "
                    "mix those of many groups. Give it batch= instead, which keeps them apart."
                )
            for inner in self.joins:
                if inner is outer or inner.pipe not in region:
                    continue
                if inner.of not in region | {outer.of} or outer.pipe in self.region(inner):
                    raise UsageError(
                        f"Joins {inner.name!r} and {outer.name!r} overlap without nesting. "
                        "The parts of the later split must be joined first."
                    )
