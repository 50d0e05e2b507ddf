"""`RayExecutor` with the real links, session servers and workers, on a fake clock."""

import asyncio
import functools
from dataclasses import dataclass, replace

import pytest

from tests.support.fake_clock import FakeClock
from tests.support.fake_cluster import TIMEOUTS, WORKER_WAIT_TIMEOUT_S, FakeCluster
from tvmci.execution.placement import PlacementMismatchKind
from tvmci_worker.node.head_connection import MAX_SMALL_BLOB_BYTES, HeadError
from tvmci_worker.node.worker_status import WorkerState
from tvmci_worker.protocol.errors import BlobMissingError, InfrastructureError, UsageError
from tvmci_worker.protocol.pair_tasks import PairTask
from tvmci_worker.protocol.resources import Gpu, Limits, ResourceRequest
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import (
    CachePolicy,
    EmptyResponse,
    Task,
    TaskEvent,
    TaskKind,
    TaskOutcome,
    TaskRequest,
    make_failed_outcome,
)
from tvmci_worker.protocol.toolchain import InstallSpec, Toolchain

SUCCESS = TaskOutcome(response=EmptyResponse())
GPU = Gpu("GPU-0", "H100", "sm_90")


@dataclass(frozen=True)
class FakeRequest(TaskRequest[EmptyResponse]):
    kind = TaskKind.BUILD
    response_type = EmptyResponse


def create_task(toolchain=None, *, label="", blobs=None, cache_policy=CachePolicy.NEVER, **resource_fields):
    return Task(
        request=FakeRequest(),
        toolchain=toolchain,
        limits=Limits(timeout_s=10, memory_bytes=1 << 30),
        blobs=blobs or {},
        resources=ResourceRequest(**resource_fields),
        cache_policy=cache_policy,
        label=label,
    )


async def install_commit(executor, commit="c1", **spec_fields):
    """Install a toolchain, and give the other workers time to get their copies."""
    name = f"main@{commit}"
    spec = InstallSpec(
        name=name, kind="git", source="https://example.org/tvm", revision=commit, **spec_fields
    )
    toolchain = await executor.install_toolchain(spec, Toolchain(name=name, python=""))
    await asyncio.sleep(1)
    return toolchain


async def block_forever(task, on_event):
    await asyncio.Event().wait()


def raise_error(error):
    async def handle_task(task, on_event):
        raise error

    return handle_task


def on_fake_clock(test):
    """Run the coroutine function `test` in virtual time."""

    @functools.wraps(test)
    def run_test(**fixtures):
        FakeClock().run(test(**fixtures))

    return run_test


def read_time_s():
    return asyncio.get_running_loop().time()


@pytest.fixture
def archived_names(monkeypatch):
    """The names of the toolchains that any worker has archived."""
    names = []

    async def create_archive(toolchain, cache):
        names.append(toolchain.name)
        return cache.add_bytes(toolchain.name.encode())

    monkeypatch.setattr("tvmci_worker.node.worker.create_archive", create_archive)
    return names


@pytest.fixture
def cluster(tmp_path, archived_names):
    return FakeCluster(tmp_path)


@on_fake_clock
async def test_a_cluster_without_workers_fails_after_the_first_worker_timeout(cluster):
    with pytest.raises(InfrastructureError, match="has no worker"):
        async with cluster.open_executor():
            pass
    assert read_time_s() == pytest.approx(TIMEOUTS.first_worker_timeout_s, abs=1)


@on_fake_clock
async def test_tasks_are_spread_over_the_workers_with_two_for_each_slot(cluster):
    workers = [cluster.add_worker("a"), cluster.add_worker("b", slot_count=2)]
    for worker in workers:
        worker.host.handle_task = block_forever
    async with cluster.open_executor() as executor:
        running = asyncio.gather(*(executor.run_task(create_task()) for _ in range(20)))
        await asyncio.sleep(5)
        assert executor.slot_count == 3
        assert [len(worker.host.tasks) for worker in workers] == [2, 4]
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


@on_fake_clock
async def test_max_task_count_limits_the_tasks_over_all_workers(cluster):
    async def take_ten_seconds(task, on_event):
        await asyncio.sleep(10)
        return SUCCESS

    for name in "ab":
        cluster.add_worker(name).host.handle_task = take_ten_seconds
    async with cluster.open_executor(max_task_count=1) as executor:
        await asyncio.gather(*(executor.run_task(create_task()) for _ in range(3)))
        assert executor.slot_count == 1
    assert read_time_s() == pytest.approx(30, abs=1)


