"""The stages of a workload job: prepare, build, link, reference, check and measure.

Each stage runs its tasks and returns a value. `compile_job`, `check_job` and `measure_job` chain the stages,
skip those that follow a failure, and return a `JobRecord` with the new values. All of them let an
`InfrastructureError` propagate.
"""

from dataclasses import replace

from tvmci.execution.executor import Executor
from tvmci.execution.job_record import (
    BuildOutput,
    CheckOutput,
    JobRecord,
    MeasureOutput,
    PrepareOutput,
    ReferenceOutput,
    Rejection,
)
from tvmci.execution.job_tasks import TaskFactory, register_files
from tvmci.execution.placement import PlacementMismatchKind
from tvmci.model.result import BASE_REFERENCE, FailureReason, Latency
from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.build_tasks import LinkResponse
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.input_tasks import PrepareResponse, ReferenceEngine
from tvmci_worker.protocol.program_tasks import ExecuteResponse
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import Task, TaskOutcome

_ENGINE_TITLES = {
    ReferenceEngine.ONNXRUNTIME: "onnxruntime",
    ReferenceEngine.EVALUATOR: "onnx's reference evaluator",
}
_MAX_ENGINE_MESSAGE_LENGTH = 500
_ONNXRUNTIME_DETAIL_MARKER = "Status Message: "  # in its errors, this follows the code and the node's name


async def compile_job(executor: Executor, tasks: TaskFactory) -> JobRecord:
    """Run the stages up to the artifact: prepare, build and, for a board with a linker, link."""
    if rejection := await find_rejection(executor, tasks):
        return JobRecord(tasks=tasks, rejection=rejection)
    register_files(executor, tasks.job.workload)
    register_files(executor, tasks.job.pipeline)

    prepare = await prepare_workload(executor, tasks)
    if prepare.outcome.response is None:
        return JobRecord(tasks=tasks, prepare=prepare)
    build = await build_artifact(executor, tasks, prepare.outcome.response)
    link = None
    if tasks.linker and not build.outcome.failure:
        link = await link_artifact(executor, tasks, build)
    return JobRecord(tasks=tasks, prepare=prepare, build=build, link=link)


async def check_job(executor: Executor, record: JobRecord, base: JobRecord | None = None) -> JobRecord:
    """Find the reference, then run and check the artifact. A head side can be checked against `base`."""
    if not (record.prepare and record.build and record.artifact_blobs) or record.job.target.is_build_only:
        return record
    reference = await find_reference(executor, record.tasks, record.prepare)
    if reference.missing_reason and base:
        reference = _use_base_outputs(reference, base)
    task = record.tasks.create_execute_task(
        record.prepare.outcome.get_response(),
        record.build.outcome.get_response(),
        artifact_blobs=record.artifact_blobs,
        value_blobs=reference.value_blobs,
    )
    return replace(record, reference=reference, check=await check_artifact(executor, task))


async def measure_job(executor: Executor, record: JobRecord) -> JobRecord:
    """Measure the job by itself, if it ran without a failure, is to be measured, and has no latency yet."""
    check = record.successful_check
    if not check or not record.job.settings.should_measure or record.latency:
        return record
    measurement = await measure_latency(executor, record.tasks, check, record.get_worker())
    return replace(record, measurements=(*record.measurements, measurement))


async def find_rejection(executor: Executor, tasks: TaskFactory) -> Rejection | None:
    """Return why the job cannot start, or None if it can."""
    job = tasks.job
    if job.workload.read_error:
        return Rejection(TaskFailure(Status.INVALID, job.workload.read_error, Phase.IMPORT))
    runs_on_worker = not (job.target.is_build_only or job.target.board)
    resources = tasks.run_resources if runs_on_worker else tasks.build_resources
    mismatch = await executor.get_mismatch_reason(resources)
    if mismatch is None:
        return None
    message = mismatch.message
    if job.target.board and mismatch.kind is PlacementMismatchKind.ARCHITECTURE:
        message += "; name the board's `linker`"
    reason = FailureReason.MISSING_HARDWARE if mismatch.is_missing_hardware else None
    return Rejection(TaskFailure(Status.UNSCHEDULABLE, message), reason)


async def prepare_workload(executor: Executor, tasks: TaskFactory) -> PrepareOutput:
    """Validate the workload's files, and produce its inputs and any stored expected values."""
    outcome = await executor.run_task(tasks.create_prepare_task())
    call_name = tasks.job.workload.call_name
    if outcome.response is None or call_name is None:
        return PrepareOutput(outcome, outcome.blobs)
    # The jobs for all calls of a workload share one `prepare`, which writes a blob for each call.
    value_blobs = {blob_names.INPUTS: outcome.blobs[blob_names.INPUTS]}
    if expected_call := outcome.response.expected_calls.get(call_name):
        value_blobs[blob_names.EXPECTED] = outcome.blobs[expected_call.blob_name]
    return PrepareOutput(outcome, value_blobs)


