"""Groups findings into alerts, one for each cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tvmci.model.alert import IMPROVEMENT_KINDS, LATENCY_KINDS, AlertGroup, AlertKind, Finding
from tvmci.model.job import JobKey


@dataclass(frozen=True)
class _PositionRange:
    """A group's `since` and `until`, which would take a pass over all its findings to compute."""

    since: int
    until: int


class AlertSet:
    """A track's open and recently closed alerts, indexed by job and by cause. It records which it changes."""

    def __init__(self, groups: Iterable[AlertGroup]) -> None:
        self._changed_groups: dict[AlertGroup, None] = {}  # an ordered set
        self._groups_by_job: dict[JobKey, list[AlertGroup]] = defaultdict(list)
        self._ranges_by_cause: dict[tuple[AlertKind, str], dict[AlertGroup, _PositionRange]] = defaultdict(
            dict
        )
        for group in groups:
            self._update_range(group)
            for key in group.findings:
                self._groups_by_job[key].append(group)

    @property
    def changed_groups(self) -> list[AlertGroup]:
        """The groups that must be saved, in the order in which they first changed."""
        return list(self._changed_groups)

    def add_finding(self, kind: AlertKind, cause: str, key: JobKey, finding: Finding) -> None:
        """Add the job's finding to an alert with that cause which one revision could share, or to a new one.

        If the job already has an overlapping finding of this kind, the narrower of the two stays.
        """
        for group in self._groups_by_job[key]:
            existing = group.findings[key]
            if group.kind is kind and existing.overlaps_with(finding):
                if existing.since <= finding.since and finding.until <= existing.until:
                    self._narrow_finding(group, key, finding)
                return

        group = self._join_group(kind, cause, key, finding)
        if kind in IMPROVEMENT_KINDS:
            finding.closed_position = finding.until
        group.findings[key] = finding
        self._changed_groups[group] = None
        self._groups_by_job[key].append(group)

    def close_finding(self, group: AlertGroup, key: JobKey, position: int) -> None:
        group.findings[key].closed_position = position
        self._changed_groups[group] = None

    def iterate_open_findings(self, key: JobKey) -> Iterator[tuple[AlertGroup, Finding]]:
        for group in self._groups_by_job.get(key, ()):
            finding = group.findings[key]
            if finding.closed_position is None:
                yield group, finding

    def has_alert_after(
        self, key: JobKey, position: int, kinds: tuple[AlertKind, ...] = LATENCY_KINDS
    ) -> bool:
        """Return whether the job has a finding of one of `kinds` that ends after `position`."""
        return any(
            group.kind in kinds and group.findings[key].until > position
            for group in self._groups_by_job.get(key, ())
        )

    def _join_group(self, kind: AlertKind, cause: str, key: JobKey, finding: Finding) -> AlertGroup:
        """Return the newest group that can take `finding`, or a new one, with its range narrowed to fit."""
        ranges = self._ranges_by_cause[kind, cause]
        for group, shared in reversed(ranges.items()):
            if finding.since >= shared.until or shared.since >= finding.until or key in group.findings:
                continue
            # Drift spans months, so it would overlap with alerts that people have long dealt with.
            if kind is AlertKind.DRIFT and (group.mark or group.closed_position is not None):
                continue
            ranges[group] = _PositionRange(max(shared.since, finding.since), min(shared.until, finding.until))
            return group
        group = AlertGroup(kind, cause)
        ranges[group] = _PositionRange(finding.since, finding.until)
        return group

    def _narrow_finding(self, group: AlertGroup, key: JobKey, finding: Finding) -> None:
        """Replace a finding that a backfill has located more closely.

        If it no longer overlaps the group's other findings, it has a cause of its own, and leaves the group.
        """
        replaced = group.findings.pop(key)
        self._changed_groups[group] = None
        finding.closed_position = (
            finding.until if group.kind in IMPROVEMENT_KINDS else replaced.closed_position
        )
        if all(finding.overlaps_with(other) for other in group.findings.values()):
            group.findings[key] = finding
            self._update_range(group)
        else:
            self._update_range(group)
            self._groups_by_job[key].remove(group)
            self.add_finding(group.kind, group.cause, key, finding)

    def _update_range(self, group: AlertGroup) -> None:
        self._ranges_by_cause[group.kind, group.cause][group] = _PositionRange(group.since, group.until)
