"""Decides which commits' toolchains a track no longer needs. Each takes hundreds of megabytes."""

from collections.abc import Iterable

from tvmci.model.alert import AlertGroup, AlertMark
from tvmci.model.track import Night, TrackedJob

RECENT_NIGHT_COUNT = 5  # which the next night may compare with, whatever the alerts and baselines


def list_unneeded_commits(
    nights: list[Night], tracked_jobs: Iterable[TrackedJob], open_groups: Iterable[AlertGroup]
) -> list[str]:
    """Return the commits among `nights` that are not recent, a baseline, or the base of an open alert."""
    needed_positions = {tracked_job.baseline_position for tracked_job in tracked_jobs}
    for group in open_groups:
        if group.mark in (None, AlertMark.ACKNOWLEDGED):
            needed_positions.update(finding.since for finding in group.findings.values())
    older_revisions = [night.revision for night in nights[:-RECENT_NIGHT_COUNT]]
    return [
        revision.name
        for revision in older_revisions
        if revision.committed_at and revision.position not in needed_positions  # a release has no date
    ]
