"""What a single comparison of one job suggests: the alerts that a second run may confirm."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from tvmci.analysis.pairs import ResultPair
from tvmci.model.alert import AlertKind
from tvmci.model.comparison import Verdict
from tvmci.model.result import BASE_REFERENCE, COMPLETED_STATUSES, NOT_RUN_STATUSES, SUCCESS_STATUSES, Result
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.status import Status


class Evidence(Enum):
    """How strongly one comparison supports a candidate."""

    SUGGESTIVE = auto()  # the estimate is beyond the threshold, but the verdict is inconclusive
    DECISIVE = auto()


type Candidates = dict[AlertKind, Evidence]


@dataclass(frozen=True)
class MetricAlertKinds:
    """The kinds of alert for a metric that rose, and for one that fell."""

    increase: AlertKind
    decrease: AlertKind


ALERT_KINDS_BY_METRIC = {
    Metric.LATENCY: MetricAlertKinds(AlertKind.SLOWER, AlertKind.FASTER),
    Metric.COMPILE_TIME: MetricAlertKinds(AlertKind.SLOWER_BUILD, AlertKind.FASTER_BUILD),
    Metric.PEAK_MEMORY: MetricAlertKinds(AlertKind.MORE_MEMORY, AlertKind.LESS_MEMORY),
}


def get_alert_metric(kind: AlertKind) -> Metric | None:
    """Return the metric that alerts of `kind` are about, or None if they are not about a measurement."""
    if kind is AlertKind.DRIFT:
        return Metric.LATENCY
    for metric, kinds in ALERT_KINDS_BY_METRIC.items():
        if kind in (kinds.increase, kinds.decrease):
            return metric
    return None


def get_standalone_status(result: Result) -> Status:
    """Return the status, or `unchecked` if the job passed or failed only against the base's outputs."""
    if result.reference == BASE_REFERENCE and result.status in (Status.PASS, Status.MISMATCH):
        return Status.UNCHECKED
    return result.status


def find_metric_candidates(pair: ResultPair, metrics: Iterable[Metric], threshold: float) -> Candidates:
    """Return a candidate for each of `metrics` whose estimated change is beyond `threshold`."""
    candidates: Candidates = {}
    for metric in metrics:
        change = pair.comparison.get_change(metric)
        if not change.ratio or abs(change.ratio - 1) <= threshold:
            continue
        kinds = ALERT_KINDS_BY_METRIC[metric]
        kind = kinds.decrease if change.ratio < 1 else kinds.increase
        is_inconclusive = change.verdict is Verdict.INCONCLUSIVE
        candidates[kind] = Evidence.SUGGESTIVE if is_inconclusive else Evidence.DECISIVE
    return candidates


def find_correctness_candidates(pair: ResultPair, previous_status: Status | None) -> Candidates:
    """Return the candidates that statuses, errors and tuning give, all of which are decisive.

    `previous_status` is the job's last confirmed status. It reveals what the pair cannot: a change in the
    machine, which fails both sides, or in a night that missed the job.
    """
    return dict.fromkeys(_list_correctness_changes(pair, previous_status), Evidence.DECISIVE)


def _list_correctness_changes(pair: ResultPair, previous_status: Status | None) -> list[AlertKind]:
    status = get_standalone_status(pair.head)
    if status in NOT_RUN_STATUSES:
        return []
    has_completed = status in COMPLETED_STATUSES
    if has_completed and pair.head.status is Status.MISMATCH:
        return [AlertKind.CHANGED]

    had_completed = previous_status in COMPLETED_STATUSES
    had_failed = previous_status is not None and not had_completed
    fails_worse = had_failed and status is not previous_status and status in (Status.MISMATCH, Status.CRASH)
    if not has_completed and (pair.change.verdict is Verdict.BROKE or had_completed or fails_worse):
        return [AlertKind.BROKE]
    if pair.change.verdict is Verdict.FIXED or (had_failed and status in SUCCESS_STATUSES):
        return [AlertKind.FIXED]

    kinds = []
    if pair.has_error_grown:
        kinds.append(AlertKind.LESS_ACCURATE)
    if pair.dropped_kernels:
        kinds.append(AlertKind.DETUNED)
    return kinds
