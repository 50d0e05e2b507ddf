"""Leases on an imaginary machine, in virtual time."""

import asyncio
import os
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.fake_clock import FakeClock
from tvmci_worker.host.leases import LEASE_OWNER, FairnessPolicy, LeaseManager
from tvmci_worker.protocol.resources import Device, Gpu, Inventory, ResourceRequest

MACHINE = Inventory(
    name="machine",
    arch="x86_64",
    cpu_model="cpu",
    cpu_features=[],
    cores=[[0, 2], [1, 3]],
    memory_bytes=1,
    gpus=[Gpu("GPU-a", "H100", "sm_90")],
    devices=[Device("rocm", "old", arch="gfx900"), Device("rocm", "new", arch="gfx942")],
)
ORDINARY = ResourceRequest()
EXCLUSIVE = ResourceRequest(exclusive=True)
BOTH_CORES = ResourceRequest(threads=2, exclusive=True)
WITH_GPU = ResourceRequest(devices={"cuda": "sm_90"})
SPREADING = ResourceRequest(max_cpus=9)
LIGHTWEIGHT = ResourceRequest(is_lightweight=True)


@pytest.fixture(autouse=True)
def affinity_changes(tmp_path, monkeypatch):
    """Record the calls that would pin a thread, and keep the machine's locks apart."""
    calls = []
    monkeypatch.setenv("TVMCI_LEASES", str(tmp_path / "locks"))
    monkeypatch.setattr(os, "sched_setaffinity", lambda thread_id, cpus: calls.append((thread_id, cpus)))
    return calls


async def assert_must_wait(manager, resources):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(5), manager.hold_lease(resources):
            pass


@dataclass(eq=False)
class Holder:
    cores: set[int]
    is_exclusive: bool
    gpu: Gpu | None


def run_on_two_hosts(requests):
    """Hold each request on both hosts, check that no lease conflicts, and count the overlaps on a core."""
    holders = []
    overlap_count = 0

    async def hold_briefly(manager, resources):
        nonlocal overlap_count
        async with manager.hold_lease(resources) as lease:
            holder = Holder({cpu % 2 for cpu in lease.cpus}, resources.exclusive, lease.gpu)
            assert len(holder.cores) == resources.threads
            for other in holders:
                assert holder.gpu is None or holder.gpu != other.gpu
                if holder.cores & other.cores:
                    assert not holder.is_exclusive
                    assert not other.is_exclusive
                    overlap_count += 1
            holders.append(holder)
            await asyncio.sleep(0.003)
            holders.remove(holder)

    async def main():
        managers = [LeaseManager(MACHINE, slot_count=4) for _ in range(2)]
        async with asyncio.timeout(60):
            await asyncio.gather(
                *(hold_briefly(manager, request) for request in requests for manager in managers)
            )

    FakeClock().run(main())
    return overlap_count


def test_ordinary_tasks_share_cores_but_measurements_do_not():
    requests = [ORDINARY, ORDINARY, ORDINARY, ORDINARY, EXCLUSIVE, BOTH_CORES, WITH_GPU]
    assert run_on_two_hosts(requests * 6) > 0


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([ORDINARY, EXCLUSIVE, BOTH_CORES, WITH_GPU, LIGHTWEIGHT]), max_size=8))
def test_any_order_of_requests_is_served_without_conflict_or_deadlock(requests):
    run_on_two_hosts(requests)


def test_slots_limit_tasks_and_a_cancelled_wait_holds_nothing():
    async def main():
        manager = LeaseManager(MACHINE, slot_count=1)
        async with manager.hold_lease(ORDINARY):
            await assert_must_wait(manager, ORDINARY)
        async with manager.hold_lease(BOTH_CORES) as lease:
            assert sorted(lease.cpus) == [0, 1]
        assert manager.waiting == manager.holding == []

    FakeClock().run(main())


def test_a_new_run_goes_ahead_of_a_large_runs_queue_and_shares_a_cpu_with_its_long_task():
    owners_in_order = []

    async def run_task(manager, owner, duration_s):
        LEASE_OWNER.set(owner)
        async with manager.hold_lease(ORDINARY):
            owners_in_order.append(owner)
            await asyncio.sleep(duration_s)

    async def main():
        manager = LeaseManager(MACHINE, slot_count=1)
        async with asyncio.TaskGroup() as group:
            for duration_s in 0.01, 600, 600:
                group.create_task(run_task(manager, "large", duration_s))
            await group.create_task(run_task(manager, "small", 0))
            await asyncio.sleep(0.01)
            async with asyncio.timeout(1):
                await group.create_task(run_task(manager, "late", 0))

    FakeClock().run(main())
    assert owners_in_order == ["large", "small", "large", "late", "large"]


def test_reserved_memory_is_not_granted_twice():
    async def main():
        manager = LeaseManager(MACHINE, slot_count=4)
        async with manager.hold_lease(ResourceRequest(memory_bytes=1)), manager.hold_lease(ORDINARY):
            await assert_must_wait(manager, ResourceRequest(memory_bytes=1))

    FakeClock().run(main())


def test_a_spreading_task_takes_the_free_cpus_and_yields_to_another_run_after_its_time_slice():
    async def measure_for_other_run(manager):
        LEASE_OWNER.set("other")
        async with manager.hold_lease(EXCLUSIVE):
            await asyncio.sleep(60)

    async def main():
        manager = LeaseManager(MACHINE, slot_count=4, policy=FairnessPolicy(time_slice_s=5))
        async with (
            manager.hold_lease(LIGHTWEIGHT),
            manager.hold_lease(SPREADING) as lease,
            manager.hold_lease(LIGHTWEIGHT),
        ):
            assert sorted(lease.cpus) == [0, 1, 2, 3]
            other_run = asyncio.create_task(measure_for_other_run(manager))
            await asyncio.sleep(4)
            assert not lease.should_yield()
            await asyncio.sleep(2)
            assert lease.should_yield()
        async with manager.hold_lease(SPREADING) as lease:
            await asyncio.sleep(6)
            assert len(lease.cpus) == 2
            assert not lease.should_yield()
        other_run.cancel()

    FakeClock().run(main())


def test_a_device_of_the_requested_architecture_goes_to_one_task_at_a_time():
    async def main():
        manager = LeaseManager(MACHINE, slot_count=4)
        resources = ResourceRequest(devices={"rocm": "gfx942"})
        async with manager.hold_lease(resources) as lease:
            assert [device.name for device in lease.devices] == ["new"]
            await assert_must_wait(manager, resources)
        async with manager.hold_lease(resources) as lease:
            assert [device.name for device in lease.devices] == ["new"]

    FakeClock().run(main())


def test_only_the_calling_thread_leaves_a_measured_core_and_only_during_the_measurement(affinity_changes):
    async def main():
        manager = LeaseManager(MACHINE, slot_count=4)
        async with manager.hold_lease(ORDINARY):
            assert affinity_changes == []
        async with manager.hold_lease(EXCLUSIVE) as lease:
            assert lease.cpus == [0]
            assert manager.create_unreserved_lease().cpus == [1, 3]

    FakeClock().run(main())
    assert affinity_changes == [(0, {1, 3}), (0, {0, 1, 2, 3})]