@on_fake_clock
async def test_a_task_goes_to_a_matching_worker_and_avoids_gpus_on_request(cluster):
    cluster.add_worker("a", gpus=[GPU])
    cluster.add_worker("b", labels=["big"])
    async with cluster.open_executor() as executor:
        assert (await executor.run_task(create_task(labels=["big"]))).worker == "b"
        assert (await executor.run_task(create_task(devices={"cuda": "sm_90"}))).worker == "a"
        assert (await executor.run_task(create_task(avoid_gpu_workers=True))).worker == "b"
        assert (await executor.run_task(create_task(avoided_workers=["a"]))).worker == "b"
        assert (await executor.run_task(create_task(avoided_workers=["b"], labels=["big"]))).worker == "b"
        unmatched = await executor.run_task(create_task(labels=["rare"]))
    assert unmatched.status is Status.UNSCHEDULABLE
    assert unmatched.failure.message == "on a, b, the machine lacks the label rare"


@on_fake_clock
async def test_a_mismatch_waits_for_workers_that_may_return_to_a_restarted_head(cluster):
    cluster.add_worker("a")
    async with cluster.open_executor(rejoin_wait_s=60) as executor:
        asyncio.get_running_loop().call_later(30, functools.partial(cluster.add_worker, "b", labels=["big"]))
        assert await executor.get_mismatch_reason(ResourceRequest(labels=["big"])) is None
        mismatch = await executor.get_mismatch_reason(ResourceRequest(labels=["rare"]))
    assert mismatch.kind is PlacementMismatchKind.LABELS
    assert read_time_s() == pytest.approx(60, abs=2)


@on_fake_clock
async def test_a_task_that_is_unschedulable_on_its_worker_tries_each_other_worker(cluster):
    async def lack_compiler(task, on_event):
        return make_failed_outcome(Status.UNSCHEDULABLE, "no nvcc")

    workers = [cluster.add_worker(name) for name in "abc"]
    workers[0].host.handle_task = lack_compiler
    workers[1].host.handle_task = lack_compiler
    async with cluster.open_executor() as executor:
        assert (await executor.run_task(create_task())).worker == "c"
        workers[2].host.handle_task = lack_compiler
        assert (await executor.run_task(create_task())).status is Status.UNSCHEDULABLE


@on_fake_clock
async def test_both_sides_of_a_pair_run_on_one_worker_with_its_own_toolchain(cluster):
    cluster.add_worker("a")
    worker_b = cluster.add_worker("b", labels=["big"])
    async with cluster.open_executor() as executor:
        task = create_task(await install_commit(executor), labels=["big"])
        outcome = await executor.run_pair(PairTask(base=task, head=task))
        unmatched_task = create_task(labels=["rare"])
        unmatched = await executor.run_pair(PairTask(base=unmatched_task, head=unmatched_task))
    assert [side.worker for side in outcome.sides] == ["b", "b"]
    assert [task.toolchain.python for task in worker_b.host.tasks] == ["/b/python", "/b/python"]
    assert unmatched.is_failure_shared
    assert unmatched.head.status is Status.UNSCHEDULABLE


@on_fake_clock
async def test_an_outcome_is_cached_on_the_head_for_later_drivers_and_other_workers(cluster):
    task = create_task(cache_policy=CachePolicy.REUSE)
    worker_a = cluster.add_worker("a")
    async with cluster.open_executor() as executor:
        await asyncio.gather(executor.run_task(task), executor.run_task(task))
    assert [task.cache_policy for task in worker_a.host.tasks] == [CachePolicy.NEVER]

    del cluster.actors["a"]
    worker_b = cluster.add_worker("b")
    async with cluster.open_executor() as executor:
        outcome = await executor.run_task(task)
    assert outcome.is_cached
    assert outcome.worker == "b"
    assert worker_b.host.tasks == []


