"""The texts of alerts, which the store keeps beside them and the webhook sends."""

from tvmci.common.text import format_count, join_names, to_single_line
from tvmci.common.units import format_ratio
from tvmci.model.alert import Alert, AlertGroup, AlertKind
from tvmci.model.job import JobKey
from tvmci.model.track import abbreviate_revision

_MAX_WORKLOAD_NAMES = 3
_PREDICATES = {
    AlertKind.BROKE: "broke",
    AlertKind.CHANGED: "gave other outputs",
    AlertKind.MISSING: "gave no result",
    AlertKind.SLOWER: "got slower",
    AlertKind.DETUNED: "lost tuned or offloaded kernels",
    AlertKind.DRIFT: "drifted slower",
    AlertKind.LESS_ACCURATE: "got less accurate",
    AlertKind.SLOWER_BUILD: "took longer to compile",
    AlertKind.MORE_MEMORY: "took more memory to compile",
    AlertKind.FIXED: "got fixed",
    AlertKind.FASTER: "got faster",
    AlertKind.FASTER_BUILD: "compiled faster",
    AlertKind.LESS_MEMORY: "took less memory to compile",
}


def format_alert_title(group: AlertGroup) -> str:
    """Say what happened to how many jobs, as in `3 jobs got slower: +4.0% to +9.5%`."""
    title = f"{format_count(len(group.findings), 'job')} {_PREDICATES[group.kind]}"
    ratios = [finding.ratio for finding in group.findings.values() if finding.ratio]
    if not ratios:
        return title
    return f"{title}: {_format_ratio_range(min(ratios), max(ratios))}"


def format_alert_workloads(group: AlertGroup) -> str:
    """Name the first few workloads of `group`, those with the largest change first."""

    def get_sort_key(key: JobKey) -> tuple[float, JobKey]:
        ratio = group.findings[key].ratio or 1
        return -max(ratio, 1 / ratio), key

    names = dict.fromkeys(key.workload for key in sorted(group.findings, key=get_sort_key))
    return join_names([to_single_line(name, 60) for name in names], _MAX_WORKLOAD_NAMES)


def format_revision_range(base_revision: str | None, revision: str | None) -> str:
    """Format the revisions between which a change came, as in `0.26.0 to 0.27.0`."""
    return " to ".join(abbreviate_revision(name) for name in (base_revision, revision) if name)


def format_alert_details(*, workloads: str, diagnosis_headline: str | None, cause: str) -> str:
    """Join those of an alert's details that are not empty."""
    return "; ".join(text for text in (workloads, diagnosis_headline, cause) if text)


def format_alert_line(alert: Alert) -> str:
    """Describe `alert` in one line."""
    title = alert.title
    if alert.revision:
        title = f"{title} ({format_revision_range(alert.base_revision, alert.revision)})"
    details = format_alert_details(
        workloads=alert.workloads, diagnosis_headline=alert.diagnosis_headline, cause=alert.cause
    )
    return to_single_line(f"{title}: {details}", 400)


def _format_ratio_range(low: float, high: float) -> str:
    """Format both ends in one notation: percentages if both are within a factor of two, else factors."""
    if low > 0.5 and high < 2:
        ends = [format_ratio(low), format_ratio(high)]
    else:
        ends = [f"x{low:.3g}", f"x{high:.3g}"]
    return " to ".join(dict.fromkeys(ends))
