"""Derives a job's `Result` from its `JobRecord`. Every function here is pure."""

from dataclasses import replace

from tvmci.analysis.causes import get_failure_cause
from tvmci.execution.job_record import JobRecord
from tvmci.model.result import SUCCESS_STATUSES, FailureReason, Result
from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.checking import CheckReport
from tvmci_worker.protocol.failure import PassReport, TaskFailure
from tvmci_worker.protocol.status import Phase, Status

_PROCESS_DEATH_STATUSES = (Status.CRASH, Status.TIMEOUT, Status.OUT_OF_MEMORY)


def assemble_result(
    record: JobRecord, *, run_id: int, attempt_count: int, loss_message: str | None = None
) -> Result:
    """Return the result that `record` amounts to.

    With `loss_message`, an infrastructure error ended the attempt, so the status is `lost`. The result still
    has what the stages before the error produced.
    """
    job = record.job
    failure = get_failure(record)
    if loss_message is not None:
        status = Status.LOST
        message = loss_message
    else:
        status = get_status(record)
        message = failure.message if failure else _get_unchecked_reason(record)
    outcomes = record.list_outcomes()
    pass_report = get_pass_report(record)
    check_report = _get_check_report(record)
    prepared = record.prepared
    result = Result(
        run_id=run_id,
        job_number=job.number,
        key=job.key,
        toolchain=record.tasks.toolchain.name,
        status=status,
        known_status=job.known_status,
        side=job.side,
        peer_number=job.peer_number,
        worker=record.get_worker(),
        attempt_count=attempt_count,
        phase=failure.phase if failure else None,
        message=message,
        reason=_get_failure_reason(record) if loss_message is None else None,
        signal=failure.signal if failure else None,
        traceback=failure.traceback if failure else "",
        log="".join(outcome.log for outcome in outcomes),
        is_build_cached=record.build is not None and record.build.outcome.is_cached,
        artifact=record.artifact_blobs.get(blob_names.ARTIFACT),
        artifact_bytes=_get_artifact_bytes(record),
        passes=pass_report.passes,
        kernels=pass_report.kernels,
        operators=prepared.operators if prepared else [],
        reference=record.reference.name if record.reference else None,
        max_abs_error=check_report.max_abs_error,
        max_rel_error=check_report.max_rel_error,
        mismatches=[mismatch.to_json() for mismatch in check_report.mismatches],
        data_set_index=_get_failed_data_set_index(record),
        phases_s=_get_phase_durations(record),
        peak_bytes=max((outcome.peak_bytes for outcome in outcomes), default=None),
        latency=record.latency,
        comparison=record.comparison,
    )
    if status in SUCCESS_STATUSES:
        return result
    return replace(result, cause=get_failure_cause(result))


def get_status(record: JobRecord) -> Status:
    """Return the status of a job whose check, if it has one, has run."""
    if failure := get_failure(record):
        return failure.status
    if record.job.target.is_build_only:
        return Status.BUILT
    return Status.UNCHECKED if _get_unchecked_reason(record) else Status.PASS


def get_failure(record: JobRecord) -> TaskFailure | None:
    """Return the failure of the last stage that failed, with what the other stages add to its message."""
    for measurement in reversed(record.measurements):
        if measurement.outcome.failure:
            return measurement.outcome.failure
    if record.check and record.check.outcome.failure:
        return _explain_check_failure(record.check.outcome.failure, record)
    if record.link and record.link.failure:
        return record.link.failure
    if record.build and record.build.outcome.failure:
        return _explain_build_failure(record.build.outcome.failure, record)
    if record.prepare and record.prepare.outcome.failure:
        return _explain_prepare_failure(record.prepare.outcome.failure, record)
    return record.rejection.failure if record.rejection else None


def get_pass_report(record: JobRecord) -> PassReport:
    """Return what the build's passes did, up to any that raised an exception."""
    if record.build is None:
        return PassReport()
    outcome = record.build.outcome
    if outcome.failure:
        return outcome.failure.pass_report or PassReport()
    return outcome.get_response().pass_report


