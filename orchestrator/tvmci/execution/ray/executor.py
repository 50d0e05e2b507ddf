"""Implements `Executor` on the workers of a Ray cluster. The head's caches serve them all."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tvmci.execution.placement import PlacementMismatch, check_workers
from tvmci.execution.ray.fleet import ActorFinder, Fleet, Member, read_loop_time_s
from tvmci.execution.ray.scheduler import Requirements, TaskScheduler
from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.host.task_memo import IdentifiedOutcome, TaskMemo
from tvmci_worker.node.actor import find_actors
from tvmci_worker.node.head_connection import MAX_SMALL_BLOB_BYTES
from tvmci_worker.node.timeouts import ClusterTimeouts
from tvmci_worker.node.worker import CompletedTask
from tvmci_worker.protocol.errors import BlobMissingError, InfrastructureError, UnschedulableError
from tvmci_worker.protocol.pair_tasks import PairOutcome, PairTask
from tvmci_worker.protocol.resources import Inventory, ResourceRequest
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import CachePolicy, EventHandler, Task, TaskOutcome, make_failed_outcome
from tvmci_worker.protocol.toolchain import InstallSpec, Toolchain, ToolchainInspection

_MAX_INLINE_BLOB_COUNT = 8  # that are sent with one task
_MAX_TRACKED_BLOB_COUNT = 20_000  # for each worker


@dataclass(frozen=True, kw_only=True)
class RayExecutorOptions:
    """The limits of one driver.

    Attributes:
        worker_wait_timeout_s: How long a task waits after all its matching workers have left.
        max_task_count: Limits the driver's tasks over the whole cluster.
        rejoin_wait_s: For this long, workers may still be returning to a head that has restarted.
    """

    timeouts: ClusterTimeouts
    worker_wait_timeout_s: float
    max_task_count: int | None = None
    rejoin_wait_s: float = 0


class RayExecutor:
    """An async context manager, whose entry waits for a first worker. `Executor` documents the methods.

    `outputs` and `uploads` are the head's blob caches. `outputs` also caches the outcomes of all workers.
    """

    def __init__(
        self,
        outputs: BlobCache,
        uploads: BlobCache,
        options: RayExecutorOptions,
        find_actors: ActorFinder = find_actors,
    ) -> None:
        self._outputs = outputs
        self._caches = (outputs, uploads)
        self._memo = TaskMemo(outputs)
        self._fleet = Fleet(find_actors, options.timeouts)
        self._scheduler = TaskScheduler(self._fleet, options.worker_wait_timeout_s, options.max_task_count)
        self._rejoin_deadline_s = read_loop_time_s() + options.rejoin_wait_s

    async def __aenter__(self) -> Self:
        try:
            await self._fleet.connect_workers()
        except BaseException:
            await self._fleet.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._fleet.close()

    @property
    def workers(self) -> Mapping[str, Inventory]:
        return self._fleet.inventories

    @property
    def slot_count(self) -> int:
        return self._scheduler.slot_count

    def set_run_id(self, run_id: int) -> None:
        self._fleet.set_run_id(run_id)

    def warm_sandboxes(self, toolchain: Toolchain, job_count: int) -> None:
        """Do nothing: workers keep their sandboxes from run to run."""

    def register_blob(self, digest: str, path: str) -> None:
        """Do nothing: the client uploads its files before it submits a request."""

    async def fetch_blob(self, digest: str) -> str:
        for cache in self._caches:
            if cache.touch_blob(digest):
                return cache.get_path(digest)
        raise BlobMissingError(digest)

    async def get_mismatch_reason(self, resources: ResourceRequest) -> PlacementMismatch | None:
        while True:
            mismatch = check_workers(resources, self.workers.values())
            if not mismatch or read_loop_time_s() >= self._rejoin_deadline_s:
                return mismatch
            await self._fleet.wait_for_change()

    async def install_toolchain(self, spec: InstallSpec, initial: Toolchain) -> Toolchain:
        return await self._fleet.install_toolchain(spec, initial)

    async def inspect_toolchain(self, toolchain: Toolchain, worker: str | None = None) -> ToolchainInspection:
        inspections = self._fleet.inspections
        return inspections.get((toolchain.name, worker)) or inspections[toolchain.name, None]

    async def remove_toolchains(self, commits: Collection[str]) -> None:
        """Remove them from every connected worker, except where another driver is using one."""
        if commits:
            await self._fleet.remove_toolchains(commits)

    async def list_eligible_workers(self, task: Task[Any]) -> dict[str, int]:
        if mismatch := await self.get_mismatch_reason(task.resources):
            raise UnschedulableError(mismatch.message)
        requirements = Requirements.from_tasks([self._set_default_arch(task)])
        links = [member.link for member in await self._scheduler.wait_for_eligible_members(requirements)]
        links.sort(key=lambda link: link.other_call_count / link.slot_count)
        return {link.name: link.slot_count for link in links}

    async def run_task[R](self, task: Task[R], on_event: EventHandler | None = None) -> TaskOutcome[R]:
        task = self._set_default_arch(task)
        try:
            if task.cache_policy is CachePolicy.NEVER:
                dispatched = await self._dispatch_task(task, on_event)
                return dispatched.outcome
            return await self._run_cached_task(task)
        except UnschedulableError as error:
            return make_failed_outcome(Status.UNSCHEDULABLE, str(error))
        except OSError as error:
            raise InfrastructureError(f"on the head: {error}") from error

    async def run_pair(self, task: PairTask) -> PairOutcome:
        pair = PairTask(base=self._set_default_arch(task.base), head=self._set_default_arch(task.head))
        try:
            return await self._dispatch_pair(pair)
        except UnschedulableError as error:
            return PairOutcome.from_shared_failure(make_failed_outcome(Status.UNSCHEDULABLE, str(error)))
        except OSError as error:
            raise InfrastructureError(f"on the head: {error}") from error

    def _set_default_arch[R](self, task: Task[R]) -> Task[R]:
        """A target without a triple is for the architecture of the worker that validated it."""
        if task.resources.arch or not task.toolchain:
            return task
        arch = self._fleet.get_first_arch(task.toolchain.name)
        return replace(task, resources=replace(task.resources, arch=arch))

    async def _run_cached_task[R](self, task: Task[R]) -> TaskOutcome[R]:
        """Reuse the outcome of any worker that has the identity of an eligible one, or else run `task`."""
        members = await self._scheduler.wait_for_eligible_members(Requirements.from_tasks([task]))
        names_by_identity = {_get_identity(member, task): member.link.name for member in members}
        identified = await self._memo.run_task(
            task, list(names_by_identity), lambda: self._dispatch_task(task)
        )
        outcome = identified.outcome
        if outcome.is_cached and outcome.worker not in self.workers:  # the worker that ran it has left
            return replace(outcome, worker=names_by_identity[identified.identity])
        return outcome

    async def _dispatch_task[R](
        self, task: Task[R], on_event: EventHandler | None = None
    ) -> IdentifiedOutcome[R]:
        """Run `task` on a worker. If that turns out to lack a compiler, try those that have not tried."""
        while True:
            async with self._scheduler.reserve_member([task]) as member:
                link = member.link
                blobs = self._read_inline_blobs(task, member)
                worker_task = _adapt_to_member(task, member)
                completed: CompletedTask[R]
                if on_event:
                    completed = await link.stream_task(worker_task, on_event, blobs)
                else:
                    completed = await link.call_worker("run_task", worker_task, blobs=blobs)
            for blob in completed.small_blobs:
                self._outputs.add_bytes(blob)
            outcome = replace(completed.outcome, worker=link.name)
            member.blob_digests.update(outcome.blobs.values())
            if not _should_try_another_worker(task, [outcome], link.name):
                return IdentifiedOutcome(outcome, _get_identity(member, task))
            task = _avoid_worker(task, link.name)

    async def _dispatch_pair(self, pair: PairTask) -> PairOutcome:
        """Like `_dispatch_task`, for the two tasks of `pair` on one worker."""
        while True:
            async with self._scheduler.reserve_member(pair.sides) as member:
                link = member.link
                blobs = [blob for task in pair.sides for blob in self._read_inline_blobs(task, member)]
                worker_pair = PairTask(
                    base=_adapt_to_member(pair.base, member), head=_adapt_to_member(pair.head, member)
                )
                outcome: PairOutcome = await link.call_worker("run_pair", worker_pair, blobs=blobs)
            if not _should_try_another_worker(pair.base, outcome.sides, link.name):
                return outcome.with_worker(link.name)
            pair = PairTask(
                base=_avoid_worker(pair.base, link.name), head=_avoid_worker(pair.head, link.name)
            )

    def _read_inline_blobs(self, task: Task[Any], member: Member) -> list[bytes]:
        """Return a few small blobs of `task` that `member` may lack. It downloads the others itself."""
        if len(member.blob_digests) > _MAX_TRACKED_BLOB_COUNT:
            member.blob_digests.clear()
        new_digests = list(set(task.blobs.values()) - member.blob_digests)[:_MAX_INLINE_BLOB_COUNT]
        member.blob_digests.update(new_digests)
        contents = map(self._read_small_blob, new_digests)
        return [content for content in contents if content is not None]

    def _read_small_blob(self, digest: str) -> bytes | None:
        """Return None if the blob is large, or is not on the head."""
        for cache in self._caches:
            path = cache.get_path(digest)
            try:
                return Path(path).read_bytes() if os.path.getsize(path) <= MAX_SMALL_BLOB_BYTES else None
            except FileNotFoundError:
                continue
        return None


def _adapt_to_member[R](task: Task[R], member: Member) -> Task[R]:
    """Use the worker's own copy of the toolchain, and leave caching to the head."""
    toolchain = member.toolchains[task.toolchain.name].toolchain if task.toolchain else None
    return replace(task, toolchain=toolchain, cache_policy=CachePolicy.NEVER)


def _get_identity(member: Member, task: Task[Any]) -> str:
    if task.toolchain:
        return member.toolchains[task.toolchain.name].identity
    return member.link.session.identity


def _should_try_another_worker(task: Task[Any], outcomes: Sequence[TaskOutcome[Any]], worker: str) -> bool:
    """A task returns to a worker that it avoids only after every eligible worker has tried it."""
    is_unschedulable = any(outcome.status is Status.UNSCHEDULABLE for outcome in outcomes)
    return is_unschedulable and worker not in task.resources.avoided_workers


def _avoid_worker[R](task: Task[R], worker: str) -> Task[R]:
    avoided_workers = [*task.resources.avoided_workers, worker]
    return replace(task, resources=replace(task.resources, avoided_workers=avoided_workers))
