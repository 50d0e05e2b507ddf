"""Runs tasks on this machine, with a `Host` in the driver's own process."""

import asyncio
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Self

from tvmci.common.home import get_cache_size_bytes, get_home
from tvmci.execution.placement import PlacementMismatch, check_workers
from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.host.host import Host
from tvmci_worker.host.inventory import detect_inventory
from tvmci_worker.protocol.errors import UnschedulableError
from tvmci_worker.protocol.pair_tasks import PairOutcome, PairTask
from tvmci_worker.protocol.resources import Inventory, ResourceRequest
from tvmci_worker.protocol.task import EventHandler, Task, TaskOutcome
from tvmci_worker.protocol.toolchain import InstallSpec, Toolchain, ToolchainInspection


class LocalExecutor:
    """Implements `Executor`, with a slot for each logical CPU up to `max_slot_count`.

    Use it as an async context manager, on one thread of tvmci's own: the host changes that thread's CPU
    affinity, and the sandboxes end when the thread does.
    """

    def __init__(self, max_slot_count: int | None = None) -> None:
        home = get_home()
        self.inventory = detect_inventory(home)
        self.workers: Mapping[str, Inventory] = {self.inventory.name: self.inventory}
        cpu_count = sum(len(core) for core in self.inventory.cores)
        self.slot_count = min(max_slot_count or cpu_count, cpu_count)
        self.host = Host(
            home,
            self.inventory,
            slot_count=self.slot_count,
            cache_size_bytes=get_cache_size_bytes(),
            fetch_blob=self._copy_registered_blob,
        )
        self._registered_paths: dict[str, str] = {}  # by digest
        self._warmup_tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        # A cancellation that arrives now must not leave sandboxes and descriptors in a caller that lives on.
        cleanup = asyncio.create_task(self._close_host())
        try:
            await asyncio.shield(cleanup)
        finally:
            await cleanup

    async def _close_host(self) -> None:
        for task in self._warmup_tasks:
            task.cancel()
        await asyncio.gather(*self._warmup_tasks, return_exceptions=True)
        await self.host.close()

    def set_run_id(self, run_id: int) -> None:
        """Do nothing, since no other run shares this host."""

    def warm_sandboxes(self, toolchain: Toolchain, job_count: int) -> None:
        sandbox_count = min(job_count, self.slot_count) - 1  # inspecting the toolchain starts one more
        while len(self._warmup_tasks) < sandbox_count:
            self._warmup_tasks.append(asyncio.create_task(self.host.warm_sandbox(toolchain)))

    def register_blob(self, digest: str, path: str) -> None:
        self._registered_paths[digest] = path

    async def fetch_blob(self, digest: str) -> str:
        return await self.host.require_blob(digest)

    async def get_mismatch_reason(self, resources: ResourceRequest) -> PlacementMismatch | None:
        return check_workers(resources, [self.inventory])

    async def install_toolchain(self, spec: InstallSpec, initial: Toolchain) -> Toolchain:
        return await self.host.install_toolchain(spec, initial)

    async def inspect_toolchain(self, toolchain: Toolchain, worker: str | None = None) -> ToolchainInspection:
        return await self.host.inspect_toolchain(toolchain)

    async def remove_toolchains(self, commits: Collection[str]) -> None:
        await self.host.remove_toolchains(commits)

    async def list_eligible_workers(self, task: Task[object]) -> dict[str, int]:
        if mismatch := await self.get_mismatch_reason(task.resources):
            raise UnschedulableError(mismatch.message)
        return {self.inventory.name: self.slot_count}

    async def run_task[R](self, task: Task[R], on_event: EventHandler | None = None) -> TaskOutcome[R]:
        outcome = await self.host.run_task(task, on_event)
        return replace(outcome, worker=self.inventory.name)

    async def run_pair(self, task: PairTask) -> PairOutcome:
        outcome = await self.host.run_pair(task)
        return outcome.with_worker(self.inventory.name)

    async def _copy_registered_blob(self, cache: BlobCache, digest: str) -> None:
        """Add the file registered for `digest` to `cache`. If it has changed, the blob stays missing."""
        path = self._registered_paths.get(digest)
        if path and os.access(path, os.R_OK):
            await cache.add_file_async(path)
