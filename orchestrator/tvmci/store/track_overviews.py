"""Reads the summary of a track that the dashboard's front page shows. No query grows with its history."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from tvmci.model.alert import IMPROVEMENT_KINDS, Alert
from tvmci.model.track import Night
from tvmci.store.alerts import IS_ACTIVE, match_track, select_alerts
from tvmci.store.database import Database
from tvmci.store.row_ids import compute_track_id
from tvmci.store.schema import alerts, tracks, watches
from tvmci.store.statements import count_rows
from tvmci.store.tracks import select_nights

_MAX_NIGHTS = 30
_MAX_ALERTS = 12


@dataclass(frozen=True, kw_only=True)
class TrackOverview:
    """A track's recent nights and its alerts. The lists are truncated, and the counts are not."""

    name: str
    source: str
    called_at: datetime
    nights: list[Night]  # the newest first
    alert_counts_by_position: dict[int, int]  # that each of `nights` raised, apart from improvements
    unmarked_count: int  # of the active alerts
    acknowledged_count: int
    undecided_count: int  # of the jobs whose comparison carries over
    active_alerts: list[Alert]  # the unmarked first
    changed_alerts: list[Alert]  # that the newest night raised or closed


def read_track_overview(database: Database, track: str) -> TrackOverview:
    """Summarize `track`, which must have a night."""
    track_id = compute_track_id(track)
    is_on_track = match_track(track)
    is_unmarked = is_on_track & IS_ACTIVE & alerts.c.mark.is_(None)
    is_acknowledged = is_on_track & IS_ACTIVE & alerts.c.mark.is_not(None)
    is_undecided = (watches.c.track_id == track_id) & watches.c.undecided.is_not(None)
    with database.transaction() as connection:
        row = connection.execute(tracks.select().where(tracks.c.id == track_id)).one()
        nights = select_nights(connection, track, limit=_MAX_NIGHTS)
        newest_position = nights[0].revision.position
        is_changed = is_on_track & (
            (alerts.c.until == newest_position) | (alerts.c.closed == newest_position)
        )
        counts_query = (
            sa.select(alerts.c.until, sa.func.count())
            .where(is_on_track, alerts.c.until >= nights[-1].revision.position)
            .where(alerts.c.kind.not_in(IMPROVEMENT_KINDS))
            .group_by(alerts.c.until)
        )
        active_alerts = select_alerts(connection, is_unmarked, limit=_MAX_ALERTS)
        active_alerts += select_alerts(connection, is_acknowledged, limit=_MAX_ALERTS - len(active_alerts))
        return TrackOverview(
            name=track,
            source=row.source,
            called_at=row.called_at,
            nights=nights,
            alert_counts_by_position=dict(connection.execute(counts_query).all()),
            unmarked_count=count_rows(connection, alerts, is_unmarked),
            acknowledged_count=count_rows(connection, alerts, is_acknowledged),
            undecided_count=count_rows(connection, watches, is_undecided),
            active_alerts=active_alerts,
            changed_alerts=select_alerts(connection, is_changed, limit=_MAX_ALERTS),
        )
