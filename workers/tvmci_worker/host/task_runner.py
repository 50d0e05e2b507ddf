"""Runs tasks in sandboxes, on a lease that the caller holds, and moves their output files into the cache."""

import asyncio
import os
import shutil
import tempfile
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tvmci_worker.host.blob_provider import BlobProvider
from tvmci_worker.host.leases import Lease
from tvmci_worker.host.redaction import redact_json, redact_secrets
from tvmci_worker.host.sandbox import MalformedMessageError, ReplyToEvent, Sandbox
from tvmci_worker.host.sandbox_pool import SandboxPool, create_sandbox_config
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.json_codec import DecodeError, JsonObject
from tvmci_worker.protocol.messages import BoardSession, RunTaskMessage, SandboxResult
from tvmci_worker.protocol.pair_tasks import BARRIER_PIPE_NAMES, PairOutcome, PairTask
from tvmci_worker.protocol.task import EventHandler, Task, TaskEvent, TaskKind, TaskOutcome
from tvmci_worker.protocol.toolchain import Toolchain

_DISK_FULL_TEXT = "No space left on device"
_MIN_FREE_DISK_BYTES = 8 << 20
_SEARCHED_LOG_LENGTH = 1_000
_PIPE_UNBLOCK_INTERVAL_S = 1


@dataclass(frozen=True)
class TaskChannels:
    """The named pipes through which a task reaches a board, or the other side of its pair."""

    pipe_paths: dict[str, str] = field(default_factory=dict)  # by blob name
    board_sessions: list[BoardSession | None] = field(default_factory=list)


NO_CHANNELS = TaskChannels()


def create_pipe_path(directory: str) -> str:
    """Return a path for a named pipe. Its base name is unique, as a sandbox's inputs share one directory."""
    return f"{directory}/{uuid.uuid4().hex}"


def create_lease_env(lease: Lease) -> dict[str, str]:
    """Return the variables that make TVM use the CPUs and the GPU of `lease`."""
    return {
        "TVM_NUM_THREADS": str(len(lease.cpus)),
        "CUDA_VISIBLE_DEVICES": lease.gpu.uuid if lease.gpu else "",
    }


