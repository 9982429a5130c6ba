"""Giving a hop's outputs their places in the groups that joins wait for, and in its job."""

from collections.abc import Container, Iterator, Mapping

from msgspec.structs import replace

from duto.errors import UsageError
from duto.model.batches import NOT_ONLY_JOBS, is_shared
from duto.model.envelope import Membership, Outgoing
from duto.model.jobs import is_job
from duto.model.message import check_debounce
from duto.worker.failures import Refused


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
        self._is_shared = bool(inherited) and is_shared(inherited[0])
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
        if self._is_shared:
            outputs[:] = [copy for output in outputs for copy in self._for_each_job(output)]
        for output in outputs:
            groups = output.envelope.groups or ()
            if arrived := [member for member in groups if member.join == output.pipe]:
                output.envelope.groups = arrived
                if is_job(arrived[0].group):
                    output.envelope.dedupe = None  # Or one job's reply could displace another's.
            if output.debounce:
                try:
                    check_debounce(output)
                except UsageError as error:
                    raise Refused(error) from None

    def _for_each_job(self, output: Outgoing) -> Iterator[Outgoing]:
        """What comes of a batch is a reply to each job that asks for it, and stays for the rest."""
        groups = output.envelope.groups or []
        if not (replies := [m for m in groups if m.join == output.pipe and is_job(m.group)]):
            yield output
            return
        for reply in replies:
            yield replace(output, envelope=replace(output.envelope, groups=[reply]))
        jobs = sum(is_job(member.group) for member in self._memberships)
        if len(replies) < jobs or self._memberships[0].group == NOT_ONLY_JOBS.group:
            yield replace(output, envelope=replace(output.envelope, groups=None))

    def _add_members(self, member: Membership, outputs: list[Outgoing], *, is_last: bool) -> None:
        region, before = self._regions.get(member.join, ()), self._placed.get(member.group, 0)
        parts = [o.envelope for o in outputs if o.pipe in region and o.envelope.id != member.group]
        # A lone part keeps its path, so that a cycle does not lengthen it.
        is_lone = is_last and before + len(parts) == 1
        for position, part in enumerate(parts, before):
            path = member.path if is_lone else member.path + position.to_bytes(4)
            part.groups = [*(part.groups or ()), Membership(member.join, member.group, path)]
        self._placed[member.group] = before + len(parts)
