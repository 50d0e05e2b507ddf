"""A track's history: its revisions, its nights, and what it remembers of each job.

A revision's *position* orders it on its track, and is how nights, findings and baselines refer to it.
"""

from dataclasses import dataclass
from datetime import datetime

from tvmci_worker.protocol.status import Status

_COMMIT_LENGTH = 40
_SHORT_COMMIT_LENGTH = 10


@dataclass(frozen=True)
class Revision:
    """A release or a commit. Only a commit has a date and a subject."""

    position: int
    name: str  # the version, or the commit's hash
    committed_at: datetime | None = None
    subject: str = ""


def abbreviate_revision(name: str) -> str:
    """Shorten a commit's hash. A release's version stays whole."""
    return name[:_SHORT_COMMIT_LENGTH] if len(name) >= _COMMIT_LENGTH else name


@dataclass(frozen=True, kw_only=True)
class Night:
    """One revision that a track has run."""

    revision: Revision
    base_position: int | None  # of the night that preceded it when it ran
    run_id: int
    is_check: bool  # whether it also compared with the baselines and rechecked open alerts
    is_complete: bool  # if not, the next call for its revision continues it
    status_counts: dict[str, int]  # of its own revision's results
    finished_at: datetime


@dataclass(kw_only=True)
class TrackedJob:
    """What a track remembers of one job between nights."""

    status: Status | None = None  # it changes only once a second run has confirmed the change
    status_position: int | None = None  # the newest night with that status
    undecided_since: int | None = None  # the night after which its latency may have changed
    baseline_position: int | None = None  # the night from which drift is measured
