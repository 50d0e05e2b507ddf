"""Raises alerts for tracked jobs that gave no result, and retires those that were removed on purpose."""

from collections.abc import Mapping

from tvmci.analysis.alert_set import AlertSet
from tvmci.analysis.causes import describe_failure
from tvmci.model.alert import AlertKind, AlertMark, Finding
from tvmci.model.job import DeviceClass, JobKey, JobKind
from tvmci.model.result import NOT_RUN_STATUSES, Result
from tvmci.model.track import TrackedJob
from tvmci_worker.protocol.status import Status

_REMOVED_CAUSE = "no longer in the suite"


def is_result_missing(result: Result, tracked_job: TrackedJob) -> bool:
    """Return whether the job did not run, or is a test that is newly skipped."""
    if result.status is Status.SKIPPED:
        return tracked_job.status not in (None, Status.SKIPPED)
    return result.status in NOT_RUN_STATUSES


def update_missing_jobs(
    alerts: AlertSet,
    tracked_jobs: Mapping[JobKey, TrackedJob],
    results: Mapping[JobKey, Result],
    position: int,
) -> None:
    """Update `alerts` and `tracked_jobs` for the newest night, which is at `position` and has `results`."""
    for key, tracked_job in tracked_jobs.items():
        result = results.get(key)
        if result is None and key.is_collector:  # the file is collected without an error again
            _retire_job(alerts, key, tracked_job, position)
            continue
        is_missing = is_result_missing(result, tracked_job) if result else tracked_job.status is not None
        if not is_missing:
            continue

        open_findings = alerts.iterate_open_findings(key)
        marks = [group.mark for group, _ in open_findings if group.kind is AlertKind.MISSING]
        has_left_suite = result is None or result.status is Status.SKIPPED
        if not marks:
            explaining_result = result or _find_collector_result(key, results)
            _raise_missing_alert(alerts, key, tracked_job, explaining_result, position)
        elif has_left_suite and AlertMark.EXPECTED in marks:
            _retire_job(alerts, key, tracked_job, position)


def _find_collector_result(key: JobKey, results: Mapping[JobKey, Result]) -> Result | None:
    """Return the result of a test's file, if that failed to be collected."""
    if key.kind is not JobKind.TEST:
        return None
    file_id = key.workload.partition("::")[0]
    return results.get(JobKey.for_test(file_id, DeviceClass.CPU))


def _raise_missing_alert(
    alerts: AlertSet, key: JobKey, tracked_job: TrackedJob, result: Result | None, position: int
) -> None:
    finding = Finding(since=min(tracked_job.status_position or position, position - 1), until=position)
    cause = _REMOVED_CAUSE
    if result:
        cause = describe_failure(result)
        finding.result_id = result.id
        finding.message = result.message
    alerts.add_finding(AlertKind.MISSING, cause, key, finding)


def _retire_job(alerts: AlertSet, key: JobKey, tracked_job: TrackedJob, position: int) -> None:
    """Close the job's part in every alert, and forget its state."""
    for group, _ in list(alerts.iterate_open_findings(key)):
        alerts.close_finding(group, key, position)
    tracked_job.status = None
    tracked_job.undecided_since = None
    tracked_job.baseline_position = None
