"""`repro`: assembles a reproducer that needs nothing of tvmci's, and checks it by running it."""

from dataclasses import replace

from tvmci.analysis.pairs import ResultPair
from tvmci.common.text import to_single_line
from tvmci.diagnosis.reproducer_files import render_report, render_requirements, render_script
from tvmci.diagnosis.rerunner import JobRerunner, get_build_task
from tvmci.execution.job_record import JobRecord
from tvmci.execution.job_tasks import describe_pipeline
from tvmci.execution.workload_runner import FinishedJob
from tvmci.model.diagnosis import Diagnosis, OutputFiles, Reproducer
from tvmci.model.result import COMPLETED_STATUSES, Result
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainInfo
from tvmci_worker.protocol.build_tasks import BuildResponse
from tvmci_worker.protocol.diagnosis_tasks import (
    ExportValuesRequest,
    ExportValuesResponse,
    RunReproducerRequest,
)
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import EmptyResponse, Task, TaskOutcome
from tvmci_worker.protocol.toolchain_tasks import PassContextOptions, ResolveRequest

_PROCESS_DEATH_STATUSES = (Status.CRASH, Status.OUT_OF_MEMORY)
_MAX_OUTCOME_LENGTH = 100
_COMPARED_MESSAGE_LENGTH = 40
# The script builds and runs in one process, and its own watchdog must fire before the task's timeout.
_SCRIPT_TIMEOUT_FACTOR = 2
_SCRIPT_TIMEOUT_MARGIN_S = 10
_FAULTHANDLER_TIMEOUT_MARKER = "Timeout ("  # the start of what Python's watchdog prints


async def create_reproducer(
    rerunner: JobRerunner,
    finished: BySide[FinishedJob],
    *,
    toolchains: BySide[ToolchainInfo],
    slower_pair: ResultPair | None,
    diagnosis: Diagnosis,
) -> tuple[Reproducer, OutputFiles]:
    """Generate the files that reproduce the head's failure or, with `slower_pair`, its slowdown.

    Raises `UsageError` if the job runs on a board, or fails before it reaches TVM.
    """
    record = finished.head.record
    result = finished.head.result
    if record.job.target.board and record.artifact_blobs:
        raise UsageError(
            "a reproducer runs on one machine; if the fault is not the board's, use a target without it"
        )
    build_task = get_build_task(record)
    if build_task is None:
        raise UsageError(f"{result.workload} is {result.status} before TVM builds it: {result.message}")

    values = await rerunner.find_values(record)
    blobs = dict(build_task.blobs)
    exported_values = None
    if values.value_blobs:
        export = await _export_values(rerunner, finished.head, build_task, values.value_blobs)
        exported_values = export.response
        blobs.update((f"{name}.npz", digest) for name, digest in export.blobs.items())
    for digest in blobs.values():
        await rerunner.context.executor.fetch_blob(digest)
    script = render_script(
        finished.head,
        exported_values,
        await _resolve_pass_context_options(rerunner, build_task),
        is_timed=slower_pair is not None,
    )

    outcomes = await _run_script_on_each_toolchain(rerunner, finished, script, blobs)
    spec = rerunner.sources.head.spec
    reproducer = Reproducer(
        outcomes={name: _describe_outcome(outcome) for name, outcome in outcomes.items()},
        is_faithful=is_faithful(result, outcomes[result.toolchain]),
        variables=sorted({*spec.env, *spec.pass_env}),
    )
    report = render_report(
        finished.map_values(lambda side: side.result),
        toolchains,
        reference_name=values.name,
        variables=reproducer.variables,
        slower_pair=slower_pair,
        diagnosis=diagnosis,
        script=script,
    )
    texts = {
        "repro.py": script,
        "requirements.txt": render_requirements(toolchains.head, is_onnx=record.tasks.is_onnx),
        "report.md": report,
    }
    return reproducer, OutputFiles(blobs, texts)


def is_faithful(result: Result, script_outcome: TaskOutcome[EmptyResponse]) -> bool:
    """Return whether the script ended as the job of `result` did."""
    failure = script_outcome.failure
    if result.status in COMPLETED_STATUSES:
        return failure is None
    if failure is None:
        return False
    if result.status is Status.MISMATCH:
        return failure.message.startswith(AssertionError.__name__)
    if result.status is Status.TIMEOUT:
        return _FAULTHANDLER_TIMEOUT_MARKER in script_outcome.log
    if result.status in _PROCESS_DEATH_STATUSES:
        return failure.status in _PROCESS_DEATH_STATUSES
    return failure.message[:_COMPARED_MESSAGE_LENGTH] in result.message


async def _export_values(
    rerunner: JobRerunner, finished: FinishedJob, build_task: Task[BuildResponse], value_blobs: dict[str, str]
) -> TaskOutcome[ExportValuesResponse]:
    tasks = finished.record.tasks
    request = ExportValuesRequest(
        workload_kind=tasks.workload.kind,
        data_set_index=finished.result.data_set_index or 0,
        tolerances=tasks.tolerances,
    )
    outcome = await rerunner.run_without_tvm(request, build_task, value_blobs)
    if outcome.failure:
        raise UsageError(f"cannot export the job's inputs and expected values: {outcome.failure.message}")
    return outcome


async def _resolve_pass_context_options(
    rerunner: JobRerunner, build_task: Task[BuildResponse]
) -> PassContextOptions | None:
    """Return None for the defaults. Only TVM can tell an option's dotted name from the keys of its value."""
    pipeline = rerunner.jobs.head.pipeline
    if not pipeline.config and pipeline.opt_level is None:
        return None
    request = ResolveRequest(targets=[], pipelines=[describe_pipeline(pipeline)])
    outcome = await rerunner.run_task(build_task.with_request(request))
    return outcome.response.pipelines[0].options if outcome.response else None


async def _run_script_on_each_toolchain(
    rerunner: JobRerunner, finished: BySide[FinishedJob], script: str, blobs: dict[str, str]
) -> dict[str, TaskOutcome[EmptyResponse]]:
    """Return the outcomes by toolchain. The script has the head's target and pipeline, so a base must too."""
    head_job = finished.head.record.job
    outcomes = {}
    for side in finished:
        job = side.record.job
        last_task = _get_last_task(side.record)
        if last_task is None or job.pipeline != head_job.pipeline or job.target != head_job.target:
            continue
        timeout_s = _SCRIPT_TIMEOUT_FACTOR * last_task.limits.timeout_s + _SCRIPT_TIMEOUT_MARGIN_S
        task = replace(
            last_task.with_request(RunReproducerRequest(script=script)),
            blobs=blobs,
            limits=replace(last_task.limits, timeout_s=timeout_s),
            board=None,
        )
        outcomes[side.result.toolchain] = await rerunner.run_task(task)
    return outcomes


def _get_last_task(record: JobRecord) -> Task[object] | None:
    """Return the task of the furthest stage that the job reached, whose resources the script needs."""
    return record.check.task if record.check else get_build_task(record)


def _describe_outcome(outcome: TaskOutcome[EmptyResponse]) -> str:
    if outcome.failure is None:
        return "passes"
    return to_single_line(f"fails: {outcome.failure.message}", _MAX_OUTCOME_LENGTH)