@on_fake_clock
async def test_small_inputs_travel_with_the_task_and_all_outputs_reach_the_head(cluster):
    host = cluster.add_worker("a").host
    large_content = bytes(MAX_SMALL_BLOB_BYTES + 1)
    inputs = {"small": cluster.uploads.add_bytes(b"input"), "large": cluster.uploads.add_bytes(large_content)}

    async def write_outputs(task, on_event):
        outputs = {
            "small": host.cache.add_bytes(b"output"),
            "large": host.cache.add_bytes(large_content + b"!"),
        }
        return replace(SUCCESS, blobs=outputs)

    host.handle_task = write_outputs
    async with cluster.open_executor() as executor:
        outcome = await executor.run_task(create_task(blobs=inputs))
        for digest in outcome.blobs.values():
            assert await executor.fetch_blob(digest) == cluster.outputs.get_path(digest)
        with pytest.raises(BlobMissingError):
            await executor.fetch_blob("0" * 64)
    assert host.cache.has_intact_blob(inputs["small"])
    assert not host.cache.has_intact_blob(inputs["large"])  # a real host downloads it


@on_fake_clock
async def test_events_and_their_replies_pass_between_a_task_and_its_driver(cluster):
    replies = []

    async def send_two_events(task, on_event):
        for number in 1, 2:
            replies.append(await on_event(TaskEvent({"number": number})))
        return SUCCESS

    async def double_number(event):
        return {"double": 2 * event.payload["number"]}

    cluster.add_worker("a").host.handle_task = send_two_events
    async with cluster.open_executor() as executor:
        assert (await executor.run_task(create_task(), double_number)).worker == "a"
    assert replies == [{"double": 2}, {"double": 4}]


@on_fake_clock
async def test_a_silent_worker_fails_its_task_and_cancels_it_after_the_heartbeat_timeout(cluster):
    cancellation_times_s = []

    async def record_cancellation(task, on_event):
        worker.is_reachable = False
        try:
            await asyncio.Event().wait()
        finally:
            cancellation_times_s.append(read_time_s())

    worker = cluster.add_worker("a")
    worker.host.handle_task = record_cancellation
    async with cluster.open_executor() as executor:
        with pytest.raises(InfrastructureError, match="the worker a stopped answering") as caught:
            await executor.run_task(create_task())
        assert read_time_s() == pytest.approx(TIMEOUTS.heartbeat_timeout_s, abs=2)
        await asyncio.sleep(2)
    assert caught.value.worker == "a"
    assert cancellation_times_s == [pytest.approx(TIMEOUTS.heartbeat_timeout_s, abs=2)]


@on_fake_clock
async def test_a_task_waits_for_its_workers_until_the_worker_wait_timeout(cluster):
    worker = cluster.add_worker("a")
    async with cluster.open_executor() as executor:
        worker.is_reachable = False
        await asyncio.sleep(TIMEOUTS.heartbeat_timeout_s + 1)
        with pytest.raises(InfrastructureError, match="stopped answering"):
            await executor.run_task(create_task(worker="a"))  # a pinned task does not wait

        outcome = await executor.run_task(create_task())
        assert outcome.failure.message == "no matching worker is left: on a, the worker stopped answering"
        assert read_time_s() == pytest.approx(TIMEOUTS.heartbeat_timeout_s + WORKER_WAIT_TIMEOUT_S, abs=2)

        worker.is_reachable = True
        await asyncio.sleep(TIMEOUTS.heartbeat_timeout_s + 2)
        assert (await executor.run_task(create_task())).status is None


@on_fake_clock
async def test_a_failing_worker_is_quarantined_and_then_used_again(cluster):
    worker = cluster.add_worker("a")
    succeed = worker.host.handle_task
    worker.host.handle_task = raise_error(OSError("disk full"))
    async with cluster.open_executor() as executor:
        for label in "wxyz":
            with pytest.raises(InfrastructureError, match="disk full"):
                await executor.run_task(create_task(label=label))
        assert (await worker.server.get_details()).state is WorkerState.QUARANTINED

        worker.host.handle_task = succeed
        assert (await executor.run_task(create_task())).status is None
    assert read_time_s() == pytest.approx(TIMEOUTS.min_quarantine_s, abs=3)


@pytest.mark.parametrize("error", [HeadError("the head is down"), BlobMissingError("0" * 64)])
@on_fake_clock
async def test_errors_of_the_head_do_not_quarantine_a_worker(cluster, error):
    worker = cluster.add_worker("a")
    worker.host.handle_task = raise_error(error)
    async with cluster.open_executor() as executor:
        for number in range(12):
            with pytest.raises(type(error)):
                await executor.run_task(create_task(label=str(number)))
        assert (await worker.server.get_details()).state is WorkerState.IDLE


