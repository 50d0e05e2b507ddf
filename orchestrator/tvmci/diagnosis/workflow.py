"""The entry points of `bisect`, `explain`, `reduce` and `repro`, on one machine or on a cluster's head."""

import asyncio
from dataclasses import dataclass, replace
from typing import cast

from tvmci.analysis.pairs import ResultPair
from tvmci.diagnosis.bisection import bisect_comparison, narrow_to_bisected_range
from tvmci.diagnosis.explanation import explain_job
from tvmci.diagnosis.guards import check_reducible, get_bisection_source
from tvmci.diagnosis.reduction import reduce_model
from tvmci.diagnosis.reproducer import create_reproducer
from tvmci.diagnosis.rerunner import JobRerunner
from tvmci.execution.context import ExecutionContext
from tvmci.execution.driver import start_run
from tvmci.execution.workload_runner import FinishedJob
from tvmci.model.comparison import ComparisonKind, Verdict
from tvmci.model.diagnosis import (
    Bisection,
    Diagnosis,
    DiagnosisCommand,
    DiagnosisRequest,
    DiagnosisResponse,
)
from tvmci.model.job import WorkloadJob
from tvmci.model.result import COMPLETED_STATUSES, NOT_RUN_STATUSES, Result, ResultId
from tvmci.model.run import Run
from tvmci.model.side import BySide, Side
from tvmci.model.toolchain import ToolchainSource
from tvmci.planning.run_spec import RunSpec
from tvmci.reports.diagnoses import format_headline
from tvmci.store.database import Database
from tvmci.store.diagnoses import read_diagnosis, save_diagnosis
from tvmci.store.plans import read_planned_jobs
from tvmci.store.results import read_results
from tvmci.store.runs import find_run
from tvmci_worker.protocol.errors import InfrastructureError, UsageError


@dataclass(frozen=True, kw_only=True)
class _Subject:
    """The result to diagnose, as it is stored. A base side appears as a job outside any comparison."""

    run: Run
    rerunner: JobRerunner
    pair: ResultPair | None  # if the result is the head side of a comparison
    diagnosis: Diagnosis  # what earlier commands found


async def run_diagnosis(
    context: ExecutionContext,
    request: DiagnosisRequest,
    sources: BySide[ToolchainSource],
    spec: RunSpec | None,
) -> DiagnosisResponse:
    """Diagnose the result that `request` names or, given the `spec` of one job, run that job first."""
    if request.command is DiagnosisCommand.BISECT:
        get_bisection_source(sources)
    if spec is not None:
        if request.command is DiagnosisCommand.REDUCE:
            check_reducible(entry.workload for entry in spec.entries)
        result_id = await _run_single_job(context, sources, spec)
    elif request.result_id is not None:
        result_id = request.result_id
    else:
        raise ValueError("either `spec` or `request.result_id` is required")
    return await diagnose_result(context, request.command, result_id, sources)


async def diagnose_result(
    context: ExecutionContext,
    command: DiagnosisCommand,
    result_id: ResultId,
    sources: BySide[ToolchainSource],
) -> DiagnosisResponse:
    """Run `command` on a stored result, and add what it finds to the result's stored diagnosis.

    `sources` are those of the result's run. Raises `UsageError` if `command` does not apply to the result,
    and `InfrastructureError` if its job did not run or cannot run again.
    """
    subject = await asyncio.to_thread(_read_subject, context, command, result_id, sources)
    database = context.open_database()
    match command:
        case DiagnosisCommand.BISECT:
            response = await _run_bisect(database, subject)
        case DiagnosisCommand.EXPLAIN:
            response = await _run_explain(subject)
        case DiagnosisCommand.REDUCE:
            response = await _run_reduce(subject)
        case DiagnosisCommand.REPRO:
            response = await _run_repro(subject)
    _save_diagnosis(database, response.diagnosis)
    return response


async def _run_single_job(
    context: ExecutionContext, sources: BySide[ToolchainSource], spec: RunSpec
) -> ResultId:
    """Run the only job of `spec`, and return the id of its result; in a comparison, the head's."""
    run_id = await start_run(context, sources, lambda: spec)
    task = asyncio.current_task()
    if task and task.cancelling():  # `start_run` returns normally after a cancellation
        raise asyncio.CancelledError
    return ResultId(run_id, job_number=len(sources))