async def build_artifact(executor: Executor, tasks: TaskFactory, prepared: PrepareResponse) -> BuildOutput:
    """Import and compile the workload."""
    task = tasks.create_build_task(has_static_shapes=prepared.is_static)
    return BuildOutput(task, await executor.run_task(task))


async def link_artifact(
    executor: Executor, tasks: TaskFactory, build: BuildOutput
) -> TaskOutcome[LinkResponse]:
    """Link the object files of `build` with the board's linker."""
    return await executor.run_task(tasks.create_link_task(build.outcome.blobs[blob_names.ARTIFACT]))


async def find_reference(executor: Executor, tasks: TaskFactory, prepare: PrepareOutput) -> ReferenceOutput:
    """Return the workload's own expected values or, for ONNX, those of the first engine that runs it.

    `prepare` must have succeeded.
    """
    value_blobs = prepare.value_blobs
    if blob_names.EXPECTED in value_blobs:
        return ReferenceOutput(value_blobs=value_blobs, name=prepare.outcome.get_response().reference)
    if tasks.is_onnx:
        return await _compute_onnx_reference(executor, tasks, value_blobs)
    missing_reason = "the file defines no `expected`"
    if tasks.job.workload.call_name:
        missing_reason += " for this call"
    return ReferenceOutput(value_blobs=value_blobs, missing_reason=missing_reason)


async def check_artifact(executor: Executor, task: Task[ExecuteResponse]) -> CheckOutput:
    """Run the artifact on each data set, and compare its outputs with the expected values."""
    outcome = await executor.run_task(task)
    outputs_digest = outcome.blobs.get(blob_names.EXPECTED)
    if outputs_digest:
        # A base side saved its outputs. They can check the head only if the base produces them again.
        blobs = task.blobs | {blob_names.EXPECTED: outputs_digest}
        repetition = await executor.run_task(replace(task, blobs=blobs))
        if repetition.failure:
            outputs_digest = None
    return CheckOutput(task, outcome, outputs_digest)


async def measure_latency(
    executor: Executor, tasks: TaskFactory, check: CheckOutput, worker: str | None
) -> MeasureOutput:
    """Time the program that passed `check`, on `worker`."""
    outcome = await executor.run_task(tasks.create_measure_task(check.task, run_s=check.run_s, worker=worker))
    if outcome.response is None:
        return MeasureOutput(outcome)
    return MeasureOutput(outcome, Latency(outcome.response.samples_s, outcome.response.metadata.to_json()))


async def _compute_onnx_reference(
    executor: Executor, tasks: TaskFactory, value_blobs: dict[str, str]
) -> ReferenceOutput:
    engine_errors = []
    rejection_message = ""
    for engine in ReferenceEngine:
        outcome = await executor.run_task(tasks.create_reference_task(engine, value_blobs[blob_names.INPUTS]))
        failure = outcome.failure
        if failure is None:
            return ReferenceOutput(
                value_blobs=value_blobs | outcome.blobs,
                name=engine.value,
                rejection_message=rejection_message,
            )
        if failure.status is Status.UNSCHEDULABLE:  # which says nothing about the engine
            raise InfrastructureError(failure.message)
        first_line = next(iter(failure.message.splitlines()), "")[:_MAX_ENGINE_MESSAGE_LENGTH]
        engine_errors.append(f"{_ENGINE_TITLES[engine]}: {first_line}")
        rejects_inputs = failure.inputs_rejected or failure.status is Status.CRASH
        if engine is ReferenceEngine.ONNXRUNTIME and rejects_inputs:
            rejection_message = first_line.rpartition(_ONNXRUNTIME_DETAIL_MARKER)[2]
    return ReferenceOutput(
        value_blobs=value_blobs,
        missing_reason=f"no reference could run it ({'; '.join(engine_errors)})",
        rejection_message=rejection_message,
    )


def _use_base_outputs(reference: ReferenceOutput, base: JobRecord) -> ReferenceOutput:
    """Expect the outputs of `base`, if it has repeatable ones for the same inputs."""
    if not (base.prepare and base.check and base.check.outputs_digest):
        return reference
    if base.prepare.value_blobs != reference.value_blobs:
        return reference
    value_blobs = reference.value_blobs | {blob_names.EXPECTED: base.check.outputs_digest}
    return replace(reference, value_blobs=value_blobs, name=BASE_REFERENCE, missing_reason="")