@on_fake_clock
async def test_a_worker_closes_its_host_after_the_idle_timeout(cluster):
    host = cluster.add_worker("a").host
    async with cluster.open_executor():
        await asyncio.sleep(2)
    await asyncio.sleep(TIMEOUTS.idle_timeout_s - 5)
    assert host.close_count == 0
    await asyncio.sleep(10)
    assert host.close_count == 1


@on_fake_clock
async def test_a_toolchain_is_installed_once_for_each_architecture_and_copied_to_the_rest(
    cluster, archived_names
):
    first = cluster.add_worker("a").host
    head = cluster.add_worker("z", is_head=True).host
    arm = cluster.add_worker("arm", arch="aarch64").host
    async with cluster.open_executor() as executor:
        toolchain = await install_commit(executor)
        late = cluster.add_worker("late").host
        await asyncio.sleep(3)
        assert (await executor.inspect_toolchain(toolchain)).python_version == "python of z"
        assert (await executor.inspect_toolchain(toolchain, "late")).python_version == "python of late"
        # A task without an architecture is for that of the first install.
        assert set(await executor.list_eligible_workers(create_task(toolchain))) == {"a", "z", "late"}
    assert head.installed_names == arm.installed_names == ["main@c1"]
    assert first.adopted_names == late.adopted_names == ["main@c1"]
    assert archived_names == ["main@c1"]


@on_fake_clock
async def test_an_install_that_fails_everywhere_gives_each_workers_reason(cluster):
    cluster.add_worker("a").host.install_error = InfrastructureError("no index")
    cluster.add_worker("b").host.install_error = UsageError("no such revision")
    async with cluster.open_executor() as executor:
        with pytest.raises(UsageError, match="on a, no index; on b, no such revision"):
            await install_commit(executor)
        with pytest.raises(InfrastructureError, match="on a, b, it has no Docker"):
            await install_commit(executor, isolation="docker")


@on_fake_clock
async def test_a_worker_whose_copy_of_tvm_differs_gets_no_task_until_a_retry_succeeds(cluster):
    cluster.add_worker("a")
    different = cluster.add_worker("b").host
    different.code_digest = "other code"
    async with cluster.open_executor() as executor:
        task = create_task(await install_commit(executor))
        assert list(await executor.list_eligible_workers(task)) == ["a"]
        different.code_digest = "code"
        await asyncio.sleep(TIMEOUTS.install_retry_interval_s)
        assert list(await executor.list_eligible_workers(task)) == ["a", "b"]


@on_fake_clock
async def test_toolchains_are_removed_from_every_worker_and_not_sent_to_new_ones(cluster):
    hosts = [cluster.add_worker(name).host for name in "abc"]
    async with cluster.open_executor() as executor:
        await install_commit(executor, "old")
        await install_commit(executor, "new")
        await executor.remove_toolchains(["old", "from an earlier call"])
        late = cluster.add_worker("late").host
        await asyncio.sleep(3)
    assert [host.removed_commits for host in hosts] == [["from an earlier call", "old"]] * 3
    assert late.adopted_names == ["main@new"]


@on_fake_clock
async def test_a_toolchain_that_another_driver_uses_is_removed_only_after_that_driver_leaves(cluster):
    host = cluster.add_worker("a").host
    async with cluster.open_executor() as nightly:
        await install_commit(nightly, "old")
        async with cluster.open_executor() as other_driver:
            await install_commit(other_driver, "old")
            await nightly.remove_toolchains(["old"])
            assert host.removed_commits == []
        await nightly.remove_toolchains(["old"])
    assert host.removed_commits == ["old"]


@on_fake_clock
async def test_a_removal_during_another_drivers_install_is_deferred_and_spares_that_toolchain(cluster):
    host = cluster.add_worker("a").host
    host.install_duration_s = 100
    async with cluster.open_executor() as nightly, cluster.open_executor() as other_driver:
        installing = asyncio.create_task(install_commit(other_driver, "old"))
        await asyncio.sleep(1)
        await nightly.remove_toolchains(["old", "older"])
        assert host.removed_commits == []
        await installing
        assert host.removed_commits == ["older"]


@on_fake_clock
async def test_a_silent_worker_does_not_fail_the_removal_of_toolchains(cluster, caplog):
    silent = cluster.add_worker("a")
    host = cluster.add_worker("b").host
    async with cluster.open_executor() as executor:
        silent.is_reachable = False
        await executor.remove_toolchains(["old"])
    assert host.removed_commits == ["old"]
    assert "The worker a cannot remove old toolchains" in caplog.text
