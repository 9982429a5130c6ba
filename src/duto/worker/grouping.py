"""Giving a hop's outputs their places in the groups that joins wait for, and in its job."""

from collections.abc import Container, Mapping

from duto.model.envelope import Membership, Outgoing
from duto.model.jobs import is_job


class Grouping:
    """For one hop. `callers` open its new groups, outer ones first.

    `regions` has the pipes in which parts travel, by the `join` of their membership.
    """

    def __init__(
        self,
        inherited: list[Membership],
        callers: list[Outgoing],
        regions: Mapping[str, Container[str]],
    ) -> None:
        self._memberships = [*inherited]
        self._callers = callers
        self._regions = regions
        self._placed: dict[str, int] = {}

    def place(self, outputs: list[Outgoing], *, is_last: bool) -> None:
        """The next outputs. Each group's caller is put among them, before its first part."""
        for caller in [*self._callers]:
            region = self._regions[caller.pipe]
            first_part = next((i for i, o in enumerate(outputs) if o.pipe in region), len(outputs))
            if is_last or first_part < len(outputs):
                outputs.insert(first_part, caller)
                self._callers.remove(caller)
                self._memberships.append(Membership(caller.pipe, caller.envelope.id, b""))
        for member in self._memberships:
            self._add_members(member, outputs, is_last=is_last)
        for output in outputs:
            groups = output.envelope.groups or ()
            if arrived := [member for member in groups if member.join == output.pipe]:
                output.envelope.groups = arrived
                if is_job(arrived[0].group):
                    output.envelope.dedupe = None  # Or one job's reply could displace another's.

    def _add_members(self, member: Membership, outputs: list[Outgoing], *, is_last: bool) -> None:
        region, before = self._regions.get(member.join, ()), self._placed.get(member.group, 0)
        parts = [o.envelope for o in outputs if o.pipe in region and o.envelope.id != member.group]
        # A lone part keeps its path, so that a cycle does not lengthen it.
        is_lone = is_last and before + len(parts) == 1
        for position, part in enumerate(parts, before):
            path = member.path if is_lone else member.path + position.to_bytes(4)
            part.groups = [*(part.groups or ()), Membership(member.join, member.group, path)]
        self._placed[member.group] = before + len(parts)
