"""Runs one stored job again, unchanged or varied. Nothing that it runs is stored as a result."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tvmci.common.text import to_single_line
from tvmci.execution.comparator import Comparator
from tvmci.execution.context import ExecutionContext
from tvmci.execution.job_record import JobRecord, ReferenceOutput
from tvmci.execution.result_assembly import get_status
from tvmci.execution.sampling import DecisionRule
from tvmci.execution.stages import find_reference
from tvmci.execution.workload_runner import FinishedJob, WorkloadJobRunner
from tvmci.model.job import WorkloadJob
from tvmci.model.result import NOT_RUN_STATUSES, Result
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainSource
from tvmci_worker.protocol.build_tasks import BuildResponse
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.resources import ResourceRequest
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import CachePolicy, Task, TaskOutcome, TaskRequest
from tvmci_worker.protocol.toolchain import Toolchain

_UNSTORED_RUN_ID = 0


@dataclass(frozen=True)
class JobRerunner:
    """A job, or the two sides of a comparison, with the source of each side's toolchain.

    The `with_*` methods return a variation. All variations share the toolchains that have been installed.
    """

    context: ExecutionContext
    jobs: BySide[WorkloadJob]
    sources: BySide[ToolchainSource]
    _toolchains_by_name: dict[str, Toolchain] = field(default_factory=dict)

    @property
    def toolchain_names(self) -> list[str]:
        return [source.name for source in self.sources]

    def with_head_only(self) -> JobRerunner:
        """Drop the base, and make the head a job outside any comparison."""
        job = replace(self.jobs.head, side=None, peer_number=None)
        return replace(self, jobs=BySide(head=job), sources=BySide(head=self.sources.head))

    def with_jobs(self, transform: Callable[[WorkloadJob], WorkloadJob]) -> JobRerunner:
        """Apply `transform` to the job of each side."""
        return replace(self, jobs=self.jobs.map_values(transform))

    def with_sources(self, *, base: ToolchainSource, head: ToolchainSource) -> JobRerunner:
        return replace(self, sources=BySide(base=base, head=head))

    async def install_toolchains(self) -> BySide[Toolchain]:
        """Install the toolchain of each side, unless a variation already has."""
        for source in self.sources:
            if source.name not in self._toolchains_by_name:
                toolchain = await self.context.executor.install_toolchain(source.spec.install, source.initial)
                self._toolchains_by_name[source.name] = toolchain
        return self.sources.map_values(lambda source: self._toolchains_by_name[source.name])

    async def run_jobs(
        self, *, threshold: float | None = None, budget_s: float | None = None
    ) -> BySide[FinishedJob]:
        """Build and check each side, reusing cached builds. With a `threshold`, also time them in pairs.

        Raises `InfrastructureError` if a side could not run.
        """

        def adjust_settings(job: WorkloadJob) -> WorkloadJob:
            return replace(
                job, settings=replace(job.settings, use_cache=True, should_measure=bool(threshold))
            )

        rule = DecisionRule(threshold=threshold or 1, measurement_count=1)
        comparator = Comparator(executor=self.context.executor, rule=rule, budget_s=budget_s)
        runner = WorkloadJobRunner(self.context, await self.install_toolchains(), comparator)
        finished = await runner.run_job(_UNSTORED_RUN_ID, self.jobs.map_values(adjust_settings))
        for side in finished:
            result = side.result
            if result.status in NOT_RUN_STATUSES:
                raise InfrastructureError(f"{result.workload} is {result.status}: {result.message}")
        return finished

    async def run_task[R](self, task: Task[R]) -> TaskOutcome[R]:
        """Run `task` with retries. Raises `InfrastructureError` if it cannot run."""
        return await self.context.retry_policy.run_task(self.context.executor, task)

    async def run_without_tvm[R](
        self, request: TaskRequest[R], build_task: Task[BuildResponse], extra_blobs: dict[str, str]
    ) -> TaskOutcome[R]:
        """Run `request` in tvmci's own environment, with the files, limits and labels of `build_task`."""
        task = Task(
            request=request,
            toolchain=None,
            limits=build_task.limits,
            blobs=build_task.blobs | extra_blobs,
            resources=ResourceRequest(labels=build_task.resources.labels),
            cache_policy=CachePolicy.REUSE,
            label=build_task.label,
        )
        return await self.run_task(task)

    async def find_values(self, record: JobRecord) -> ReferenceOutput:
        """Return a job's inputs and expected values, even if its build failed; none if `prepare` did."""
        if record.reference:
            return record.reference
        if record.prepare is None or record.prepare.outcome.failure:
            return ReferenceOutput(value_blobs={})
        return await find_reference(self.context.executor, record.tasks, record.prepare)


def get_build_task(record: JobRecord) -> Task[BuildResponse] | None:
    """Return the task that builds the job, or None if the job failed before it reached TVM.

    Preparing a Python workload already runs TVM's parser, so a failure there counts as a failed build.
    """
    if record.build:
        return record.build.task
    if record.prepare and not record.tasks.is_onnx and get_status(record) is not Status.INVALID:
        return record.tasks.create_build_task(has_static_shapes=False)
    return None


def format_status_line(result: Result, max_length: int = 200) -> str:
    """Format the status of `result` and its message, if it has one, as one line."""
    text = f"{result.status}: {result.message}" if result.message else str(result.status)
    return to_single_line(text, max_length)
