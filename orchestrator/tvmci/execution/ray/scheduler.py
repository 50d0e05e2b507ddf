"""Chooses the worker for each task, and limits how many tasks each worker has."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvmci.execution.placement import check_worker, check_workers, format_worker_reasons
from tvmci.execution.ray.fleet import Fleet, Member, read_loop_time_s
from tvmci_worker.protocol.errors import InfrastructureError, UnschedulableError
from tvmci_worker.protocol.resources import ResourceRequest
from tvmci_worker.protocol.task import Task

_TASKS_PER_SLOT = 2  # one runs and one waits, so that a CPU never waits for the network


@dataclass(frozen=True)
class Requirements:
    """What a worker must have for a task, or for both tasks of a pair."""

    resources: ResourceRequest
    toolchain_names: tuple[str, ...]

    @classmethod
    def from_tasks(cls, tasks: Sequence[Task[Any]]) -> Self:
        """`tasks` share one lease, and so have equal resources."""
        toolchain_names = tuple(task.toolchain.name for task in tasks if task.toolchain)
        return cls(tasks[0].resources, toolchain_names)

    @property
    def key(self) -> str:
        """Equal for equal requirements. `resources` itself is not hashable."""
        return f"{self.toolchain_names} {self.resources}"


class TaskScheduler:
    """Assigns one driver's tasks to the members of `fleet`.

    `worker_wait_timeout_s` is how long a task waits after all its matching workers have become unavailable.
    `max_task_count` limits the driver's tasks over the whole cluster.
    """

    def __init__(self, fleet: Fleet, worker_wait_timeout_s: float, max_task_count: int | None) -> None:
        self._fleet = fleet
        self._worker_wait_timeout_s = worker_wait_timeout_s
        self._max_task_count = max_task_count
        self._task_count = 0
        # Both are by `Requirements.key`. The eligible members are valid for one version of the fleet.
        self._queues: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._eligible_members: dict[str, list[Member]] = {}
        self._fleet_version = fleet.version

    @property
    def slot_count(self) -> int:
        slot_count = sum(member.link.slot_count for member in self._fleet.members.values())
        return min(slot_count, self._max_task_count or slot_count)

    async def wait_for_eligible_members(self, requirements: Requirements) -> list[Member]:
        """Return the workers that can take a task now, waiting until there is at least one.

        Raises:
            UnschedulableError: No worker matches, or none has been available for `worker_wait_timeout_s`.
            InfrastructureError: The task is pinned to a worker that is unavailable.
        """
        key = requirements.key
        while True:
            if self._fleet_version != self._fleet.version:
                self._fleet_version = self._fleet.version
                self._eligible_members = {}
            members = self._eligible_members.get(key) or self._find_eligible_members(requirements)
            if members:
                self._eligible_members[key] = members
                return members
            await self._fleet.wait_for_change()

    @contextlib.asynccontextmanager
    async def reserve_member(self, tasks: Sequence[Task[Any]]) -> AsyncIterator[Member]:
        """Wait for a worker with capacity for `tasks`, which count as one, and hold that capacity.

        Raises what `wait_for_eligible_members` raises.
        """
        requirements = Requirements.from_tasks(tasks)
        blob_digests = {digest for task in tasks for digest in task.blobs.values()}
        async with self._queues[requirements.key]:  # a lock is fair, so equal tasks are assigned in order
            member = await self._wait_for_capacity(requirements, blob_digests)
            member.task_count += 1
            self._task_count += 1
        try:
            yield member
        finally:
            member.task_count -= 1
            self._task_count -= 1
            self._fleet.changed.set()

    async def _wait_for_capacity(self, requirements: Requirements, blob_digests: set[str]) -> Member:
        while True:
            members = await self.wait_for_eligible_members(requirements)
            candidates = [
                member for member in members if member.task_count < _TASKS_PER_SLOT * member.link.slot_count
            ]
            is_below_limit = not self._max_task_count or self._task_count < self._max_task_count
            if candidates and is_below_limit:
                return min(candidates, key=lambda member: _rank_member(member, blob_digests))
            await self._fleet.wait_for_change()

    def _find_eligible_members(self, requirements: Requirements) -> list[Member]:
        """Return an empty list if the task must wait, for a worker to return or to get a toolchain."""
        resources = requirements.resources
        members = self._list_available_members(requirements)
        not_avoided = [member for member in members if member.link.name not in resources.avoided_workers]
        members = not_avoided or members
        if resources.avoid_gpu_workers:
            cpu_only = [
                member for member in members if not (member.inventory.gpus or member.inventory.devices)
            ]
            members = cpu_only or members
        return [
            member
            for member in members
            if all(name in member.toolchains for name in requirements.toolchain_names)
        ]

    def _list_available_members(self, requirements: Requirements) -> list[Member]:
        """Return the matching workers that are connected, not quarantined, and without an install error."""
        resources = requirements.resources
        matching = [
            member for member in self._fleet.members.values() if not check_worker(resources, member.inventory)
        ]
        if not matching:
            mismatch = check_workers(resources, self._fleet.inventories.values())
            raise UnschedulableError(mismatch.message if mismatch else "the cluster has no worker")
        available = [
            member
            for member in matching
            if member.unavailable_since_s is None
            and member.install_errors.keys().isdisjoint(requirements.toolchain_names)
        ]
        if available:
            return available

        reasons = format_worker_reasons(
            {member.link.name: _describe_unavailability(member) for member in matching}
        )
        if resources.worker:
            raise InfrastructureError(reasons)
        last_available_s = max(map(_get_unavailable_since_s, matching))
        if read_loop_time_s() > last_available_s + self._worker_wait_timeout_s:
            raise UnschedulableError(f"no matching worker is left: {reasons}")
        return []


def _rank_member(member: Member, blob_digests: set[str]) -> tuple[bool, int, float]:
    """Sort key: workers with a free slot first, then those with more of the blobs, then the least busy."""
    load = (member.task_count + member.link.other_call_count) / member.link.slot_count
    return load >= 1, -len(member.blob_digests & blob_digests), load


def _get_unavailable_since_s(member: Member) -> float:
    return member.install_failed_s if member.unavailable_since_s is None else member.unavailable_since_s


def _describe_unavailability(member: Member) -> str:
    if not member.link.is_connected:
        return "the worker stopped answering"
    if member.link.quarantine_reason:
        return f"the worker is set aside: {member.link.quarantine_reason}"
    return f"the toolchain fails: {'; '.join(member.install_errors.values())}"