class TaskRunner:
    """Runs tasks whose blobs are in the cache. Methods raise `InfrastructureError` if there is no outcome."""

    def __init__(self, sandboxes: SandboxPool, blobs: BlobProvider, scratch_directory: Path) -> None:
        self._sandboxes = sandboxes
        self._blobs = blobs
        self._cache = blobs.cache
        self._scratch_directory = scratch_directory

    async def run_task[R](
        self,
        task: Task[R],
        lease: Lease,
        channels: TaskChannels = NO_CHANNELS,
        on_event: EventHandler | None = None,
    ) -> TaskOutcome[R]:
        """Run `task`, and return its outcome with the toolchain's secrets redacted."""
        input_paths = {name: self._cache.get_path(digest) for name, digest in task.blobs.items()}
        input_paths.update(channels.pipe_paths)
        message = _create_message(task, lease, input_paths, channels)
        reply_to_event = _adapt_event_handler(on_event, task.toolchain, lease) if on_event else None
        config = create_sandbox_config(task.toolchain, lease, is_bare=task.kind is TaskKind.PYTEST)
        async with self._sandboxes.borrow_sandbox(
            config, lease.cpus, restart=task.restart_sandbox
        ) as sandbox:
            result = await sandbox.run_task(message, input_paths.values(), reply_to_event)
            if result.response is None:
                await self._rule_out_machine_faults(task, result, sandbox)
            if result.infrastructure_error is None:
                return _redact_outcome(await self._collect_outcome(task, result, sandbox), task.toolchain)
        # The sandbox reported this error in good order, so it has gone back to the pool.
        error_message = f"the {task.kind} task failed: {result.infrastructure_error}"
        raise InfrastructureError(redact_secrets(error_message, task.toolchain))

    async def run_pair(self, pair: PairTask, lease: Lease) -> PairOutcome:
        """Run both sides at the same time on `lease`. They synchronize through two named pipes."""
        with tempfile.TemporaryDirectory(dir=self._scratch_directory) as pipe_directory:
            channels = TaskChannels({name: create_pipe_path(pipe_directory) for name in BARRIER_PIPE_NAMES})
            for path in channels.pipe_paths.values():
                os.mkfifo(path)
            try:
                async with asyncio.TaskGroup() as group:
                    base = group.create_task(self.run_task(pair.base, lease, channels))
                    head = group.create_task(self.run_task(pair.head, lease, channels))
                    await _wait_for_both_sides([base, head], channels)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return PairOutcome(base=base.result(), head=head.result())

    async def _collect_outcome[R](
        self, task: Task[R], result: SandboxResult, sandbox: Sandbox
    ) -> TaskOutcome[R]:
        output_files = {} if result.failure else result.output_files
        output_paths = {name: sandbox.open_output(file_name) for name, file_name in output_files.items()}
        digests = {name: await self._cache.add_file_async(path) for name, path in output_paths.items()}
        try:
            return result.to_outcome(task.request, digests)
        except DecodeError as error:
            raise MalformedMessageError from error

    async def _rule_out_machine_faults(
        self, task: Task[Any], result: SandboxResult, sandbox: Sandbox
    ) -> None:
        """Raise `InfrastructureError` if a full disk or a damaged input may have caused the task to fail."""
        if result.failure and self._is_disk_full(result.failure.message + result.log[-_SEARCHED_LOG_LENGTH:]):
            raise InfrastructureError(f"{_DISK_FULL_TEXT}, at {self._scratch_directory.parent}")
        await self._blobs.verify_task_inputs(
            {digest: sandbox.get_input_path(digest) for digest in task.blobs.values()}
        )

    def _is_disk_full(self, task_output: str) -> bool:
        """LLVM exits without a message when it cannot write, so the free space counts too."""
        if _DISK_FULL_TEXT in task_output:
            return True
        return shutil.disk_usage(self._scratch_directory).free < _MIN_FREE_DISK_BYTES


def _create_message(
    task: Task[Any], lease: Lease, input_paths: dict[str, str], channels: TaskChannels
) -> RunTaskMessage:
    limits = task.limits
    if task.resources.max_cpus:  # the memory limit is for each process: one on each CPU, and their controller
        limits = replace(limits, memory_bytes=limits.memory_bytes * (len(lease.cpus) + 1))
    return RunTaskMessage(
        kind=task.kind,
        request=task.request,
        limits=limits,
        blobs={name: os.path.basename(path) for name, path in input_paths.items()},
        cpus=lease.cpus,
        env=create_lease_env(lease),
        shares_process=task.shares_process,
        is_exclusive=task.resources.exclusive,
        board_sessions=channels.board_sessions,
    )


def _adapt_event_handler(on_event: EventHandler, toolchain: Toolchain | None, lease: Lease) -> ReplyToEvent:
    async def reply_to_event(payload: JsonObject) -> JsonObject:
        event = TaskEvent(redact_json(payload, toolchain), is_preemption_requested=lease.should_yield())
        return await on_event(event)

    return reply_to_event


def _redact_outcome[R](outcome: TaskOutcome[R], toolchain: Toolchain | None) -> TaskOutcome[R]:
    if not (toolchain and toolchain.secrets):
        return outcome
    failure = outcome.failure
    if failure:
        failure = replace(
            failure,
            message=redact_secrets(failure.message, toolchain),
            traceback=redact_secrets(failure.traceback, toolchain),
        )
    return replace(outcome, failure=failure, log=redact_secrets(outcome.log, toolchain))


async def _wait_for_both_sides(sides: list[asyncio.Task[Any]], channels: TaskChannels) -> None:
    """If one side dies before opening the pipes, the other blocks in `open`. Opening them releases it."""
    await asyncio.wait(sides, return_when=asyncio.FIRST_COMPLETED)
    while True:
        _, pending = await asyncio.wait(sides, timeout=_PIPE_UNBLOCK_INTERVAL_S)
        if not pending:
            return
        for path in channels.pipe_paths.values():
            os.close(os.open(path, os.O_RDWR))
