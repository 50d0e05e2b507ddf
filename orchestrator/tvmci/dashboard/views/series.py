"""The jobs that tracks follow, and each one's history. The dashboard calls such a history a series."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from fastapi import HTTPException, Path, Query, Request

from tvmci.dashboard.parameters import (
    MAX_CSV_ROWS,
    MAX_PAGE_SIZE,
    DatabaseParameter,
    Page,
    PageParameter,
    SearchParameter,
    TextParameter,
    change_query,
    is_csv_request,
)
from tvmci.dashboard.views.alerts import FindingRow, create_finding_row
from tvmci.dashboard.views.tracks import resolve_tracks
from tvmci.reports.document_builder import create_alert_document
from tvmci.reports.documents import AlertDocument
from tvmci.store.alerts import list_tracked_job_findings, read_alerts
from tvmci.store.job_histories import (
    HistoryPoint,
    SeriesConditions,
    TrackedJobSummary,
    find_tracked_job,
    read_history,
    search_tracked_jobs,
)

_MAX_INTEGER = 2**53  # that JavaScript holds exactly
_DEFAULT_NIGHT_COUNT = 180
_HIDDEN_WORKLOAD_ID_BITS = 39  # of 63, which leaves six hexadecimal digits


@dataclass(frozen=True, kw_only=True)
class SeriesRow:
    """A job that a track follows, with its newest result."""

    id: int
    track: str
    workload: str
    target: str
    pipeline: str
    status: str
    median_s: float | None
    result: str


@dataclass(frozen=True, slots=True, kw_only=True)
class PointRow:
    """One night of a series. `low_s` and `high_s` are quartiles, and the ratio is to the night before.

    `setting` names the hardware class, threads, isolation and the workload's bytes.
    """

    position: int
    revision: str
    subject: str
    committed_at: datetime | None
    setting: str | None
    result: str
    status: str
    median_s: float | None
    low_s: float | None
    high_s: float | None
    verdict: str | None
    ratio: float | None
    ratio_low: float | None
    ratio_high: float | None
    compile_s: float | None
    peak_bytes: int | None
    max_rel_error: float | None


@dataclass(frozen=True, kw_only=True)
class SeriesResponse:
    """`findings` and `alerts` are those that the nights in `rows` raised for this job."""

    series: SeriesRow
    findings: list[FindingRow]
    alerts: list[AlertDocument]
    rows: Page[PointRow]


def list_series(
    database: DatabaseParameter, paging: PageParameter, text: SearchParameter = "", track: TextParameter = ""
) -> Page[SeriesRow]:
    """The jobs that nights have run. `q` is part of a workload, target or pipeline."""
    resolve_tracks(database, track)
    matches = search_tracked_jobs(
        database, track=track, text=text.strip(), limit=paging.limit, offset=paging.offset
    )
    return paging.create_page([_create_series_row(job) for job in matches.items], matches.total_count)


def get_series(
    request: Request,
    database: DatabaseParameter,
    tracked_job_id: Annotated[int, Path(alias="series", ge=0, le=_MAX_INTEGER)],
    first_position: Annotated[int, Query(alias="first", ge=0, le=_MAX_INTEGER)] = 0,
    last_position: Annotated[int, Query(alias="last", ge=0, le=_MAX_INTEGER)] = _MAX_INTEGER,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = _DEFAULT_NIGHT_COUNT,
) -> SeriesResponse:
    """The newest `limit` nights between two positions, in order. `next` leads to older ones."""
    job = find_tracked_job(database, tracked_job_id)
    if job is None:
        raise HTTPException(404, f"There is no series {tracked_job_id}.")
    if is_csv_request(request):
        limit = MAX_CSV_ROWS
    # One more point than the page has shows whether there are older ones, and where they end.
    points = read_history(
        database, job, first_position=first_position, last_position=last_position, limit=limit + 1
    )
    rows = [_create_point_row(point) for point in points]
    older_url = None
    if len(rows) > limit:
        older_url = change_query(request, last=rows.pop(0).position)
    findings = []
    if rows:
        findings = list_tracked_job_findings(
            database, job.id, first_position=rows[0].position, last_position=rows[-1].position
        )
    alerts = read_alerts(database, [finding.alert_id for finding in findings])
    return SeriesResponse(
        series=_create_series_row(job),
        findings=[create_finding_row(finding) for finding in findings],
        alerts=[create_alert_document(alert) for alert in alerts],
        rows=Page(items=rows, total=len(rows), offset=0, next=older_url, previous=None),
    )


def _create_series_row(job: TrackedJobSummary) -> SeriesRow:
    return SeriesRow(
        id=job.id,
        track=job.track,
        workload=job.key.workload,
        target=job.key.target,
        pipeline=job.key.pipeline,
        status=job.status.value,
        median_s=job.median_s,
        result=str(job.result_id),
    )


def _create_point_row(point: HistoryPoint) -> PointRow:
    return PointRow(
        position=point.revision.position,
        revision=point.revision.name,
        subject=point.revision.subject,
        committed_at=point.revision.committed_at,
        setting=_format_conditions(point.conditions) if point.conditions else None,
        result=str(point.result_id),
        status=point.status.value,
        median_s=point.median_s,
        low_s=point.low_s,
        high_s=point.high_s,
        verdict=point.verdict.value if point.verdict else None,
        ratio=point.ratio,
        ratio_low=point.ratio_low,
        ratio_high=point.ratio_high,
        compile_s=point.compile_s,
        peak_bytes=point.peak_bytes,
        max_rel_error=point.max_rel_error,
    )


def _format_conditions(conditions: SeriesConditions) -> str:
    workload_prefix = conditions.workload_id >> _HIDDEN_WORKLOAD_ID_BITS
    return (
        f"{conditions.hardware_class}; threads: {conditions.thread_count}; {conditions.isolation}; "
        f"workload {workload_prefix:06x}"
    )
