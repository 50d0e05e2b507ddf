"""The operations that drivers call on a cluster's worker: running tasks, and managing toolchains.

A worker downloads the blobs that it lacks from the head, and uploads its large outputs there.
"""

import asyncio
import contextlib
import importlib.metadata
import os
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.host.host import Host
from tvmci_worker.host.leases import LEASE_OWNER
from tvmci_worker.host.toolchains.archives import copy_atomically, create_archive
from tvmci_worker.host.toolchains.manifest import ToolchainOrigin
from tvmci_worker.node.head_connection import (
    MAX_SMALL_BLOB_BYTES,
    BlobStoreName,
    HeadConnection,
    HeadError,
    retry_while_unreachable,
)
from tvmci_worker.node.health import HealthMonitor
from tvmci_worker.node.timeouts import ClusterTimeouts
from tvmci_worker.protocol.errors import BlobMissingError, InfrastructureError
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.pair_tasks import PairOutcome, PairTask
from tvmci_worker.protocol.task import EventHandler, Task, TaskEvent, TaskOutcome
from tvmci_worker.protocol.toolchain import (
    TOOL_VARIABLES,
    UPLOADED_WHEEL_PATTERN,
    InstallSpec,
    Toolchain,
    ToolchainInspection,
)

# Creates a host, given the function with which it fetches a missing blob.
type HostFactory = Callable[[Callable[[BlobCache, str], Awaitable[None]]], Host]


@dataclass(frozen=True, kw_only=True)
class WorkerToolchain:
    """A toolchain as it is installed on one worker.

    Attributes:
        origin: What another worker needs to adopt a copy.
        identity: Equal on workers whose tasks give equal outcomes. It is part of the cache key.
    """

    toolchain: Toolchain
    origin: ToolchainOrigin
    identity: str
    inspection: ToolchainInspection


@dataclass(frozen=True)
class CompletedTask[Response]:
    """A task's outcome, with the contents of its small output blobs. The head has the large ones."""

    outcome: TaskOutcome[Response]
    small_blobs: list[bytes]


class ArchiveRequiredError(Exception):
    """The worker cannot adopt a toolchain without an archive of it."""


class _EventStream:
    """Queues a running task's events until its driver asks for them, and the driver's replies."""

    def __init__(self) -> None:
        self.call = asyncio.current_task()
        self.events = asyncio.Queue[TaskEvent | None]()  # None ends the stream
        self.replies = asyncio.Queue[JsonObject]()

    async def handle_event(self, event: TaskEvent) -> JsonObject:
        self.events.put_nowait(event)
        return await self.replies.get()


