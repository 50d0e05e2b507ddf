"""Leases CPU cores and devices to tasks, and shares them fairly between runs.

An exclusive lease, which a measurement takes, also keeps every other tvmci on the machine off its cores.
A task *spreads* if it sets `max_cpus`, and so takes as many free CPUs as it can use.
"""

import asyncio
import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from tvmci_worker.host.machine_locks import MachineLocks
from tvmci_worker.protocol.resources import Device, Gpu, Inventory, ResourceRequest

LEASE_OWNER = ContextVar("lease_owner", default="")  # the run that the current asyncio task works for
_MAX_TASKS_PER_CPU = 2
_TIMER_MARGIN = 1.1  # so that a timer fires after the delay that it waits out

type Core = list[int]  # the logical CPUs of a physical core


@dataclass(frozen=True)
class FairnessPolicy:
    """The durations that decide how runs share a worker."""

    new_run_s: float = 10  # a run is new, and has priority, until it has held leases for this long
    oversubscription_delay_s: float = 0.5  # a new run that has waited this long shares a busy CPU
    time_slice_s: float = 60  # a task that spreads over CPUs may exceed its run's share for this long


@dataclass(frozen=True)
class Lease:
    """The hardware that a task may use."""

    cpus: list[int]
    gpu: Gpu | None = None
    devices: list[Device] = field(default_factory=list)  # those that worker.toml declares
    should_yield: Callable[[], bool] = lambda: False  # whether the task should end early, for another run


@dataclass(eq=False)
class LeaseRequest:
    """A task that waits for CPUs, or holds them."""

    resources: ResourceRequest
    owner: str
    purpose: str
    read_time_s: Callable[[], float]
    since_s: float  # when it began to wait or, once granted, to hold
    cores: list[Core] = field(default_factory=list)
    cpus: list[int] = field(default_factory=list)  # empty until it is granted
    granted: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def elapsed_s(self) -> float:
        return self.read_time_s() - self.since_s

    @property
    def occupied_cpus(self) -> list[int]:
        """The CPUs that other tasks must avoid: for an exclusive task, their sibling threads too."""
        if self.resources.exclusive:
            return [cpu for core in self.cores for cpu in core]
        return self.cpus

    @property
    def slot_count(self) -> int:
        return len(self.cpus) if self.resources.max_cpus else 1


