"""Reads the jobs that tracks follow, and each one's figures night by night. The dashboard charts them.

No query here grows with the number of results.
"""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tvmci.model.comparison import Verdict
from tvmci.model.job import JobKey
from tvmci.model.result import ResultId
from tvmci.model.track import Revision
from tvmci.store.database import Database
from tvmci.store.results import decode_job_key
from tvmci.store.row_ids import compute_track_id, compute_tracked_job_id
from tvmci.store.schema import nights, points, series, tracks, watches
from tvmci.store.statements import Matches, Row, count_rows, match_substring
from tvmci.store.tracks import decode_revision
from tvmci_worker.protocol.status import Status

_NAME_COLUMNS = ("workload", "target", "pipeline")


@dataclass(frozen=True, kw_only=True)
class TrackedJobSummary:
    """A job that a track follows, with its newest result."""

    id: int
    track: str
    key: JobKey
    status: Status
    median_s: float | None
    result_id: ResultId


@dataclass(frozen=True, kw_only=True)
class SeriesConditions:
    """What can differ between one job's series. Timings compare only within one series."""

    hardware_class: str
    thread_count: int
    isolation: str
    workload_id: int  # other bytes give another id


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryPoint:
    """One job in one night. `low_s` and `high_s` are quartiles, and the ratio is to the night before."""

    revision: Revision
    conditions: SeriesConditions | None  # None for a test, and for a job that reached no worker
    result_id: ResultId
    status: Status
    median_s: float | None
    low_s: float | None
    high_s: float | None
    verdict: Verdict | None
    ratio: float | None
    ratio_low: float | None
    ratio_high: float | None
    compile_s: float | None
    peak_bytes: int | None
    max_rel_error: float | None


def search_tracked_jobs(
    database: Database, *, track: str = "", text: str = "", limit: int, offset: int = 0
) -> Matches[TrackedJobSummary]:
    """Return the jobs of `track`, or of all tracks, with `text` in one of their names, sorted by those."""
    names = watches.c[_NAME_COLUMNS]
    conditions = [match_substring(text, *names)]
    if track:
        conditions.append(watches.c.track_id == compute_track_id(track))
    page_query = (
        watches.select().where(*conditions).order_by(*names, watches.c.id).limit(limit).offset(offset)
    )
    with database.transaction() as connection:
        return Matches(
            _select_summaries(connection, page_query), count_rows(connection, watches, *conditions)
        )


def find_tracked_job(database: Database, tracked_job_id: int) -> TrackedJobSummary | None:
    """Return the job `tracked_job_id`, if it exists."""
    query = watches.select().where(watches.c.id == tracked_job_id).limit(1)
    with database.transaction() as connection:
        summaries = _select_summaries(connection, query)
    return summaries[0] if summaries else None


def find_tracked_job_id(database: Database, run_id: int, key: JobKey) -> int | None:
    """Return the id of the job `key` on the track of `run_id` or, if that run is no night, on any."""
    with database.transaction() as connection:
        track_query = sa.select(tracks.c.name)
        track_names = connection.scalars(track_query.join(nights).where(nights.c.run_id == run_id)).all()
        if not track_names:
            track_names = connection.scalars(track_query).all()
        candidate_ids = [compute_tracked_job_id(track, key) for track in track_names]
        return connection.scalars(sa.select(watches.c.id).where(watches.c.id.in_(candidate_ids))).first()


def read_history(
    database: Database, job: TrackedJobSummary, *, first_position: int, last_position: int, limit: int
) -> list[HistoryPoint]:
    """Return the newest `limit` points of `job` within the two positions, the oldest first."""
    newest_points = (
        points.select()
        .where(points.c.watch_id == job.id, points.c.position.between(first_position, last_position))
        .order_by(points.c.position.desc())
        .limit(limit)
        .subquery()
    )
    is_its_night = sa.and_(
        nights.c.track_id == compute_track_id(job.track), nights.c.position == newest_points.c.position
    )
    query = (
        sa.select(newest_points, *nights.c["revision", "subject", "committed_at"])
        .join_from(newest_points, nights, is_its_night)
        .order_by(newest_points.c.position)
    )
    with database.transaction() as connection:
        rows = connection.execute(query).all()
        series_ids = {row.series_id for row in rows if row.series_id is not None}
        series_rows = connection.execute(series.select().where(series.c.id.in_(series_ids))).all()
    conditions_by_series = {row.id: _decode_conditions(row) for row in series_rows}
    return [_decode_point(row, conditions_by_series.get(row.series_id)) for row in rows]


def _select_summaries(connection: sa.Connection, page_query: sa.Select[Any]) -> list[TrackedJobSummary]:
    """Join the rows of `watches` that `page_query` chooses with their newest points."""
    newest_position = sa.select(sa.func.max(points.c.position)).where(points.c.watch_id == watches.c.id)
    page = page_query.add_columns(
        newest_position.correlate(watches).scalar_subquery().label("position")
    ).subquery()
    names = page.c[_NAME_COLUMNS]
    query = (
        sa.select(page.c.id, page.c.kind, *names, tracks.c.name, *points.c["status", "median_s", "result"])
        .join_from(page, tracks, tracks.c.id == page.c.track_id)
        .join(points, (points.c.watch_id == page.c.id) & (points.c.position == page.c.position))
        .order_by(*names, page.c.id)
    )
    return [
        TrackedJobSummary(
            id=row.id,
            track=row.name,
            key=decode_job_key(row),
            status=Status(row.status),
            median_s=row.median_s,
            result_id=ResultId.parse(row.result),
        )
        for row in connection.execute(query)
    ]


def _decode_conditions(row: Row) -> SeriesConditions:
    return SeriesConditions(
        hardware_class=row.hardware_class,
        thread_count=row.threads,
        isolation=row.isolation,
        workload_id=row.workload_id,
    )


def _decode_point(row: Row, conditions: SeriesConditions | None) -> HistoryPoint:
    return HistoryPoint(
        revision=decode_revision(row),
        conditions=conditions,
        result_id=ResultId.parse(row.result),
        status=Status(row.status),
        median_s=row.median_s,
        low_s=row.low_s,
        high_s=row.high_s,
        verdict=Verdict(row.verdict) if row.verdict else None,
        ratio=row.ratio,
        ratio_low=row.ratio_low,
        ratio_high=row.ratio_high,
        compile_s=row.compile_s,
        peak_bytes=row.peak_bytes,
        max_rel_error=row.max_rel_error,
    )
