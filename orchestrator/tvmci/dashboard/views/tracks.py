"""The health of the tracks, and their nights."""

from dataclasses import dataclass
from datetime import datetime

from fastapi import HTTPException

from tvmci.dashboard.parameters import DatabaseParameter, Page, PageParameter, TextParameter
from tvmci.dashboard.views.runs import RunRow, create_run_row, list_active_run_rows
from tvmci.model.track import Night
from tvmci.reports.document_builder import create_alert_document
from tvmci.reports.documents import AlertDocument
from tvmci.store.database import Database
from tvmci.store.runs import list_runs
from tvmci.store.track_overviews import TrackOverview, read_track_overview
from tvmci.store.tracks import list_newest_nights, list_track_names

_RECENT_RUN_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class RevisionDetails:
    """A release or a commit. `position` orders it on its track."""

    position: int
    name: str
    committed_at: datetime | None
    subject: str


@dataclass(frozen=True, kw_only=True)
class NightRow:
    """`base` is the position of the night that preceded it when it ran, and `counts` is by status."""

    revision: RevisionDetails
    base: int | None
    run: int
    is_check: bool
    is_complete: bool
    counts: dict[str, int]
    finished_at: datetime


@dataclass(frozen=True, kw_only=True)
class TrackHealth:
    """`nights` are the newest, and `changes` came or closed with the very newest.

    `alerts_by_night` goes by position, and leaves out news. `undecided` counts the jobs whose comparison
    carries over.
    """

    name: str
    source: str
    called_at: datetime
    nights: list[NightRow]
    alerts_by_night: dict[int, int]
    needs_somebody: int
    acknowledged: int
    undecided: int
    active: list[AlertDocument]
    changes: list[AlertDocument]


@dataclass(frozen=True, kw_only=True)
class HealthResponse:
    """`needs_somebody` counts the open alerts that have no mark. With tracks, `recent` is empty."""

    needs_somebody: int
    acknowledged: int
    tracks: list[TrackHealth]
    going: list[RunRow]
    recent: list[RunRow]


@dataclass(frozen=True, kw_only=True)
class NightsResponse:
    """`track` is null if no track has a night."""

    track: str | None
    rows: Page[NightRow]


def get_health(database: DatabaseParameter, track: TextParameter = "") -> HealthResponse:
    """Each track's newest nights, its open alerts, and what the newest night changed."""
    overviews = [read_track_overview(database, name) for name in resolve_tracks(database, track)]
    overviews.sort(key=lambda overview: overview.unmarked_count == 0)
    recent_runs = [] if overviews else list_runs(database, _RECENT_RUN_COUNT)
    return HealthResponse(
        needs_somebody=sum(overview.unmarked_count for overview in overviews),
        acknowledged=sum(overview.acknowledged_count for overview in overviews),
        tracks=[_create_track_health(overview) for overview in overviews],
        going=list_active_run_rows(database),
        recent=[create_run_row(counted) for counted in recent_runs],
    )


def get_nights(
    database: DatabaseParameter, paging: PageParameter, track: TextParameter = ""
) -> NightsResponse:
    """A track's nights, the newest revision first. Default: the first track."""
    names = resolve_tracks(database, track)
    if not names:
        return NightsResponse(track=None, rows=paging.create_page([], 0))
    matches = list_newest_nights(database, names[0], limit=paging.limit, offset=paging.offset)
    rows = [_create_night_row(night) for night in matches.items]
    return NightsResponse(track=names[0], rows=paging.create_page(rows, matches.total_count))


def resolve_tracks(database: Database, track: str) -> list[str]:
    """Return `track`, or all the tracks if it is empty. Raises a 404 if it has no night."""
    names = list_track_names(database)
    if not track:
        return names
    if track not in names:
        raise HTTPException(404, f"There is no track {track}.")
    return [track]


def _create_track_health(overview: TrackOverview) -> TrackHealth:
    return TrackHealth(
        name=overview.name,
        source=overview.source,
        called_at=overview.called_at,
        nights=[_create_night_row(night) for night in overview.nights],
        alerts_by_night=overview.alert_counts_by_position,
        needs_somebody=overview.unmarked_count,
        acknowledged=overview.acknowledged_count,
        undecided=overview.undecided_count,
        active=[create_alert_document(alert) for alert in overview.active_alerts],
        changes=[create_alert_document(alert) for alert in overview.changed_alerts],
    )


def _create_night_row(night: Night) -> NightRow:
    revision = night.revision
    return NightRow(
        revision=RevisionDetails(
            position=revision.position,
            name=revision.name,
            committed_at=revision.committed_at,
            subject=revision.subject,
        ),
        base=night.base_position,
        run=night.run_id,
        is_check=night.is_check,
        is_complete=night.is_complete,
        counts=night.status_counts,
        finished_at=night.finished_at,
    )
