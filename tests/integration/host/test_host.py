"""The host with real sandboxes, without a driver."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.command_line import is_alive, wait_until
from tests.support.samples import CASES_DIRECTORY
from tvmci.planning.workload_files import compute_file_digest
from tvmci_worker.host.host import Host
from tvmci_worker.host.inventory import detect_inventory
from tvmci_worker.host.leases import Lease
from tvmci_worker.protocol.build_tasks import BuildRequest
from tvmci_worker.protocol.errors import BlobMissingError
from tvmci_worker.protocol.input_tasks import PrepareRequest
from tvmci_worker.protocol.resources import Limits, ResourceRequest
from tvmci_worker.protocol.task import Task
from tvmci_worker.protocol.toolchain import Toolchain
from tvmci_worker.protocol.workload import (
    PipelineDescription,
    ResolvedTargetMap,
    WorkloadDescription,
    WorkloadKind,
)

TOOLCHAIN = Toolchain("current", sys.executable, env={"PATH": os.environ["PATH"]})
LIMITS = Limits(timeout_s=300, memory_bytes=4 << 30)
WORKLOAD = WorkloadDescription(WorkloadKind.ONNX, main="model", files=["model"])
LLVM_TARGET_MAP = ResolvedTargetMap(devices={"cpu": {"kind": "llvm"}}, host={"kind": "llvm"})
DYNAMIC_CASES = ("scatter_elements_symbolic", "unknown_dims_differ", "nonzero_plain")
MODEL_PATHS_BY_DIGEST = {
    compute_file_digest(str(path)): str(path)
    for path in sorted(CASES_DIRECTORY.glob("*/model.onnx"))
    if path.parent.name not in DYNAMIC_CASES
}
FIRST_DIGEST = next(iter(MODEL_PATHS_BY_DIGEST))

# Starts a sandbox from a thread other than the main one, as the Python API does, and then waits.
HOST_IN_THREAD_SOURCE = """
import asyncio, pathlib, sys, threading
from tvmci_worker.host.host import Host
from tvmci_worker.host.inventory import detect_inventory

async def main(home):
    host = Host(home, detect_inventory(home), slot_count=1, cache_size_bytes=1 << 20, fetch_blob=None)
    await host.warm_sandbox(None)
    print("ready", flush=True)
    await asyncio.sleep(600)

thread = threading.Thread(target=asyncio.run, args=[main(pathlib.Path(sys.argv[1]))])
thread.start()
thread.join()
"""


def create_build_task(digest, *, shares_process):
    request = BuildRequest(WORKLOAD, LLVM_TARGET_MAP, PipelineDescription())
    return Task(request, TOOLCHAIN, LIMITS, blobs={"workload/model": digest}, shares_process=shares_process)


async def fetch_model(cache, digest):
    cache.add_file(MODEL_PATHS_BY_DIGEST[digest])


def run_with_host(home, use_host):
    async def main():
        host = Host(
            home, detect_inventory(home), slot_count=1, cache_size_bytes=1 << 30, fetch_blob=fetch_model
        )
        try:
            return await use_host(host)
        finally:
            await host.close()

    return asyncio.run(main())


def test_sharing_a_process_changes_no_artifact_and_no_error(tmp_path):
    async def build_models(host, shares_process):
        summaries = []
        for digest in MODEL_PATHS_BY_DIGEST:
            outcome = await host.run_task(create_build_task(digest, shares_process=shares_process))
            summaries.append((outcome.status, outcome.failure and outcome.failure.message, outcome.blobs))
        return summaries

    async def use_host(host):
        shared = await build_models(host, shares_process=True)
        assert shared == await build_models(host, shares_process=False)
        assert len({status for status, _, _ in shared}) > 1

    run_with_host(tmp_path, use_host)


def test_a_task_whose_shared_process_dies_is_repeated_in_a_new_one(tmp_path):
    async def use_host(host):
        task = create_build_task(FIRST_DIGEST, shares_process=True)
        children_before = set(psutil.Process().children())
        first = await host.run_task(task)
        [sandbox] = set(psutil.Process().children()) - children_before
        sandbox.children()[0].send_signal(signal.SIGKILL)

        second = await host.run_task(task)
        assert second.failure is None
        assert second.blobs == first.blobs

    run_with_host(tmp_path, use_host)


def test_scratch_directories_of_any_depth_are_removed(tmp_path):
    subprocess.run(["mkdir", "-p", tmp_path / "cache/scratch" / ("d/" * 1_500)], check=True)
    run_with_host(tmp_path, lambda host: asyncio.sleep(0))
    assert list((tmp_path / "cache/scratch").iterdir()) == []


def test_a_blob_that_is_damaged_after_its_first_use_is_repaired_and_fails_no_job(tmp_path):
    async def use_host(host):
        task = Task(PrepareRequest(WORKLOAD), None, LIMITS, blobs={"workload/model": FIRST_DIGEST})
        outcome = await host.run_task(task)
        assert outcome.failure is None

        path = host.cache.get_path(FIRST_DIGEST)
        os.chmod(path, 0o644)
        os.truncate(path, 20)
        with pytest.raises(BlobMissingError):
            await host.run_task(task)
        assert compute_file_digest(path) == FIRST_DIGEST

    run_with_host(tmp_path, use_host)


def test_a_measurement_leaves_other_threads_affinity_and_inventory_alone(tmp_path):
    cpus = os.sched_getaffinity(0)
    inventory = detect_inventory(tmp_path)
    if len(inventory.cores) < 2:
        pytest.skip("the host's thread can leave a measured core only if there is another")
    caller_thread_id = psutil.Process().pid

    async def use_host(host):
        async with host.leases.hold_lease(ResourceRequest(exclusive=True)) as lease:
            assert os.sched_getaffinity(0).isdisjoint(lease.cpus)
            assert os.sched_getaffinity(caller_thread_id) == cpus
        assert os.sched_getaffinity(0) == cpus
        assert detect_inventory(tmp_path).cores == inventory.cores

    with ThreadPoolExecutor(max_workers=1) as thread:
        thread.submit(run_with_host, tmp_path, use_host).result()


def test_the_sandbox_of_a_host_in_a_thread_ends_when_the_process_is_killed(tmp_path):
    command = [sys.executable, "-c", HOST_IN_THREAD_SOURCE, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            [sandbox] = psutil.Process(process.pid).children()
        finally:
            process.kill()
    wait_until(lambda: not is_alive(sandbox))


def test_a_shell_is_pinned_without_its_caller_and_ends_when_it_is_cancelled(tmp_path):
    cpus = os.sched_getaffinity(0)
    pid_path = Path("pid").absolute()
    command = ["sh", "-c", f"echo $$ >{pid_path}.partial; mv {pid_path}.partial {pid_path}; exec sleep 600"]

    async def use_host(host):
        running = asyncio.create_task(
            host.run_shell(TOOLCHAIN, command, lease=Lease([min(cpus)]), limits=LIMITS, shared_paths=[])
        )
        await asyncio.to_thread(wait_until, pid_path.exists)
        shell = psutil.Process(int(pid_path.read_text()))
        assert shell.cpu_affinity() == [min(cpus)]
        assert os.sched_getaffinity(0) == cpus

        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running
        assert not is_alive(shell)

    run_with_host(tmp_path, use_host)
