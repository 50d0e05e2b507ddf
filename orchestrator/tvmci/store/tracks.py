"""Tracks, their nights, what they remember of each job, and the alert for a night that did not run."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime

import sqlalchemy as sa

from tvmci.model.alert import AlertKind, AlertRecord
from tvmci.model.job import JobKey
from tvmci.model.result import Result
from tvmci.model.track import Night, Revision, TrackedJob
from tvmci.store.alerts import insert_alert, match_track, write_alert_records
from tvmci.store.database import Database
from tvmci.store.results import decode_job_key
from tvmci.store.row_ids import compute_track_id, compute_tracked_job_id
from tvmci.store.schema import alerts, nights, points, results, tracks, watches
from tvmci.store.statements import (
    Condition,
    Matches,
    Row,
    count_rows,
    has_rows,
    insert_missing_rows,
    upsert_rows,
)
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.status import Phase, Status

_MAX_INTERVALS_BETWEEN_CALLS = 1.5  # after more than this many of its intervals, a track has missed a night
_MISSED_NIGHT_TITLE = "A night did not run"


def try_lock_track(database: Database, track: str) -> AbstractContextManager[bool]:
    """Try to lock `track` against other calls of the nightly, and yield whether that succeeded."""
    return database.try_lock(f"track {track}")


def open_track(database: Database, track: str, source: str, interval_s: float) -> str:
    """Create `track` if it is new, set its `interval_s`, and return the source that it follows.

    That is `source` until the track has a night, and never changes afterwards.
    """
    track_id = compute_track_id(track)
    row = {
        "id": track_id,
        "name": track,
        "source": source,
        "every_s": interval_s,
        "called_at": datetime.now(UTC),
    }
    with database.transaction(write=True) as connection:
        insert_missing_rows(connection, tracks, [row])
        columns = {"every_s": interval_s} if _has_nights(connection, track) else row
        update = sa.update(tracks).where(tracks.c.id == track_id).values(columns)
        followed_source: str = connection.execute(update.returning(tracks.c.source)).scalar_one()
    return followed_source


def list_track_names(database: Database) -> list[str]:
    """Return the names of the tracks that have a night, sorted."""
    has_nights = sa.exists().where(nights.c.track_id == tracks.c.id)
    with database.transaction() as connection:
        return list(connection.scalars(sa.select(tracks.c.name).where(has_nights).order_by(tracks.c.name)))


def read_nights(database: Database, track: str) -> list[Night]:
    """Return all the nights of `track`, the oldest revision first."""
    with database.transaction() as connection:
        return select_nights(connection, track)[::-1]


def list_newest_nights(database: Database, track: str, *, limit: int, offset: int = 0) -> Matches[Night]:
    """Return a page of the nights of `track`, the newest revision first."""
    with database.transaction() as connection:
        items = select_nights(connection, track, limit=limit, offset=offset)
        return Matches(items, count_rows(connection, nights, nights.c.track_id == compute_track_id(track)))


def select_nights(
    connection: sa.Connection, track: str, *, limit: int | None = None, offset: int = 0
) -> list[Night]:
    """Return the nights of `track`, the newest revision first."""
    query = (
        nights.select().where(nights.c.track_id == compute_track_id(track)).order_by(nights.c.position.desc())
    )
    return [_decode_night(row) for row in connection.execute(query.limit(limit).offset(offset))]


def read_tracked_jobs(database: Database, track: str) -> dict[JobKey, TrackedJob]:
    """Return what `track` remembers of each job that any of its nights has run."""
    with database.transaction() as connection:
        rows = connection.execute(watches.select().where(watches.c.track_id == compute_track_id(track))).all()
    return {
        decode_job_key(row): TrackedJob(
            status=Status(row.status) if row.status else None,
            status_position=row.seen,
            undecided_since=row.undecided,
            baseline_position=row.baseline,
        )
        for row in rows
    }


def save_night(
    database: Database,
    track: str,
    night: Night,
    head_results: Sequence[Result],
    tracked_jobs: Mapping[JobKey, TrackedJob],
    alert_records: Iterable[AlertRecord],
) -> None:
    """Store `night`, a point for each of its `head_results`, and all that its analysis changed.

    It is one transaction, so a night that is killed is simply analysed again.
    """
    all_tracked_jobs = {result.key: TrackedJob() for result in head_results}
    all_tracked_jobs.update(tracked_jobs)
    ids_by_key = {key: compute_tracked_job_id(track, key) for key in all_tracked_jobs}
    track_id = compute_track_id(track)
    tracked_job_rows = [
        _create_tracked_job_row(ids_by_key[key], track_id, key, tracked_job)
        for key, tracked_job in all_tracked_jobs.items()
    ]
    with database.transaction(write=True) as connection:
        query = sa.select(results.c.job, results.c.series_id).where(results.c.run_id == night.run_id)
        series_ids: dict[int, int | None] = dict(connection.execute(query).all())
        point_rows = [
            _create_point_row(
                ids_by_key[result.key], night.revision.position, series_ids[result.job_number], result
            )
            for result in head_results
        ]
        upsert_rows(connection, nights, [_create_night_row(track_id, night)])
        upsert_rows(connection, watches, tracked_job_rows)
        upsert_rows(connection, points, point_rows)
        write_alert_records(connection, track, alert_records)


def record_nightly_call(database: Database, track: str, problem: str | None) -> None:
    """Record that a call has ended. A `problem` raises the missed-night alert, and None closes it."""
    with database.transaction(write=True) as connection:
        is_this_track = tracks.c.id == compute_track_id(track)
        connection.execute(sa.update(tracks).where(is_this_track).values(called_at=datetime.now(UTC)))
        if problem:
            _raise_missed_night_alert(connection, track, problem)
        else:
            connection.execute(
                sa.update(alerts).where(_match_missed_night_alert(track)).values(is_open=False)
            )


def raise_missed_night_alerts(database: Database) -> None:
    """Raise the missed-night alert of each scheduled track whose next call is overdue."""
    with database.transaction() as connection:
        scheduled_tracks = connection.execute(tracks.select().where(tracks.c.every_s > 0)).all()
    for track in scheduled_tracks:
        idle_s = (datetime.now(UTC) - track.called_at).total_seconds()
        if idle_s <= _MAX_INTERVALS_BETWEEN_CALLS * track.every_s:
            continue
        problem = f"the last call of tvmci nightly ended on {track.called_at:%Y-%m-%d at %H:%M} UTC"
        with database.transaction(write=True) as connection:
            # A call may have ended since the first query. The row lock also orders concurrent checks.
            is_still_overdue = (tracks.c.id == track.id) & (tracks.c.called_at == track.called_at)
            if connection.scalar(sa.select(tracks.c.id).where(is_still_overdue).with_for_update()):
                _raise_missed_night_alert(connection, track.name, problem)


def _raise_missed_night_alert(connection: sa.Connection, track: str, problem: str) -> None:
    """Raise the alert, or give the open one the new `problem`."""
    if not _has_nights(connection, track):  # the person at the terminal sees a first call fail
        return
    update = sa.update(alerts).where(_match_missed_night_alert(track)).values(cause=problem)
    if connection.execute(update).rowcount == 0:
        columns = {"title": _MISSED_NIGHT_TITLE, "workloads": "", "size": 0, "is_open": True}
        insert_alert(connection, track, AlertKind.NO_NIGHT, problem, columns)


def _match_missed_night_alert(track: str) -> Condition:
    return alerts.c.is_open & match_track(track) & (alerts.c.kind == AlertKind.NO_NIGHT)


def _has_nights(connection: sa.Connection, track: str) -> bool:
    return has_rows(connection, nights.c.track_id == compute_track_id(track))


def _create_night_row(track_id: int, night: Night) -> JsonObject:
    return {
        "track_id": track_id,
        "position": night.revision.position,
        "revision": night.revision.name,
        "committed_at": night.revision.committed_at,
        "subject": night.revision.subject,
        "base": night.base_position,
        "run_id": night.run_id,
        "is_check": night.is_check,
        "is_complete": night.is_complete,
        "counts": night.status_counts,
        "finished_at": night.finished_at,
    }


def _decode_night(row: Row) -> Night:
    return Night(
        revision=decode_revision(row),
        base_position=row.base,
        run_id=row.run_id,
        is_check=row.is_check,
        is_complete=row.is_complete,
        status_counts=row.counts,
        finished_at=row.finished_at,
    )


def decode_revision(row: Row) -> Revision:
    """Read the revision from a `row` with the columns of `nights` that describe it."""
    return Revision(
        position=row.position, name=row.revision, committed_at=row.committed_at, subject=row.subject
    )


def _create_tracked_job_row(row_id: int, track_id: int, key: JobKey, tracked_job: TrackedJob) -> JsonObject:
    return {
        "id": row_id,
        "track_id": track_id,
        "workload": key.workload,
        "target": key.target,
        "pipeline": key.pipeline,
        "kind": key.kind,
        "status": tracked_job.status,
        "seen": tracked_job.status_position,
        "undecided": tracked_job.undecided_since,
        "baseline": tracked_job.baseline_position,
    }


def _create_point_row(
    tracked_job_id: int, position: int, series_id: int | None, result: Result
) -> JsonObject:
    """A point holds all that a chart needs, so that it outlives the samples."""
    low_s, median_s, high_s = _compute_quartiles(result.latency.samples_s if result.latency else [])
    change = result.comparison.change if result.comparison else None
    ratio_low, ratio_high = change.interval if change and change.interval else (None, None)
    return {
        "watch_id": tracked_job_id,
        "position": position,
        "series_id": series_id,
        "result": str(result.id),
        "status": result.status,
        "low_s": low_s,
        "median_s": median_s,
        "high_s": high_s,
        "verdict": change.verdict if change else None,
        "ratio": change.ratio if change else None,
        "ratio_low": ratio_low,
        "ratio_high": ratio_high,
        "compile_s": result.phases_s.get(Phase.COMPILE.value) if result.artifact else None,
        "peak_bytes": result.peak_bytes,
        "max_rel_error": result.max_rel_error,
    }


def _compute_quartiles(samples_s: list[float]) -> Sequence[float | None]:
    if not samples_s:
        return [None, None, None]
    return statistics.quantiles(samples_s, method="inclusive")