def _explain_prepare_failure(failure: TaskFailure, record: JobRecord) -> TaskFailure:
    """If the process died outside TVM, say so, and count a crash as invalid input."""
    if failure.status not in _PROCESS_DEATH_STATUSES:
        return failure
    if record.tasks.is_onnx:
        activity = "tvmci read the model and made its inputs"
    elif failure.phase is Phase.CHECK:
        activity = "its reference ran"
    else:
        return failure
    status = Status.INVALID if failure.status is Status.CRASH else failure.status
    return replace(failure, status=status, message=f"while {activity}: {failure.message}")


def _explain_build_failure(failure: TaskFailure, record: JobRecord) -> TaskFailure:
    """Suggest `--dim` if the compiler rejected a model that has symbolic dimensions."""
    unsized_dims = record.prepared.unsized_dims if record.prepared else []
    if not unsized_dims or failure.status not in (Status.ERROR, Status.UNSUPPORTED):
        return failure
    hint = f"--dim can size what was left symbolic: {', '.join(unsized_dims)}"
    return replace(failure, message=f"{failure.message}\n{hint}")


def _explain_check_failure(failure: TaskFailure, record: JobRecord) -> TaskFailure:
    """Name the data set, and do not blame TVM for generated inputs that onnxruntime rejects too."""
    message = failure.message
    if failure.phase is Phase.RUN and failure.data_set_index > 0:  # a mismatch's message already names it
        message = f"in data set {failure.data_set_index}, {message}"
    rejection_message = record.reference.rejection_message if record.reference else ""
    if not rejection_message or failure.status not in (Status.CRASH, Status.ERROR):
        return replace(failure, message=message)
    if record.prepared and record.prepared.has_generated_inputs:
        message = f"the inputs do not suit the model; supply `inputs` that do\n{rejection_message}"
        return replace(failure, status=Status.INVALID, signal=None, message=message)
    return replace(failure, message=f"{message}\nonnxruntime refuses these inputs too: {rejection_message}")


def _get_failure_reason(record: JobRecord) -> FailureReason | None:
    if record.rejection:
        return record.rejection.reason
    if record.link and record.link.status is Status.ERROR:
        return FailureReason.LINK_FAILED
    return None


def _get_check_report(record: JobRecord) -> CheckReport:
    if record.check is None:
        return CheckReport()
    outcome = record.check.outcome
    report = outcome.failure.check_report if outcome.failure else outcome.get_response().check_report
    return report or CheckReport()


def _get_unchecked_reason(record: JobRecord) -> str:
    """Return why a run without a mismatch does not earn `pass`, or "" if it does."""
    if record.reference and record.reference.missing_reason:
        return record.reference.missing_reason
    return _get_check_report(record).unchecked_reason


def _get_failed_data_set_index(record: JobRecord) -> int | None:
    failure = record.check.outcome.failure if record.check else None
    if failure is None:
        return None
    has_several_data_sets = failure.data_set_index > 0 or len(record.job.workload.data_sets) > 1
    return failure.data_set_index if has_several_data_sets else None


def _get_artifact_bytes(record: JobRecord) -> int | None:
    if record.link and record.link.response:
        return record.link.response.artifact_bytes
    if record.build and record.build.outcome.response:
        return record.build.outcome.response.artifact_bytes
    return None


def _get_phase_durations(record: JobRecord) -> dict[str, float]:
    """Return each phase's duration in the last task that entered it. Linking adds to the compile phase."""
    durations_s: dict[str, float] = {}
    for outcome in record.list_outcomes():
        for phase, duration_s in outcome.phases_s.items():
            earlier_s = durations_s.get(phase.value, 0.0) if outcome is record.link else 0.0
            durations_s[phase.value] = earlier_s + duration_s
    return durations_s
