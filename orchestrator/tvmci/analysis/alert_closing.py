"""The rules by which a finding is resolved: by a night's own result, or by a comparison with its base."""

from collections.abc import Iterable, Mapping

from tvmci.analysis.alert_candidates import get_alert_metric, get_standalone_status
from tvmci.analysis.alert_set import AlertSet
from tvmci.analysis.pairs import ResultPair
from tvmci.analysis.verdicts import is_error_growth
from tvmci.model.alert import AlertKind, Finding
from tvmci.model.comparison import Verdict
from tvmci.model.job import JobKey
from tvmci.model.result import COMPLETED_STATUSES, NOT_RUN_STATUSES, Result
from tvmci.model.track import TrackedJob
from tvmci_worker.protocol.status import Status


def close_resolved_findings(
    alerts: AlertSet, tracked_jobs: Mapping[JobKey, TrackedJob], results: Iterable[Result], position: int
) -> None:
    """Close the findings that `results`, of the night at `position`, resolve without a comparison."""
    for result in results:
        for group, finding in alerts.iterate_open_findings(result.key):
            # A later call can complete the night in which the job was missing.
            is_same_night = group.kind is AlertKind.MISSING and finding.until == position
            if finding.until >= position and not is_same_night:
                continue
            if _is_resolved_by_result(group.kind, finding, result, tracked_jobs.get(result.key)):
                alerts.close_finding(group, result.key, position)


def is_resolved_by_comparison(kind: AlertKind, pair: ResultPair) -> bool:
    """Return whether the head of `pair` is as good as its base, which is the night before the finding."""
    metric = get_alert_metric(kind)
    if metric is not None:
        change = pair.comparison.get_change(metric)
        return bool(change.ratio) and change.verdict in (Verdict.SAME, Verdict.FASTER)
    if kind is AlertKind.DETUNED:
        return pair.head.status in COMPLETED_STATUSES and not pair.dropped_kernels
    return kind is AlertKind.CHANGED and pair.head.status is Status.PASS


def _is_resolved_by_result(
    kind: AlertKind, finding: Finding, result: Result, tracked_job: TrackedJob | None
) -> bool:
    status = get_standalone_status(result)
    if kind is AlertKind.MISSING:
        return status not in NOT_RUN_STATUSES and status is not Status.SKIPPED
    if kind is AlertKind.BROKE:
        # The tracked status changes only once a second run has confirmed it; a single pass may be flaky.
        tracked_status = tracked_job.status if tracked_job else None
        is_confirmed = tracked_status is None or tracked_status in COMPLETED_STATUSES
        return is_confirmed and status in COMPLETED_STATUSES and status is not Status.SKIPPED
    if kind is AlertKind.LESS_ACCURATE:
        has_grown = is_error_growth(finding.error_before or 0, result.max_rel_error or 0)
        return status is Status.PASS and not has_grown
    return False
