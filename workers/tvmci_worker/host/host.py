"""The host, which runs tasks on one machine. The local executor and each of a cluster's workers have one."""

import asyncio
import contextlib
import functools
import importlib.metadata
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.host.blob_provider import BlobProvider, FetchBlob
from tvmci_worker.host.board_pool import BoardPool, BoardTimeouts
from tvmci_worker.host.board_runner import BoardRunner
from tvmci_worker.host.inspector import ToolchainInspector
from tvmci_worker.host.isolation.factory import create_isolation
from tvmci_worker.host.leases import Lease, LeaseManager
from tvmci_worker.host.runner_digest import compute_runner_digest
from tvmci_worker.host.sandbox import Sandbox, SandboxTimeouts
from tvmci_worker.host.sandbox_pool import SandboxPool, create_sandbox_config
from tvmci_worker.host.scratch import ScratchDirectory
from tvmci_worker.host.task_memo import IdentifiedOutcome, TaskMemo
from tvmci_worker.host.task_runner import TaskChannels, TaskRunner, create_lease_env
from tvmci_worker.host.toolchains.store import ToolchainStore
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.json_codec import compute_fingerprint
from tvmci_worker.protocol.pair_tasks import PairOutcome, PairTask
from tvmci_worker.protocol.resources import Inventory, Limits, ResourceRequest
from tvmci_worker.protocol.task import CachePolicy, EventHandler, Task, TaskOutcome
from tvmci_worker.protocol.toolchain import InstallSpec, Toolchain, ToolchainInspection

_IDLE_SANDBOXES_PER_SLOT = 3
_REFERENCE_PACKAGES = ("onnx", "onnxruntime", "numpy", "ml_dtypes")  # what tasks without a toolchain use


