"""Memoizes cacheable tasks, so that each runs once however many jobs and runs ask for it.

An *identity* is a digest of everything outside a task that can change its outcome, such as its toolchain.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.protocol.json_codec import DecodeError, compute_fingerprint, encode_line
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import CachePolicy, Task, TaskOutcome, decode_outcome

# Success, and the failures that the same task would repeat. A crash or an exceeded limit may be chance.
_DETERMINISTIC_STATUSES = (None, Status.UNSUPPORTED, Status.ERROR, Status.INVALID)
_TASK_KEY_LENGTH = 40
_IDENTITY_KEY_LENGTH = 32


@dataclass(frozen=True)
class IdentifiedOutcome[R]:
    """An outcome, with the identity of the environment that produced it."""

    outcome: TaskOutcome[R]
    identity: str


class TaskMemo:
    """Stores outcomes in `cache`, and makes a task wait while an equal one is running."""

    def __init__(self, cache: BlobCache) -> None:
        self._cache = cache
        # Each future's result is the identity under which the outcome was stored, or None if it was not.
        self._running_tasks: dict[tuple[str, ...], asyncio.Future[str | None]] = {}

    async def run_task[R](
        self, task: Task[R], identities: Sequence[str], execute: Callable[[], Awaitable[IdentifiedOutcome[R]]]
    ) -> IdentifiedOutcome[R]:
        """Return a stored outcome of `task` under any of `identities`; or call `execute`, and store that.

        Under `CachePolicy.REFRESH`, only the outcome of an equal task that was running meanwhile is reused.
        """
        task_key = compute_fingerprint(task.kind, task.request, task.blobs)[:_TASK_KEY_LENGTH]
        running_key = (task_key, *identities)
        refreshed_identity = None
        while running_key in self._running_tasks:
            refreshed_identity = await asyncio.shield(self._running_tasks[running_key])
        if task.cache_policy is not CachePolicy.REUSE:
            identities = [] if refreshed_identity is None else [refreshed_identity]
        for identity in identities:
            if outcome := self._load_outcome(task, _join_key(task_key, identity)):
                return IdentifiedOutcome(outcome, identity)

        completion: asyncio.Future[str | None] = asyncio.Future()
        self._running_tasks[running_key] = completion
        stored_identity = None
        try:
            result = await execute()
            if result.outcome.status in _DETERMINISTIC_STATUSES and result.outcome.is_reusable:
                stored_outcome = replace(result.outcome, is_cached=True)
                self._cache.write_outcome(_join_key(task_key, result.identity), encode_line(stored_outcome))
                stored_identity = result.identity
            return result
        finally:
            del self._running_tasks[running_key]
            completion.set_result(stored_identity)

    def _load_outcome[R](self, task: Task[R], key: str) -> TaskOutcome[R] | None:
        """Return the outcome under `key`, unless any of its blobs has been evicted."""
        content = self._cache.read_outcome(key)
        if content is None:
            return None
        try:
            outcome = decode_outcome(task.request, content)
        except DecodeError:  # another version of tvmci wrote it
            return None
        return outcome if all(map(self._cache.touch_blob, outcome.blobs.values())) else None


def _join_key(task_key: str, identity: str) -> str:
    return task_key + identity[:_IDENTITY_KEY_LENGTH]
