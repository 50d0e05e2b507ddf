"""Starts and resumes runs: installs the toolchains, plans and stores the run, and hands it to a `RunDriver`.

The store and the code that runs jobs are imported late, so that they load while TVM is already starting.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from tvmci.execution.context import ExecutionContext
from tvmci.execution.job_runner import JobRunner
from tvmci.execution.run_driver import RunDriver
from tvmci.execution.toolchains import get_toolchain_infos, have_same_runtime, install_toolchains
from tvmci.model.comparison import ComparisonSpec
from tvmci.model.job import Job, JobKind, TestJob
from tvmci.model.pytest_project import PytestProject, TestHistory
from tvmci.model.run import Run
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainInfo, ToolchainSource
from tvmci.planning.run_spec import RunSpec
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.toolchain import Toolchain

if TYPE_CHECKING:
    from tvmci.execution.comparator import Comparator
    from tvmci.execution.pytest_jobs.runner import PytestJobRunner
    from tvmci.store.database import Database


async def start_run(
    context: ExecutionContext, sources: BySide[ToolchainSource], read_spec: Callable[[], RunSpec]
) -> int:
    """Plan, store and drive a new run, and return its id. `read_spec` may block.

    If this is cancelled after the run has been stored, it stores the finished results and still returns the
    id, so that the caller can report them.

    Raises `UsageError` for invalid files, targets or pipelines, and `InfrastructureError` if a toolchain or
    the database is unusable.
    """
    executor = context.executor
    # TVM takes a second or two to import, so it starts while the files are read and the database opens.
    installation = asyncio.create_task(install_toolchains(executor, sources))
    inspection = asyncio.create_task(_inspect_after_installation(context, installation))
    async with contextlib.AsyncExitStack() as exit_stack:
        try:
            spec = await asyncio.to_thread(read_spec)
            if not installation.done():
                # An install can take an hour, so report an unusable database now.
                await asyncio.to_thread(context.open_database)
            toolchains = await installation
            executor.warm_sandboxes(toolchains.head, spec.job_count)
            pytest_runner = await _start_collecting_tests(context, spec, toolchains, exit_stack)
            database = await asyncio.to_thread(context.open_database)

            from tvmci.execution.resolution import resolve_spec
            from tvmci.planning.plan_builder import build_plan

            toolchain_infos = await inspection
        finally:
            inspection.cancel()  # which cancels the installation too
            await asyncio.gather(installation, inspection, return_exceptions=True)

        resolution = await resolve_spec(context, toolchains, spec)
        tests = await pytest_runner.collect_tests() if pytest_runner else {}
        plan = await asyncio.to_thread(build_plan, spec, resolution, dict(executor.workers), tests)
        del spec  # a large suite's entries would stay in memory for the whole run

        from tvmci.store.run_writer import create_run

        specs = sources.map_values(lambda source: source.spec)
        comparator = await _create_comparator(
            context, toolchains, plan.comparison, _count_workloads(plan.jobs)
        )
        writer = await asyncio.to_thread(
            create_run, database, plan, specs, toolchain_infos, context.stopwatch
        )
        exit_stack.enter_context(writer)
        runners = _create_runners(context, toolchains, comparator, pytest_runner)
        await RunDriver(context, writer, toolchains, runners).drive_run(plan.jobs)
        return writer.run_id


async def resume_run(context: ExecutionContext, sources: BySide[ToolchainSource], run: Run) -> int:
    """Drive the jobs of `run` that have no result or did not run, and return its id.

    Cancellation works as in `start_run`. Raises `UsageError` if a toolchain's TVM has changed since the run
    began, or if another driver holds the run.
    """
    from tvmci.store.run_writer import reopen_run

    toolchains = await install_toolchains(context.executor, sources)
    toolchain_infos = await get_toolchain_infos(context.executor, toolchains)
    if _list_code_digests(toolchain_infos) != _list_code_digests(run.toolchains):
        raise UsageError(f"the toolchain's TVM has changed since run {run.id} began; start a new run")
    database = await asyncio.to_thread(context.open_database)
    comparator = None
    if run.comparison:
        workload_count = await asyncio.to_thread(_count_planned_workloads, database, run)
        comparator = await _create_comparator(context, toolchains, run.comparison, workload_count)

    writer, jobs = await asyncio.to_thread(reopen_run, database, run.id, context.stopwatch)
    test_jobs = [job for sides in jobs for job in sides if isinstance(job, TestJob)]
    async with contextlib.AsyncExitStack() as exit_stack:
        exit_stack.enter_context(writer)
        pytest_runner = None
        if run.project and test_jobs:
            pytest_runner = await _enter_pytest_runner(
                context,
                run.project,
                toolchains,
                exit_stack,
                known_statuses={job.node_id: job.known_status for job in test_jobs if job.known_status},
                selected_node_ids=frozenset(job.node_id for job in test_jobs),
            )
        runners = _create_runners(context, toolchains, comparator, pytest_runner)
        await RunDriver(context, writer, toolchains, runners).drive_run(jobs)
    return run.id


async def _inspect_after_installation(
    context: ExecutionContext, installation: Awaitable[BySide[Toolchain]]
) -> BySide[ToolchainInfo]:
    return await get_toolchain_infos(context.executor, await installation)


async def _start_collecting_tests(
    context: ExecutionContext,
    spec: RunSpec,
    toolchains: BySide[Toolchain],
    exit_stack: contextlib.AsyncExitStack,
) -> PytestJobRunner | None:
    """Start pytest, unless `spec` has no project or selects none of its tests."""
    selected_node_ids = spec.selected_node_ids
    if spec.project is None or selected_node_ids == frozenset():
        return None
    return await _enter_pytest_runner(
        context,
        spec.project,
        toolchains,
        exit_stack,
        known_statuses=spec.known_test_statuses,
        selected_node_ids=selected_node_ids,
    )


async def _enter_pytest_runner(
    context: ExecutionContext,
    project: PytestProject,
    toolchains: BySide[Toolchain],
    exit_stack: contextlib.AsyncExitStack,
    *,
    known_statuses: Mapping[str, Status],
    selected_node_ids: frozenset[str] | None,
) -> PytestJobRunner:
    """Start a runner that `exit_stack` stops. Pytest collects while the tests' histories are read."""
    from tvmci.execution.pytest_jobs.runner import PytestJobRunner

    histories: asyncio.Future[Mapping[str, TestHistory]] = asyncio.Future()
    runner = PytestJobRunner(
        context,
        project,
        toolchains=toolchains,
        known_statuses=known_statuses,
        selected_node_ids=selected_node_ids,
        histories=histories,
    )
    await exit_stack.enter_async_context(runner)
    histories.set_result(await asyncio.to_thread(_read_test_histories, context, project))
    return runner