class Host:
    """Owns a machine's cache, toolchains, leases and sandboxes, under the directory `home`.

    Create, use and close it on one thread of tvmci's own: leases change that thread's CPU affinity, and
    sandboxes end when it does.
    """

    def __init__(
        self,
        home: Path,
        inventory: Inventory,
        *,
        slot_count: int,
        cache_size_bytes: int,
        fetch_blob: FetchBlob,
        sandbox_timeouts: SandboxTimeouts | None = None,
        board_timeouts: BoardTimeouts | None = None,
    ) -> None:
        self.cache = BlobCache(home / "cache", cache_size_bytes)
        self.toolchain_store = ToolchainStore(home)
        self.leases = LeaseManager(inventory, slot_count)
        self._scratch = ScratchDirectory(home / "cache/scratch")
        self._memo = TaskMemo(self.cache)
        self._blobs = BlobProvider(self.cache, fetch_blob)
        create_sandbox = functools.partial(
            Sandbox, scratch_directory=self._scratch.path, timeouts=sandbox_timeouts or SandboxTimeouts()
        )
        self._sandboxes = SandboxPool(create_sandbox, max_idle_count=_IDLE_SANDBOXES_PER_SLOT * slot_count)
        self._task_runner = TaskRunner(self._sandboxes, self._blobs, self._scratch.path)
        board_pool = BoardPool(
            home, self._scratch.path, self.inspect_toolchain, timeouts=board_timeouts or BoardTimeouts()
        )
        self._board_runner = BoardRunner(board_pool, self._scratch.path)
        runner_digest = compute_runner_digest()
        self._inspector = ToolchainInspector(
            runner_digest=runner_digest, read_stamp=self._read_stamp, run_memoized=self._run_memoized
        )
        reference_versions = [importlib.metadata.version(name) for name in _REFERENCE_PACKAGES]
        self._reference_identity = compute_fingerprint(reference_versions, runner_digest)

    async def install_toolchain(self, spec: InstallSpec, initial: Toolchain) -> Toolchain:
        """Return `initial` with the interpreter, image and commit of `spec`, installing it if necessary."""

        async def verify_toolchain(toolchain: Toolchain) -> str:
            await self._forget_toolchain(toolchain)  # an install that failed may have had the same path
            inspection = await self.inspect_toolchain(toolchain)
            return inspection.version

        return await self.toolchain_store.install_toolchain(spec, initial, verify_toolchain)

    async def inspect_toolchain(self, toolchain: Toolchain) -> ToolchainInspection:
        """Return what `toolchain` contains. Raises `InfrastructureError` if it cannot run a tiny job."""
        inspected = await self._inspector.inspect_toolchain(toolchain)
        return inspected.inspection

    async def get_identity(self, toolchain: Toolchain | None) -> str:
        """Return a digest that is equal on hosts where tasks in `toolchain` give equal outcomes."""
        if not toolchain:
            return self._reference_identity
        inspected = await self._inspector.inspect_toolchain(toolchain)
        return inspected.identity

    async def refresh_toolchain(self, toolchain: Toolchain) -> None:
        """Accept any change to the files of `toolchain`. A long-lived host calls this for each run."""
        if self._sandboxes.has_changed(toolchain):
            await self._forget_toolchain(toolchain)

    async def remove_toolchains(self, commits: Collection[str]) -> None:
        """Remove the toolchains that were installed as NAME@COMMIT for `commits`.

        Those that another process is using stay. No run on this host may still need them.
        """
        for toolchain in self._inspector.list_toolchains():
            if toolchain.commit in commits:
                await self._forget_toolchain(toolchain)
        self.toolchain_store.release_commits(commits)
        await asyncio.to_thread(self.toolchain_store.remove_commits, commits)

    async def warm_sandbox(self, toolchain: Toolchain | None, *, is_lightweight: bool = False) -> None:
        """Start a sandbox of `toolchain`, unless one is idle. Concurrent calls start one each."""
        resources = ResourceRequest(is_lightweight=is_lightweight)
        async with self.leases.hold_lease(resources, "start a sandbox") as lease:
            config = create_sandbox_config(toolchain, lease)
            async with self._sandboxes.borrow_sandbox(config, lease.cpus):
                pass

    async def run_task[R](self, task: Task[R], on_event: EventHandler | None = None) -> TaskOutcome[R]:
        """Run `task`, or reuse an outcome as its cache policy allows. Only uncached tasks can send events.

        Raises `InfrastructureError` if the task has no outcome.
        """
        with _translate_os_errors():
            if task.cache_policy is CachePolicy.NEVER:
                return await self._execute_task(task, on_event)
            return await self._run_memoized(task, await self.get_identity(task.toolchain))

    async def run_pair(self, pair: PairTask) -> PairOutcome:
        """Run both sides of a paired measurement. Raises `InfrastructureError` if either has no outcome."""
        with _translate_os_errors():
            await self._blobs.require_blobs(digest for side in pair.sides for digest in side.blobs.values())
            if pair.base.board and pair.head.board:
                return await self._board_runner.run_pair(pair, self._run_without_lease)
            async with self._hold_lease(pair.base) as lease:
                if not (pair.base.board or pair.head.board):
                    return await self._task_runner.run_pair(pair, lease)
                return await self._board_runner.run_pair(
                    pair, lambda task, channels: self._task_runner.run_task(task, lease, channels)
                )

    async def ensure_blob(self, digest: str) -> bool:
        """Fetch the blob unless the cache has it intact, and return whether it does then."""
        return await self._blobs.ensure_blob(digest)

    async def require_blob(self, digest: str) -> str:
        """Return the blob's path, fetching it if necessary. Raises `BlobMissingError`."""
        await self._blobs.require_blobs([digest])
        return self.cache.get_path(digest)

    async def run_shell(
        self,
        toolchain: Toolchain,
        command: Sequence[str],
        *,
        lease: Lease,
        limits: Limits,
        shared_paths: Sequence[Path],
    ) -> int:
        """Run `command` on the terminal, as a job with `lease` would run, and return its exit code.

        The lease is not reserved. A container can write to `shared_paths`. Cancellation kills the command.
        """
        toolchain = replace(toolchain, env=toolchain.env | create_lease_env(lease))
        directory = Path(tempfile.mkdtemp(dir=self._scratch.path))
        isolation = create_isolation(toolchain, directory, lease.gpu)
        return await isolation.run_shell(command, cpus=lease.cpus, limits=limits, shared_paths=shared_paths)

    async def close(self) -> None:
        """Stop all sandboxes, trim the cache, and release the toolchains. No task may be running."""
        await asyncio.gather(self._inspector.cancel_inspections(), self._blobs.cancel_fetches())
        await asyncio.gather(asyncio.to_thread(self.cache.close), self._sandboxes.close())
        self._scratch.close()
        self.toolchain_store.close()

    async def _run_memoized[R](self, task: Task[R], identity: str) -> TaskOutcome[R]:
        async def execute_task() -> IdentifiedOutcome[R]:
            return IdentifiedOutcome(await self._execute_task(task), identity)

        result = await self._memo.run_task(task, [identity], execute_task)
        return result.outcome

    async def _execute_task[R](self, task: Task[R], on_event: EventHandler | None = None) -> TaskOutcome[R]:
        await self._blobs.require_blobs(task.blobs.values())
        if task.board:
            return await self._board_runner.run_task(task, self._run_without_lease)
        async with self._hold_lease(task) as lease:
            return await self._task_runner.run_task(task, lease, on_event=on_event)

    async def _run_without_lease[R](self, task: Task[R], channels: TaskChannels) -> TaskOutcome[R]:
        """A task whose artifacts all run on boards mostly waits, so it reserves no core."""
        return await self._task_runner.run_task(task, self.leases.create_unreserved_lease(), channels)

    def _hold_lease(self, task: Task[Any]) -> contextlib.AbstractAsyncContextManager[Lease]:
        return self.leases.hold_lease(task.resources, purpose=f"{task.kind} {task.label}".strip())

    async def _read_stamp(self, toolchain: Toolchain) -> str | None:
        await self.warm_sandbox(toolchain, is_lightweight=True)
        return self._sandboxes.get_stamp(toolchain)

    async def _forget_toolchain(self, toolchain: Toolchain) -> None:
        self._inspector.forget_toolchain(toolchain)
        await self._sandboxes.forget_toolchain(toolchain)


@contextlib.contextmanager
def _translate_os_errors() -> Iterator[None]:
    """A system call that fails in the host is the machine's fault, not the job's."""
    try:
        yield
    except OSError as error:
        raise InfrastructureError(str(error)) from error
