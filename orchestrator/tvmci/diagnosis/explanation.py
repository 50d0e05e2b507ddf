"""`explain`: runs a job again, and chooses how to find the operator, pass and kernel behind its outcome."""

from dataclasses import replace

from tvmci.analysis.pairs import ResultPair
from tvmci.common.text import to_single_line
from tvmci.diagnosis.guards import is_reducible
from tvmci.diagnosis.mismatch_attribution import attribute_mismatch
from tvmci.diagnosis.profiling import explain_costs, explain_slowdown
from tvmci.diagnosis.reduction import reduce_model
from tvmci.diagnosis.rerunner import JobRerunner, format_status_line, get_build_task
from tvmci.diagnosis.tracing import compare_ir, create_trace_task
from tvmci.execution.workload_runner import FinishedJob
from tvmci.model.diagnosis import Explanation
from tvmci.model.job import WorkloadJob
from tvmci.model.result import COMPLETED_STATUSES, FailureReason, Result
from tvmci.model.side import BySide
from tvmci.reports.changes import describe_detuning
from tvmci_worker.protocol.build_tasks import BuildResponse
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.failure import IMPORTER_STAGE, PIPELINE_STAGE
from tvmci_worker.protocol.program_tasks import ProfileRequest
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import Task

_LINKER_STAGE = "the linker"
_STAGE_TITLES = {IMPORTER_STAGE: "the importer", "sequential": PIPELINE_STAGE}  # TVM's name for a pass list
_MAX_COMPANION_NODES = 3


async def explain_job(rerunner: JobRerunner) -> Explanation:
    """Explain the head's failure or, if it passes, its time. A base that fails too is left out."""
    finished = await rerunner.run_jobs()
    if finished.base and finished.base.result.status not in COMPLETED_STATUSES:
        rerunner = rerunner.with_head_only()
        finished = BySide(head=finished.head)
    result = finished.head.result
    build_task = get_build_task(finished.head.record)
    if build_task is None:
        return _create_explanation(rerunner, f"It is {result.status} before any build: {result.message}")
    if not finished.head.record.artifact_blobs:
        return await _explain_build_failure(rerunner, build_task, result)
    pair = ResultPair(finished.base.result, result) if finished.base else None
    if pair and pair.dropped_kernels:
        explanation = _create_explanation(rerunner, f"It {describe_detuning(pair)}. ")
        return await _add_ir_difference(
            replace(explanation, kernel=pair.dropped_kernels[0]), rerunner, finished
        )
    if result.status is Status.MISMATCH:
        return await _explain_mismatch(rerunner, finished)
    if any(job.target.board for job in rerunner.jobs):
        summary = (
            f"It ends as {format_status_line(result)}. TVM's RPC cannot watch single kernels on a board. "
        )
        return await _add_ir_difference(_create_explanation(rerunner, summary), rerunner, finished)
    return await _explain_kernels(rerunner, finished)


def _create_explanation(rerunner: JobRerunner, summary: str) -> Explanation:
    return Explanation(toolchains=rerunner.toolchain_names, summary=summary)


async def _add_ir_difference(
    explanation: Explanation, rerunner: JobRerunner, finished: BySide[FinishedJob], separator: str = ""
) -> Explanation:
    """Add where the sides' IR first differs to `explanation`, if there are two sides."""
    if finished.base is None:
        return explanation
    ir = await compare_ir(rerunner, finished.base.record, finished.head.record)
    return replace(
        explanation, summary=explanation.summary + separator + ir.summary, stage=ir.stage, diffs=ir.diffs
    )


async def _explain_build_failure(
    rerunner: JobRerunner, build_task: Task[BuildResponse], result: Result
) -> Explanation:
    """Build again while the task reports each stage, so that even a crash or a timeout can be located."""
    outcome = await rerunner.run_task(create_trace_task(build_task, record_ir=False))
    failure = outcome.failure
    if failure is None and result.reason is FailureReason.LINK_FAILED:
        summary = f"It ends in the board's linker: {to_single_line(result.message)}"
        return replace(_create_explanation(rerunner, summary), stage=_LINKER_STAGE)
    if failure is None:
        return _create_explanation(rerunner, f"It was {result.status}, and a second build succeeded.")
    stage = failure.progress.stage or IMPORTER_STAGE
    operator = failure.progress.operator
    location = _STAGE_TITLES.get(stage, stage)
    if operator:
        location += f", at the operator {operator}"
    summary = f"It ends as {failure.status} in {location}: {to_single_line(failure.message)}"
    return replace(_create_explanation(rerunner, summary), stage=stage, operator=operator)


async def _explain_mismatch(rerunner: JobRerunner, finished: BySide[FinishedJob]) -> Explanation:
    """Reduce an ONNX model to its first wrong operator, and then find the stage that is at fault."""
    explanation = _create_explanation(rerunner, "")
    if is_reducible(rerunner.jobs.head.workload):
        try:
            reduced = await reduce_model(rerunner, finished)
        except UsageError as error:
            explanation = replace(explanation, summary=f"No operator is to blame: {error}. ")
            return await _add_ir_difference(explanation, rerunner, finished)
        rerunner = reduced.rerunner
        finished = reduced.finished
        *companions, operator = reduced.reduction.nodes
        summary = f"The first operator that is wrong is {operator}"
        if companions:
            summary += f", together with {', '.join(companions[-_MAX_COMPANION_NODES:])}"
        explanation = replace(explanation, summary=f"{summary}. ", operator=operator)
    if finished.base:
        return await _add_ir_difference(explanation, rerunner, finished)
    attribution = await attribute_mismatch(rerunner, finished.head)
    return replace(explanation, summary=explanation.summary + attribution.summary, stage=attribution.stage)


async def _explain_kernels(rerunner: JobRerunner, finished: BySide[FinishedJob]) -> Explanation:
    """Observe the VM's calls, to find the kernel that fails or those that take the time."""
    has_failed = finished.head.result.status not in COMPLETED_STATUSES
    if any(job.pipeline.exec_mode == "compiled" for job in rerunner.jobs):
        rerunner = rerunner.with_jobs(_use_bytecode)  # a compiled VM does not expose its calls
        finished = await rerunner.run_jobs()
    if has_failed:
        return await _explain_run_failure(rerunner, finished)
    if finished.base and finished.base.record.check and finished.head.record.check:
        return await explain_slowdown(rerunner, finished.base.record, finished.head.record)
    return await explain_costs(rerunner, finished.head.record)


def _use_bytecode(job: WorkloadJob) -> WorkloadJob:
    return replace(job, pipeline=replace(job.pipeline, exec_mode="bytecode"))


async def _explain_run_failure(rerunner: JobRerunner, finished: BySide[FinishedJob]) -> Explanation:
    result = finished.head.result
    kernel = None
    if check := finished.head.record.check:
        request = ProfileRequest(program=check.program, data_set_index=result.data_set_index or 0)
        outcome = await rerunner.run_task(check.task.with_request(request))
        kernel = outcome.failure.progress.kernel if outcome.failure else None
    location = f"the call of {kernel}" if kernel else "no call that could be seen"
    summary = f"It ends as {result.status} in {location}: {to_single_line(result.message)}."
    explanation = replace(_create_explanation(rerunner, summary), kernel=kernel)
    return await _add_ir_difference(explanation, rerunner, finished, separator=" ")
