"""Findings, and the alerts that group them by cause. Revisions go by their position on the track."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from tvmci.model.job import JobKey
from tvmci.model.result import ResultId


class AlertKind(StrEnum):
    """What an alert reports, the most severe first. docs/nightly.md describes each."""

    NO_NIGHT = "no_night"
    BROKE = "broke"
    CHANGED = "changed"
    MISSING = "missing"
    DETUNED = "detuned"
    SLOWER = "slower"
    DRIFT = "drift"
    LESS_ACCURATE = "less_accurate"
    SLOWER_BUILD = "slower_build"
    MORE_MEMORY = "more_memory"
    FIXED = "fixed"
    FASTER = "faster"
    FASTER_BUILD = "faster_build"
    LESS_MEMORY = "less_memory"


# These need no action, so they are closed as they are raised.
IMPROVEMENT_KINDS = (AlertKind.FIXED, AlertKind.FASTER, AlertKind.FASTER_BUILD, AlertKind.LESS_MEMORY)
LATENCY_KINDS = (AlertKind.SLOWER, AlertKind.DRIFT, AlertKind.FASTER)


class AlertMark(StrEnum):
    """What a person has said about an alert."""

    ACKNOWLEDGED = "acknowledged"
    EXPECTED = "expected"
    INVALID = "invalid"


class AlertState(StrEnum):
    """Follows from an alert's kind, its mark, and whether its findings are closed."""

    OPEN = "open"
    ACKNOWLEDGED = "acknowledged"
    EXPECTED = "expected"
    INVALID = "invalid"
    CLOSED = "closed"
    NEWS = "news"  # one of `IMPROVEMENT_KINDS`


@dataclass(kw_only=True)
class Finding:
    """A confirmed change in one job, which came after the position `since` and no later than `until`."""

    since: int
    until: int
    closed_position: int | None = None
    result_id: ResultId | None = None
    message: str = ""
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    error_before: float | None = None  # the base's relative error, for `LESS_ACCURATE`

    def overlaps_with(self, other: Finding) -> bool:
        """Return whether one revision could have caused both findings."""
        return self.since < other.until and other.since < self.until


@dataclass(eq=False)
class AlertGroup:
    """One alert's findings, as a night's analysis updates them. Its range is the part that theirs share."""

    kind: AlertKind
    cause: str
    findings: dict[JobKey, Finding] = field(default_factory=dict)
    id: int | None = None  # None until it is stored
    mark: AlertMark | None = None

    @property
    def since(self) -> int:
        return max(finding.since for finding in self.findings.values())

    @property
    def until(self) -> int:
        return min(finding.until for finding in self.findings.values())

    @property
    def closed_position(self) -> int | None:
        """The position at which the last finding closed, or None while any is open."""
        positions = []
        for finding in self.findings.values():
            if finding.closed_position is None:
                return None
            positions.append(finding.closed_position)
        return max(positions)


@dataclass(frozen=True)
class AlertRecord:
    """A group with the texts that are stored beside it, so that alerts can be listed and searched in SQL."""

    group: AlertGroup
    title: str
    workloads: str


@dataclass(frozen=True, kw_only=True)
class Alert:
    """A stored alert, as the dashboard, the webhook and the nightly's report show it."""

    id: int
    track: str
    kind: AlertKind
    state: AlertState
    title: str
    cause: str
    workloads: str  # the names of the first few
    finding_count: int
    base_revision: str | None  # the change came after this revision
    revision: str | None  # and no later than this one
    closing_revision: str | None
    raised_at: datetime
    mark: AlertMark | None
    note: str | None
    link: str | None
    marked_at: datetime | None
    diagnosed_result_id: ResultId | None
    diagnosis_headline: str | None  # the revision, pass and kernel
