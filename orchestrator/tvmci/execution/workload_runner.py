"""Runs workload jobs: each through its stages with retries, and many concurrently."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from tvmci.execution.comparator import Comparator
from tvmci.execution.context import ExecutionContext
from tvmci.execution.job_record import JobRecord
from tvmci.execution.job_runner import ResultCallback
from tvmci.execution.job_tasks import TaskFactory
from tvmci.execution.result_assembly import assemble_result
from tvmci.execution.retry import RetryState
from tvmci.execution.stages import check_job, compile_job, measure_job
from tvmci.model.job import Job, WorkloadJob
from tvmci.model.result import Result
from tvmci.model.side import BySide
from tvmci_worker.protocol.errors import BlobMissingError, InfrastructureError
from tvmci_worker.protocol.toolchain import Toolchain

_JOBS_PER_SLOT = 2  # enough to keep a task waiting for each slot; more would delay the first results


@dataclass(frozen=True, slots=True)
class FinishedJob:
    """A job's result, and the record of its last attempt."""

    record: JobRecord
    result: Result


class _QueueKey(NamedTuple):
    """Equal for jobs that the same workers can run."""

    run_target: str | None  # None if the job only builds
    thread_count: int
    worker_memory_bytes: int
    worker_labels: tuple[str, ...]


class WorkloadJobRunner:
    """The `JobRunner` for workload jobs. `comparator` is required for jobs that have two sides.

    Jobs are queued by what they need of a worker. Each queue has its own concurrency limit, so that jobs
    which wait for a scarce worker do not block the others.
    """

    def __init__(
        self, context: ExecutionContext, toolchains: BySide[Toolchain], comparator: Comparator | None = None
    ) -> None:
        self._context = context
        self._toolchains = toolchains
        self._comparator = comparator
        self._limiters: dict[_QueueKey, _ConcurrencyLimiter] = defaultdict(self._create_limiter)

    async def run_jobs(self, run_id: int, jobs: Sequence[BySide[Job]], on_result: ResultCallback) -> None:
        queues: dict[_QueueKey, list[BySide[WorkloadJob]]] = defaultdict(list)
        for sides in cast("Sequence[BySide[WorkloadJob]]", jobs):  # the driver dispatches by kind
            queues[_get_queue_key(sides.head)].append(sides)

        async def run_and_report(sides: BySide[WorkloadJob]) -> None:
            finished = await self.run_job(run_id, sides)
            on_result(cast("BySide[Job]", sides), finished.map_values(lambda side: side.result))

        async def start_queued_jobs(queue: list[BySide[WorkloadJob]], limiter: _ConcurrencyLimiter) -> None:
            for sides in queue:
                await limiter.acquire_slot()
                task_group.create_task(run_and_report(sides)).add_done_callback(
                    lambda _: limiter.release_slot()
                )

        async with asyncio.TaskGroup() as task_group:
            for key, queue in queues.items():
                task_group.create_task(start_queued_jobs(queue, self._limiters[key]))

    async def run_job(self, run_id: int, jobs: BySide[WorkloadJob]) -> BySide[FinishedJob]:
        """Run one job, or both sides of a comparison. If every attempt fails, the results are `lost`.

        Each attempt starts from the first stage, and gets what earlier attempts built from the cache.
        """
        retry_policy = self._context.retry_policy
        records: BySide[JobRecord]
        attempt_count = 0

        async def run_attempt(state: RetryState) -> None:
            nonlocal records, attempt_count
            attempt_count = state.attempt_number
            async for progress in self._run_stages(jobs, state):
                records = progress

        loss_message = None
        try:
            await retry_policy.run_with_retries(run_attempt)
        except InfrastructureError as error:
            loss_message = _describe_changed_file(error, jobs) or retry_policy.describe_failure(
                error, attempt_count
            )

        def finish_job(record: JobRecord) -> FinishedJob:
            result = assemble_result(
                record, run_id=run_id, attempt_count=attempt_count, loss_message=loss_message
            )
            return FinishedJob(record, result)

        return records.map_values(finish_job)

    async def _run_stages(
        self, jobs: BySide[WorkloadJob], state: RetryState
    ) -> AsyncIterator[BySide[JobRecord]]:
        """Yield the records at the start and after each step, so that a lost job keeps what it had done."""
        executor = self._context.executor
        factories = [
            TaskFactory(job, toolchain, state.failed_workers)
            for job, toolchain in zip(jobs, self._toolchains, strict=True)
        ]
        yield BySide.from_sequence([JobRecord(tasks=tasks) for tasks in factories])

        if len(factories) == 1:
            record = await compile_job(executor, factories[0])
            yield BySide(head=record)
            record = await check_job(executor, record)
            yield BySide(head=record)
            yield BySide(head=await measure_job(executor, record))
            return

        if self._comparator is None:
            raise ValueError("a job with two sides requires a comparator")
        base, head = await self._compile_concurrently(factories)
        yield BySide(base=base, head=head)
        base = await check_job(executor, base)
        head = await check_job(executor, head, base)
        yield BySide(base=base, head=head)
        yield await self._comparator.compare_jobs(base, head)

    async def _compile_concurrently(self, factories: Sequence[TaskFactory]) -> list[JobRecord]:
        """Compile all sides. If one raises, the others still finish, so that a retry finds them cached."""
        compilations = (compile_job(self._context.executor, tasks) for tasks in factories)
        records = []
        for record_or_error in await asyncio.gather(*compilations, return_exceptions=True):
            if isinstance(record_or_error, BaseException):
                raise record_or_error
            records.append(record_or_error)
        return records

    def _create_limiter(self) -> _ConcurrencyLimiter:
        return _ConcurrencyLimiter(
            get_limit=lambda: _JOBS_PER_SLOT * self._context.executor.slot_count,
            poll_interval_s=self._context.timeouts.heartbeat_interval_s,
        )


class _ConcurrencyLimiter:
    """A semaphore whose limit can change, as it does when workers join. It always admits at least one."""

    def __init__(self, *, get_limit: Callable[[], int], poll_interval_s: float) -> None:
        self._get_limit = get_limit
        self._poll_interval_s = poll_interval_s
        self._holder_count = 0
        self._released = asyncio.Event()

    async def acquire_slot(self) -> None:
        while self._holder_count >= max(self._get_limit(), 1):
            self._released.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._poll_interval_s):
                    await self._released.wait()
        self._holder_count += 1

    def release_slot(self) -> None:
        self._holder_count -= 1
        self._released.set()


def _get_queue_key(job: WorkloadJob) -> _QueueKey:
    return _QueueKey(
        run_target=None if job.target.is_build_only else job.target.text,
        thread_count=job.settings.thread_count,
        worker_memory_bytes=job.settings.worker_memory_bytes,
        worker_labels=job.settings.worker_labels,
    )


def _describe_changed_file(error: InfrastructureError, jobs: BySide[WorkloadJob]) -> str | None:
    """If `error` is about a blob that was one of the user's files, say that the file has changed."""
    if not isinstance(error, BlobMissingError):
        return None
    for job in jobs:
        for owner in (job.workload, job.pipeline):
            for name, path in owner.paths.items():
                if owner.digests[name] == error.digest:
                    return f"{path} changed after the run was planned; start a new run"
    return None