def _read_test_histories(context: ExecutionContext, project: PytestProject) -> Mapping[str, TestHistory]:
    from tvmci.store.test_histories import read_test_histories

    return read_test_histories(context.open_database(), project.name)


def _create_runners(
    context: ExecutionContext,
    toolchains: BySide[Toolchain],
    comparator: Comparator | None,
    pytest_runner: PytestJobRunner | None,
) -> dict[JobKind, JobRunner]:
    from tvmci.execution.workload_runner import WorkloadJobRunner

    runners: dict[JobKind, JobRunner] = {JobKind.WORKLOAD: WorkloadJobRunner(context, toolchains, comparator)}
    if pytest_runner:
        runners[JobKind.TEST] = pytest_runner
    return runners


async def _create_comparator(
    context: ExecutionContext, toolchains: BySide[Toolchain], spec: ComparisonSpec | None, workload_count: int
) -> Comparator | None:
    """`workload_count` covers the whole plan, so that a resumed run shares its risk as a fresh one does."""
    if spec is None or toolchains.base is None:
        return None

    from tvmci.execution.comparator import Comparator, count_measurements
    from tvmci.execution.sampling import DecisionRule

    return Comparator(
        executor=context.executor,
        rule=DecisionRule(spec.threshold, count_measurements(spec, workload_count)),
        budget_s=spec.budget_s,
        measures_builds=spec.measures_builds,
        has_same_runtime=await have_same_runtime(context.executor, toolchains.base, toolchains.head),
    )


def _count_workloads(jobs: Sequence[BySide[Job]]) -> int:
    """Count the workload jobs, with the two sides of a comparison as one. Tests are never timed."""
    return sum(sides.head.kind is JobKind.WORKLOAD for sides in jobs)


def _count_planned_workloads(database: Database, run: Run) -> int:
    from tvmci.store.plans import read_planned_jobs

    if run.project is None:  # there are no tests, so the plan need not be read
        return run.job_count // len(run.toolchains)
    return _count_workloads(read_planned_jobs(database, run.id, range(1, run.job_count + 1)))


def _list_code_digests(infos: Iterable[ToolchainInfo]) -> list[str]:
    return [info.code_digest for info in infos]
