"""The terminal text with which `tvmci nightly` ends."""

from collections.abc import Iterator

from tvmci.common.text import format_count, to_single_line
from tvmci.model.alert import IMPROVEMENT_KINDS
from tvmci.model.track import abbreviate_revision
from tvmci.reports.alerts import format_alert_details, format_revision_range
from tvmci.reports.documents import AlertDocument, NightlyDocument
from tvmci.reports.styles import Color, style_text
from tvmci.reports.tables import format_table

_MAX_ALERT_ROWS = 40
_HEADING = ("alert", "revisions", "state", "what", "where")


def format_nightly_report(report: NightlyDocument) -> Iterator[str]:
    """Yield a table of the newest alerts that the call raised, and then its summary."""
    track = to_single_line(report.track)
    if report.is_busy:
        yield f"Another call is running the track {track}, so this one does nothing."
        return
    if report.raised:
        rows = [_format_alert_row(alert) for alert in report.raised[-_MAX_ALERT_ROWS:]]
        yield from format_table([_HEADING, *rows])
        yield ""
    if report.nights or report.problems or not report.newest:
        activity = f"{format_count(len(report.nights), 'night')} ran"
    else:
        activity = f"nothing to run; the newest night is {abbreviate_revision(report.newest)}"
    alert_counts = f"{format_count(len(report.raised), 'new alert')}, {len(report.active):,} open"
    yield style_text(f"{track}: {activity}; {alert_counts}", bold=True)
    if report.undecided and report.nights:
        undecided_jobs = format_count(report.undecided, "job")
        yield f"Undecided, and carried over: {undecided_jobs}. A larger --budget helps."


def _format_alert_row(alert: AlertDocument) -> list[str]:
    color = Color.GREEN if alert.kind in IMPROVEMENT_KINDS else Color.RED
    details = format_alert_details(
        workloads=alert.workloads, diagnosis_headline=alert.diagnosis, cause=alert.cause
    )
    return [
        str(alert.id),
        format_revision_range(alert.base, alert.revision),
        alert.state,
        style_text(alert.title, color=color),
        to_single_line(details, 140),
    ]