class Worker:
    """Wraps the node's host, which all drivers share. `LEASE_OWNER` is the calling driver's session."""

    def __init__(
        self, create_host: HostFactory, head: HeadConnection, health: HealthMonitor, timeouts: ClusterTimeouts
    ) -> None:
        self._head = head
        self._health = health
        self._timeouts = timeouts
        self.host = create_host(self._download_blob)
        self._archive_digests: dict[str, str] = {}  # by a toolchain's image or interpreter
        self._streams: dict[str, _EventStream] = {}
        self._commits_by_session: dict[str, set[str]] = defaultdict(set)
        self._commits_to_remove: set[str] = set()
        self._running_install_count = 0
        self._removal_lock = asyncio.Lock()

    def release_session(self, session_id: str) -> None:
        """Allow the removal of the toolchains that a driver used, now that it has left."""
        self._commits_by_session.pop(session_id, None)

    async def run_task[R](self, task: Task[R], on_event: EventHandler | None = None) -> CompletedTask[R]:
        """Run `task`, and upload its large outputs, so that they outlive this worker."""
        with self._record_health(task.label):
            outcome = await self.host.run_task(task, on_event)
            small_blobs = await self._publish_blobs(outcome.blobs.values())
        return CompletedTask(outcome, small_blobs)

    async def run_pair(self, pair: PairTask) -> PairOutcome:
        """Run a paired measurement, which has no output blobs."""
        with self._record_health(pair.base.label):
            return await self.host.run_pair(pair)

    async def stream_task[R](self, task: Task[R], stream_id: str) -> CompletedTask[R]:
        """Run a task that sends events. Meanwhile the driver calls `receive_event` with `stream_id`."""
        stream = _EventStream()
        self._streams[stream_id] = stream
        try:
            return await self.run_task(task, stream.handle_event)
        finally:
            del self._streams[stream_id]
            stream.events.put_nowait(None)

    async def receive_event(self, stream_id: str, reply: JsonObject | None) -> TaskEvent | None:
        """Deliver the `reply` to the previous event, and return the next event, or None if the task ends."""
        stream = self._streams.get(stream_id)
        if not stream:
            return None
        if reply is not None:
            stream.replies.put_nowait(reply)
        return await stream.events.get()

    async def cancel_stream(self, stream_id: str) -> None:
        """Cancel a call of `stream_task`, if it is still running."""
        stream = self._streams.get(stream_id)
        if stream and stream.call:
            stream.call.cancel()

    async def install_toolchain(self, spec: InstallSpec, initial: Toolchain) -> WorkerToolchain:
        """Install a toolchain from its package index, repository, image or uploaded wheels."""
        if spec.name == "current" and spec.isolation == "process" and _is_own_release(spec):
            spec = InstallSpec(name=spec.name, kind="python", source=sys.executable)
        spec = replace(
            spec,
            source=await self._resolve_uploaded_wheel(spec.source),
            packages=[await self._resolve_uploaded_wheel(package) for package in spec.packages],
        )
        if spec.isolation == "process":
            initial = _add_tool_variables(initial)
        async with self._exclude_removals():
            toolchain = await self.host.install_toolchain(spec, initial)
            return await self._register_toolchain(toolchain)

    async def adopt_toolchain(
        self, origin: ToolchainOrigin, initial: Toolchain, archive_digest: str | None
    ) -> WorkerToolchain:
        """Get a copy of a toolchain that another worker installed.

        Raises:
            ArchiveRequiredError: This worker has no copy yet, and `archive_digest` is None.
        """

        async def fetch_archive() -> str:
            if archive_digest is None:
                raise ArchiveRequiredError
            return await self.host.require_blob(archive_digest)

        if not origin.image:
            initial = _add_tool_variables(initial)
        try:
            async with self._exclude_removals():
                toolchain = await self.host.toolchain_store.adopt_toolchain(origin, initial, fetch_archive)
                return await self._register_toolchain(toolchain)
        except OSError as error:
            # The toolchain works on another worker, so this machine is at fault.
            self._health.start_quarantine(str(error))
            raise

    async def publish_toolchain(self, toolchain: Toolchain) -> str:
        """Upload an archive of `toolchain` to the head, and return its digest."""
        key = toolchain.image or toolchain.python
        digest = self._archive_digests.get(key)
        if not digest or not self.host.cache.touch_blob(digest):
            digest = await create_archive(toolchain, self.host.cache)
            self._archive_digests[key] = digest
        await self._upload_blobs({digest: self.host.cache.get_path(digest)})
        return digest

    async def remove_toolchains(self, commits: Collection[str]) -> None:
        """Remove the toolchains that were built from `commits`.

        The removal is deferred while an install is running, whose commit may not be known yet. A toolchain
        that another driver uses stays until a removal or an install after that driver has left.
        """
        self._commits_by_session[LEASE_OWNER.get()].difference_update(commits)
        self._commits_to_remove.update(commits)
        await self._remove_unused_toolchains()

    async def _remove_unused_toolchains(self) -> None:
        async with self._removal_lock:
            unused_commits = self._commits_to_remove.difference(*self._commits_by_session.values())
            if unused_commits and self._running_install_count == 0:
                self._commits_to_remove -= unused_commits
                await self.host.remove_toolchains(unused_commits)

    @contextlib.asynccontextmanager
    async def _exclude_removals(self) -> AsyncIterator[None]:
        """Wait for a running removal, and defer new ones to the end of the block."""
        async with self._removal_lock:
            self._running_install_count += 1
        try:
            yield
        finally:
            self._running_install_count -= 1
        with contextlib.suppress(InfrastructureError, OSError):  # it was another driver's request
            await self._remove_unused_toolchains()

    @contextlib.contextmanager
    def _record_health(self, workload: str) -> Iterator[None]:
        """Tell the health monitor whether the block raises an error that is this machine's."""
        try:
            yield
        except BlobMissingError, HeadError:
            raise
        except (InfrastructureError, OSError) as error:
            self._health.record_failure(workload, str(error))
            raise
        self._health.record_success()

    async def _publish_blobs(self, digests: Iterable[str]) -> list[bytes]:
        """Upload the large blobs among `digests`, and return the contents of the small ones."""
        large_paths = {}
        small_blobs = []
        for digest in dict.fromkeys(digests):
            path = self.host.cache.get_path(digest)
            if os.path.getsize(path) > MAX_SMALL_BLOB_BYTES:
                large_paths[digest] = path
            else:
                small_blobs.append(Path(path).read_bytes())
        if large_paths:
            await self._upload_blobs(large_paths)
        return small_blobs

    async def _upload_blobs(self, paths_by_digest: dict[str, str]) -> None:
        def upload_missing_blobs() -> None:
            missing_paths = self._head.find_missing_blobs(BlobStoreName.OUTPUTS, paths_by_digest)
            self._head.upload_blobs(BlobStoreName.OUTPUTS, missing_paths)

        await self._call_head(upload_missing_blobs)

    async def _download_blob(self, cache: BlobCache, digest: str) -> None:
        def download_into_cache() -> None:
            with self._head.stream_blob(digest) as chunks:
                cache.add_chunks(chunks)

        await self._call_head(download_into_cache)

    async def _call_head(self, send_requests: Callable[[], None]) -> None:
        await asyncio.to_thread(retry_while_unreachable, send_requests, self._timeouts.head_retry_timeout_s)

    async def _register_toolchain(self, toolchain: Toolchain) -> WorkerToolchain:
        """Mark `toolchain` as used by the calling driver, and describe it."""
        if toolchain.commit:
            self._commits_by_session[LEASE_OWNER.get()].add(toolchain.commit)
        await self.host.refresh_toolchain(toolchain)
        inspection = await self.host.inspect_toolchain(toolchain)
        return WorkerToolchain(
            toolchain=toolchain,
            origin=self.host.toolchain_store.get_origin(toolchain),
            identity=await self.host.get_identity(toolchain),
            inspection=inspection,
        )

    async def _resolve_uploaded_wheel(self, requirement: str) -> str:
        """Return a local path if `requirement` names an uploaded wheel, or else `requirement` itself.

        The path ends in the wheel's original file name, from which installers read its version and tags.
        """
        match = UPLOADED_WHEEL_PATTERN.fullmatch(requirement)
        if not match:
            return requirement
        digest, file_name = match.groups()
        path = self.host.toolchain_store.get_shipped_wheel_path(digest, file_name)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            await asyncio.to_thread(copy_atomically, await self.host.require_blob(digest), path)
        return str(path)


def _is_own_release(spec: InstallSpec) -> bool:
    """Return whether tvmci's own environment has exactly the TVM and FFI that `spec` pins."""
    tvm_distribution = importlib.metadata.distribution("apache-tvm")
    if tvm_distribution.read_text("direct_url.json"):  # it was not installed from an index
        return False
    ffi_requirement = f"apache-tvm-ffi=={importlib.metadata.version('apache-tvm-ffi')}"
    return spec.source == tvm_distribution.version and spec.packages == [ffi_requirement]


def _add_tool_variables(initial: Toolchain) -> Toolchain:
    """Add this machine's `TOOL_VARIABLES` to the environment of `initial`, whose own values win."""
    tool_variables = {name: os.environ[name] for name in TOOL_VARIABLES if os.environ.get(name)}
    return replace(initial, env=tool_variables | initial.env)
