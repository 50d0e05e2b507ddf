"""Drives one stored run: dispatches its jobs to their runners, and stores the results in batches."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from tvmci.execution.context import ExecutionContext
from tvmci.execution.job_runner import JobRunner, ResultCallback
from tvmci.execution.toolchains import get_toolchain_info
from tvmci.model.job import Job, JobKind
from tvmci.model.progress import RunEnded, RunProgressed, RunStarted
from tvmci.model.result import Result
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainInfo
from tvmci_worker.protocol.toolchain import Toolchain

if TYPE_CHECKING:
    from tvmci.store.run_writer import RunWriter

# Adds jobs to a run that is going, with `RunDriver.add_jobs`. The run does not end before it returns.
type JobProducer = Callable[[RunDriver], Awaitable[None]]


class RunDriver:
    """Drives one run from its first job to its last stored result. The caller releases `writer`.

    Every job, planned or added later and of whatever kind, enters through `add_jobs`.
    """

    def __init__(
        self,
        context: ExecutionContext,
        writer: RunWriter,
        toolchains: BySide[Toolchain],
        runners: Mapping[JobKind, JobRunner],
    ) -> None:
        self._context = context
        self._writer = writer
        self._toolchains = toolchains
        self._runners = runners
        self._runner_tasks = asyncio.TaskGroup()
        self._writer_lock = asyncio.Lock()  # the writer is used from one thread at a time
        self._unsaved_results: list[tuple[Job, Result]] = []
        self._has_unsaved_results = asyncio.Event()
        self._jobs_stopped = asyncio.Event()
        self._toolchain_infos: dict[tuple[str, str | None], ToolchainInfo] = {}  # by toolchain and worker
        self._job_count = 0
        self._done_count = 0
        self._finding_count = 0

    @property
    def next_job_number(self) -> int:
        """The number of the next job that is added to the plan."""
        return self._writer.job_count + 1

    async def drive_run(self, jobs: Sequence[BySide[Job]], producer: JobProducer | None = None) -> None:
        """Run `jobs` and all that `producer` adds, and store their results.

        Cancelling this coroutine, or a request to cancel in the database, stops the jobs. The results that
        had finished are stored, and the coroutine returns normally, so that the caller can report them.
        """
        run_id = self._writer.run_id
        self._context.executor.set_run_id(run_id)
        self._context.on_progress(RunStarted(run_id, _count_jobs(jobs)))
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await self._run_and_save(jobs, producer)
                await self._wait_for_database()
        finally:
            self._context.on_progress(RunEnded(run_id))

    async def add_jobs(self, jobs: Sequence[BySide[Job]], on_result: ResultCallback | None = None) -> None:
        """Start `jobs`, and return without waiting for their results.

        Jobs that are numbered from `next_job_number` on are first appended to the stored plan.
        Number them with no `await` between that and this call. `on_result` is called as each item of `jobs`
        finishes.
        """
        async with self._writer_lock:
            stored_count = self._writer.job_count
            new_jobs = [sides for sides in jobs if sides.head.number > stored_count]
            if new_jobs:
                await asyncio.to_thread(self._writer.add_jobs, new_jobs)
        self._job_count += _count_jobs(jobs)

        def accept_results(sides: BySide[Job], results: BySide[Result]) -> None:
            self._unsaved_results.extend(zip(sides, results, strict=True))
            self._has_unsaved_results.set()
            if on_result:
                on_result(sides, results)

        jobs_by_kind: dict[JobKind, list[BySide[Job]]] = defaultdict(list)
        for sides in jobs:
            jobs_by_kind[sides.head.kind].append(sides)
        for kind, jobs_of_kind in jobs_by_kind.items():
            running = self._runners[kind].run_jobs(self._writer.run_id, jobs_of_kind, accept_results)
            self._runner_tasks.create_task(running)

    async def _run_and_save(self, jobs: Sequence[BySide[Job]], producer: JobProducer | None) -> None:
        """Run the jobs and save their results concurrently. An error in either stops both, and is raised."""
        running = asyncio.create_task(self._run_jobs(jobs, producer))
        saving = asyncio.create_task(self._save_until_stopped(running))
        try:
            await asyncio.wait([running, saving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            self._jobs_stopped.set()
            self._has_unsaved_results.set()
            errors = await asyncio.gather(saving, running, return_exceptions=True)
        for error in errors:
            if isinstance(error, Exception):
                raise _get_first_leaf(error)

    async def _run_jobs(self, jobs: Sequence[BySide[Job]], producer: JobProducer | None) -> None:
        async with self._runner_tasks:
            await self.add_jobs(jobs)
            if producer:
                await producer(self)

    async def _save_until_stopped(self, running: asyncio.Task[None]) -> None:
        """Save batches until the jobs have stopped. Cancel `running` if the database asks for that."""
        timeouts = self._context.timeouts
        while self._unsaved_results or not self._jobs_stopped.is_set():
            await _wait_for_event(self._has_unsaved_results, timeouts.heartbeat_interval_s)
            self._has_unsaved_results.clear()
            batch = self._unsaved_results
            self._unsaved_results = []
            should_continue = await self._save_batch(batch)
            self._report_progress(batch)
            if not should_continue:
                running.cancel()
            await _wait_for_event(self._jobs_stopped, timeouts.batch_interval_s)

    async def _save_batch(self, batch: Sequence[tuple[Job, Result]]) -> bool:
        """Save `batch`, which may be empty. Return False if someone has asked to cancel the run."""
        executor = self._context.executor
        for _, result in batch:
            key = (result.toolchain, result.worker)
            if key not in self._toolchain_infos:
                toolchain = self._toolchains[result.side]
                self._toolchain_infos[key] = await get_toolchain_info(executor, toolchain, result.worker)
        async with self._writer_lock:
            return await asyncio.to_thread(
                self._writer.save_results, batch, self._toolchain_infos, executor.workers
            )

    def _report_progress(self, batch: Sequence[tuple[Job, Result]]) -> None:
        self._done_count += len(batch)
        self._finding_count += sum(result.is_finding for _, result in batch)
        event = RunProgressed(
            run_id=self._writer.run_id,
            job_count=self._job_count,
            done_count=self._done_count,
            finding_count=self._finding_count,
        )
        self._context.on_progress(event)

    async def _wait_for_database(self) -> None:
        """If an outage has left results in the spool, retry until they are stored or the timeout expires."""
        clock = self._context.clock
        timeouts = self._context.timeouts
        deadline_s = clock.read_monotonic_s() + timeouts.database_outage_timeout_s
        while self._writer.outage and clock.read_monotonic_s() < deadline_s:
            await asyncio.sleep(timeouts.heartbeat_interval_s)
            await self._save_batch([])


def _count_jobs(jobs: Sequence[BySide[Job]]) -> int:
    return sum(len(sides) for sides in jobs)


def _get_first_leaf(error: Exception) -> Exception:
    """Unwrap the exception groups of nested task groups, so that callers can catch the error by its type."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


async def _wait_for_event(event: asyncio.Event, timeout_s: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