class LeaseManager:
    """Fills `slot_count` slots: each run's requests in order of arrival, and runs in equal shares.

    While cores are leased exclusively, the event loop's thread is pinned to the other cores. So that thread
    must be tvmci's own. Its affinity is restored when the last exclusive lease ends.
    """

    def __init__(self, inventory: Inventory, slot_count: int, policy: FairnessPolicy | None = None) -> None:
        self.waiting: list[LeaseRequest] = []
        self.holding: list[LeaseRequest] = []
        self._cores = inventory.cores
        self._memory_bytes = inventory.memory_bytes
        self._slot_count = slot_count
        self._policy = policy or FairnessPolicy()
        self._all_cpus = {cpu for core in inventory.cores for cpu in core}
        self._exclusive_cpus: set[int] = set()
        self._held_s_by_owner: dict[str, float] = defaultdict(float)
        self._locks = MachineLocks()
        self._device_released = asyncio.Event()
        # Free devices go by the names of their locks.
        self._free_gpus = {gpu.uuid: gpu for gpu in inventory.gpus}
        self._free_devices_by_kind: dict[str, dict[str, Device]] = defaultdict(dict)
        for device in inventory.devices:
            free_devices = self._free_devices_by_kind[device.kind]
            free_devices[f"{device.kind}{len(free_devices)}"] = device

    @contextlib.asynccontextmanager
    async def hold_lease(self, resources: ResourceRequest, purpose: str = "") -> AsyncIterator[Lease]:
        """Wait for `resources`, and hold them for the block. `purpose` appears in a worker's task list."""
        with contextlib.ExitStack() as cleanup:
            gpu = None
            devices = []
            # Devices come before CPUs, and in one order, so that two tasks cannot deadlock.
            for kind, arch in sorted(resources.devices.items()):
                if kind == "cuda":
                    gpu = await self._acquire_device(self._free_gpus, arch, cleanup)
                else:
                    devices.append(
                        await self._acquire_device(self._free_devices_by_kind[kind], arch, cleanup)
                    )
            request = await self._acquire_cpus(resources, purpose, cleanup)
            yield Lease(request.cpus, gpu, devices, should_yield=lambda: self._should_yield(request))

    def create_unreserved_lease(self) -> Lease:
        """Return a lease that holds no core, for a task that mostly waits. It avoids exclusive cores."""
        return Lease(sorted(self._get_shared_cpus()))

    async def _acquire_device[D: (Gpu, Device)](
        self, free_devices: dict[str, D], arch: str, cleanup: contextlib.ExitStack
    ) -> D:
        """Take a device that supports `arch` out of `free_devices`, until `cleanup` closes."""
        while True:
            lock_names = [name for name, device in free_devices.items() if device.supports_arch(arch)]
            if lock_names:
                break
            self._device_released.clear()
            await self._device_released.wait()
        lock_name = lock_names[0]
        device = free_devices.pop(lock_name)

        def release_device() -> None:
            free_devices[lock_name] = device
            self._device_released.set()

        cleanup.callback(release_device)
        await self._locks.acquire_lock(lock_name, cleanup, exclusive=True)
        return device

    async def _acquire_cpus(
        self, resources: ResourceRequest, purpose: str, cleanup: contextlib.ExitStack
    ) -> LeaseRequest:
        loop = asyncio.get_running_loop()
        request = LeaseRequest(
            resources, LEASE_OWNER.get(), purpose, read_time_s=loop.time, since_s=loop.time()
        )
        self.waiting.append(request)
        cleanup.callback(self._release_request, request)
        self._grant_requests()
        if not request.cpus:
            delay_s = self._policy.oversubscription_delay_s * _TIMER_MARGIN
            timer = loop.call_later(delay_s, self._grant_requests)
            cleanup.callback(timer.cancel)
            await request.granted.wait()
        for core in sorted(request.cores):
            await self._locks.acquire_lock(_get_lock_name(core), cleanup, exclusive=resources.exclusive)
        if resources.exclusive:
            self._set_exclusive_cpus(self._exclusive_cpus.union(request.occupied_cpus))
        return request

    def _release_request(self, request: LeaseRequest) -> None:
        if request.cpus:
            self.holding.remove(request)
            self._held_s_by_owner[request.owner] += request.elapsed_s
            if self._exclusive_cpus.intersection(request.occupied_cpus):
                self._set_exclusive_cpus(self._exclusive_cpus.difference(request.occupied_cpus))
        else:
            self.waiting.remove(request)
        self._grant_requests()

    def _grant_requests(self) -> None:
        """Grant waiting requests in order of priority, until one does not fit."""
        while self.waiting:
            slot_counts = self._count_slots_by_owner()
            is_any_spreading = any(holder.resources.max_cpus for holder in self.holding)
            request = self._find_next_request(slot_counts, is_any_spreading)
            may_oversubscribe = self._may_oversubscribe(request, slot_counts, is_any_spreading)
            cpus = self._select_cpus(request.resources, may_oversubscribe)
            if not cpus:
                return
            request.cpus = cpus
            request.cores = [core for core in self._cores if not set(core).isdisjoint(cpus)]
            request.since_s = request.read_time_s()
            self.waiting.remove(request)
            self.holding.append(request)
            request.granted.set()

    def _find_next_request(self, slot_counts: Counter[str], is_any_spreading: bool) -> LeaseRequest:
        """Prefer a lightweight task while one spreads, then the run with fewest slots, then the newest."""

        def get_rank(request: LeaseRequest) -> tuple[bool, int, float]:
            is_urgent = request.resources.is_lightweight and is_any_spreading
            age_s = min(self._held_s_by_owner[request.owner], self._policy.new_run_s)
            return not is_urgent, slot_counts[request.owner], age_s

        return min(self.waiting, key=get_rank)

    def _may_oversubscribe(
        self, request: LeaseRequest, slot_counts: Counter[str], is_any_spreading: bool
    ) -> bool:
        if request.resources.is_lightweight and is_any_spreading:
            return True
        return (
            slot_counts[request.owner] == 0
            and self._held_s_by_owner[request.owner] < self._policy.new_run_s
            and request.elapsed_s > self._policy.oversubscription_delay_s
        )

    def _select_cpus(self, resources: ResourceRequest, may_oversubscribe: bool) -> list[int]:
        """Return the CPUs for `resources`, or none if the request must wait."""
        reserved_bytes = sum(holder.resources.memory_bytes for holder in self.holding)
        if reserved_bytes and reserved_bytes + resources.memory_bytes > self._memory_bytes:
            return []
        # Lightweight tasks never hold back one that spreads.
        holders = [
            holder for holder in self.holding if not (resources.max_cpus and holder.resources.is_lightweight)
        ]
        task_counts = Counter(cpu for holder in holders for cpu in holder.occupied_cpus)
        free_slot_count = self._slot_count - sum(holder.slot_count for holder in holders)
        if cpus := self._select_idle_cpus(resources, task_counts, free_slot_count):
            return cpus
        if may_oversubscribe and not resources.exclusive and resources.threads == 1:
            return self._select_busy_cpu(task_counts)
        return []

    def _select_idle_cpus(
        self, resources: ResourceRequest, task_counts: Counter[int], free_slot_count: int
    ) -> list[int]:
        """Select one CPU on each core, unless the task spreads. An exclusive task needs wholly idle cores."""
        if free_slot_count <= 0:
            return []
        is_available = all if resources.exclusive else any
        cores = [core for core in self._cores if is_available(task_counts[cpu] == 0 for cpu in core)]
        if len(cores) < resources.threads:
            return []
        if len(cores) > resources.threads:  # prefer those that no other task or process is using
            cores.sort(key=lambda core: self._locks.is_locked(_get_lock_name(core)))
        spread_count = min(resources.max_cpus, free_slot_count, int(self._compute_fair_share()))
        if spread_count > resources.threads:
            # Every core's first thread comes before any core's second.
            idle_threads = sorted(
                (thread_index, cpu)
                for core in cores
                for thread_index, cpu in enumerate(core)
                if task_counts[cpu] == 0
            )
            return [cpu for _, cpu in idle_threads[:spread_count]]
        return [min(core, key=lambda cpu: task_counts[cpu]) for core in cores[: resources.threads]]

    def _select_busy_cpu(self, task_counts: Counter[int]) -> list[int]:
        """Select the least busy CPU that is not on an exclusive core, if any has room for another task."""
        exclusive_cores = [
            core for holder in self.holding if holder.resources.exclusive for core in holder.cores
        ]
        shared_cpus = [cpu for core in self._cores if core not in exclusive_cores for cpu in core]
        candidates = [cpu for cpu in shared_cpus if task_counts[cpu] < _MAX_TASKS_PER_CPU]
        return sorted(candidates, key=lambda cpu: task_counts[cpu])[:1]

    def _count_slots_by_owner(self) -> Counter[str]:
        slot_counts: Counter[str] = Counter()
        for holder in self.holding:
            slot_counts[holder.owner] += holder.slot_count
        return slot_counts

    def _compute_fair_share(self) -> float:
        """Return the slots that each run would have if all shared equally."""
        owners = {request.owner for request in (*self.holding, *self.waiting)}
        return self._slot_count / len(owners)

    def _should_yield(self, request: LeaseRequest) -> bool:
        return (
            request.elapsed_s > self._policy.time_slice_s
            and any(waiter.owner != request.owner for waiter in self.waiting)
            and self._count_slots_by_owner()[request.owner] > self._compute_fair_share()
        )

    def _get_shared_cpus(self) -> set[int]:
        """Return the CPUs outside exclusive leases, or all CPUs if there are none."""
        return (self._all_cpus - self._exclusive_cpus) or self._all_cpus

    def _set_exclusive_cpus(self, cpus: set[int]) -> None:
        self._exclusive_cpus = cpus
        os.sched_setaffinity(0, self._get_shared_cpus())  # 0 is the calling thread, not the whole process


def _get_lock_name(core: Core) -> str:
    return f"cpu{core[0]}"