def _read_subject(
    context: ExecutionContext,
    command: DiagnosisCommand,
    result_id: ResultId,
    sources: BySide[ToolchainSource],
) -> _Subject:
    database = context.open_database()
    run = find_run(database, str(result_id.run_id))
    result = _read_result(database, run, result_id)
    if result.is_test:
        raise UsageError(f"{result_id} is a pytest test, and `tvmci {command}` is for models")
    if result.status in NOT_RUN_STATUSES:
        raise InfrastructureError(f"{result_id} is {result.status}: {result.message}")
    [planned_jobs] = read_planned_jobs(database, run.id, [result.job_number])
    jobs = cast("BySide[WorkloadJob]", planned_jobs)

    pair = None
    if result.side is Side.HEAD and result.peer_id:
        pair = ResultPair(_read_result(database, run, result.peer_id), result)
        rerunner = JobRerunner(context, jobs, sources)
    else:
        side = result.side
        rerunner = JobRerunner(context, BySide(head=jobs[side]), BySide(head=sources[side])).with_head_only()
        run = replace(run, toolchains=BySide(head=run.toolchains[side]), comparison=None)
    return _Subject(run=run, rerunner=rerunner, pair=pair, diagnosis=read_diagnosis(database, result_id))


def _read_result(database: Database, run: Run, result_id: ResultId) -> Result:
    job_numbers = range(result_id.job_number, result_id.job_number + 1)
    results = list(read_results(database, run, with_details=False, job_numbers=job_numbers))
    if not results:
        raise UsageError(f"there is no result {result_id}, or it has not finished")
    return results[0]


def _save_diagnosis(database: Database, diagnosis: Diagnosis) -> None:
    """This blocks the event loop on purpose: in a thread, the write could outlive a cancellation."""
    save_diagnosis(database, diagnosis, format_headline(diagnosis))


async def _run_bisect(database: Database, subject: _Subject) -> DiagnosisResponse:
    comparison = subject.run.comparison
    if not (subject.pair and comparison and comparison.kind is ComparisonKind.TOOLCHAIN):
        raise UsageError(
            f"{subject.diagnosis.result_id} is not the head side of a comparison of toolchains; "
            "name GOOD BAD PATH"
        )

    def save_progress(bisection: Bisection) -> None:
        _save_diagnosis(database, replace(subject.diagnosis, bisection=bisection))

    bisection = await bisect_comparison(
        subject.rerunner,
        subject.pair,
        toolchains=subject.run.toolchains,
        budget_s=comparison.budget_s,
        earlier=subject.diagnosis.bisection,
        on_progress=save_progress,
    )
    return DiagnosisResponse(replace(subject.diagnosis, bisection=bisection))


async def _run_explain(subject: _Subject) -> DiagnosisResponse:
    explanation = await explain_job(narrow_to_bisected_range(subject.rerunner, subject.diagnosis.bisection))
    return DiagnosisResponse(replace(subject.diagnosis, explanation=explanation))


async def _run_reduce(subject: _Subject) -> DiagnosisResponse:
    check_reducible([subject.rerunner.jobs.head.workload])
    finished = await subject.rerunner.run_jobs()
    _check_fails(finished.head)
    reduced = await reduce_model(subject.rerunner, finished)
    return DiagnosisResponse(replace(subject.diagnosis, reduction=reduced.reduction), reduced.list_files())


async def _run_repro(subject: _Subject) -> DiagnosisResponse:
    finished = await subject.rerunner.run_jobs()
    slower_pair = subject.pair if subject.pair and subject.pair.change.verdict is Verdict.SLOWER else None
    if slower_pair is None:
        _check_fails(finished.head)
    reproducer, files = await create_reproducer(
        subject.rerunner,
        finished,
        toolchains=subject.run.toolchains,
        slower_pair=slower_pair,
        diagnosis=subject.diagnosis,
    )
    return DiagnosisResponse(replace(subject.diagnosis, reproducer=reproducer), files)


def _check_fails(finished: FinishedJob) -> None:
    result = finished.result
    if result.status in COMPLETED_STATUSES:
        raise UsageError(f"{result.workload} does not fail on {result.toolchain}: it is `{result.status}`")
