"""Reads and writes alerts and their findings."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from tvmci.model.alert import (
    IMPROVEMENT_KINDS,
    Alert,
    AlertGroup,
    AlertKind,
    AlertMark,
    AlertRecord,
    AlertState,
    Finding,
)
from tvmci.model.job import JobKey
from tvmci.model.result import ResultId
from tvmci.store.database import Database
from tvmci.store.results import decode_job_key
from tvmci.store.row_ids import compute_track_id, compute_tracked_job_id
from tvmci.store.schema import alerts, findings, nights, tracks, watches
from tvmci.store.statements import Condition, Matches, Row, count_rows, match_substring
from tvmci_worker.protocol.json_codec import JsonObject

_MAX_ANNOUNCEMENT_AGE = timedelta(days=7)  # an alert that could not be announced for longer is out of date
_MAX_ANNOUNCED_ALERTS = 1_000

# An alert's `AlertState`. Each mark has the state with the same value.
_STATE = sa.case(
    (alerts.c.kind.in_(IMPROVEMENT_KINDS), AlertState.NEWS.value),
    (alerts.c.mark.in_([AlertMark.EXPECTED, AlertMark.INVALID]), alerts.c.mark),
    (~alerts.c.is_open, AlertState.CLOSED.value),
    else_=sa.func.coalesce(alerts.c.mark, AlertState.OPEN.value),
)
# The state implies `is_open`, but only the column has an index.
IS_ACTIVE = alerts.c.is_open & _STATE.in_([AlertState.OPEN.value, AlertState.ACKNOWLEDGED.value])
_FINDINGS_WITH_KEYS = sa.select(findings, *watches.c["workload", "target", "pipeline", "kind"]).join_from(
    findings, watches
)


@dataclass(frozen=True, kw_only=True)
class StoredFinding:
    """A finding, with its alert and its job."""

    alert_id: int
    tracked_job_id: int
    key: JobKey
    finding: Finding

    @property
    def result_id(self) -> ResultId | None:
        return self.finding.result_id


def match_track(track: str) -> Condition:
    """Build the condition that an alert belongs to `track`."""
    return alerts.c.track_id == compute_track_id(track)


def read_alert_groups(database: Database, track: str, closed_after: int) -> list[AlertGroup]:
    """Return the alerts of `track` that are open or closed after the position `closed_after`, by id."""
    # A union, so that each half uses its own index.
    alert_ids = sa.union(
        sa.select(alerts.c.id).where(match_track(track), alerts.c.is_open),
        sa.select(alerts.c.id).where(match_track(track), alerts.c.closed > closed_after),
    )
    query = (
        _FINDINGS_WITH_KEYS.add_columns(alerts.c.kind.label("alert_kind"), alerts.c.cause, alerts.c.mark)
        .join(alerts, alerts.c.id == findings.c.alert_id)
        .where(alerts.c.id.in_(alert_ids))
        .order_by(alerts.c.id)
    )
    groups: dict[int, AlertGroup] = {}
    with database.transaction() as connection:
        for row in connection.execute(query):
            if row.alert_id not in groups:
                mark = AlertMark(row.mark) if row.mark else None
                groups[row.alert_id] = AlertGroup(
                    AlertKind(row.alert_kind), row.cause, id=row.alert_id, mark=mark
                )
            groups[row.alert_id].findings[decode_job_key(row)] = _decode_finding(row)
    return list(groups.values())


def save_alert_records(database: Database, track: str, records: Iterable[AlertRecord]) -> None:
    """Like `write_alert_records`, in a transaction of its own."""
    with database.transaction(write=True) as connection:
        write_alert_records(connection, track, records)


def write_alert_records(connection: sa.Connection, track: str, records: Iterable[AlertRecord]) -> None:
    """Insert or update each alert with its findings, keeping its mark, note and link.

    New alerts are numbered in order of severity, and each new group is given its `id`.
    """
    kinds = list(AlertKind)
    for record in sorted(records, key=lambda record: kinds.index(record.group.kind)):
        group = record.group
        columns = {
            "title": record.title,
            "workloads": record.workloads,
            "size": len(group.findings),
            "since": group.since,
            "until": group.until,
            "closed": group.closed_position,
            "is_open": group.closed_position is None,
        }
        if group.id is None:
            group.id = insert_alert(connection, track, group.kind, group.cause, columns)
        else:
            connection.execute(sa.update(alerts).where(alerts.c.id == group.id).values(columns))
            connection.execute(sa.delete(findings).where(findings.c.alert_id == group.id))
        finding_rows = [
            _create_finding_row(group.id, compute_tracked_job_id(track, key), finding)
            for key, finding in group.findings.items()
        ]
        connection.execute(sa.insert(findings), finding_rows)


def insert_alert(
    connection: sa.Connection, track: str, kind: AlertKind, cause: str, columns: JsonObject
) -> int:
    """Insert an unannounced alert that is raised now and has the other `columns`. Return its id."""
    row = {
        "track_id": compute_track_id(track),
        "kind": kind,
        "cause": cause,
        "raised_at": datetime.now(UTC),
        "announced": False,
        **columns,
    }
    alert_id: int = connection.execute(sa.insert(alerts).returning(alerts.c.id), row).scalar_one()
    return alert_id


def mark_alert(
    database: Database, alert_id: int, mark: AlertMark | None, *, note: str | None, link: str | None
) -> None:
    """Set an alert's `mark`, or remove it with None. A `note` or `link` of None stays, and "" is removed."""
    columns: JsonObject = {"mark": mark, "marked_at": datetime.now(UTC)}
    if note is not None:
        columns["note"] = note or None
    if link is not None:
        columns["link"] = link or None
    _update_alerts(database, [alert_id], columns)


def mark_announced(database: Database, alert_ids: Collection[int]) -> None:
    """Take `alert_ids` out of `list_unannounced_alerts`."""
    _update_alerts(database, alert_ids, {"announced": True})


def mark_diagnosed(database: Database, alert_id: int, result_id: ResultId) -> None:
    """Record that `result_id` was examined, even if in vain, so that the next night does not try again."""
    _update_alerts(database, [alert_id], {"diagnosed": str(result_id)})


def get_newest_alert_id(database: Database) -> int:
    """Return the highest id of an alert on any track, or 0."""
    with database.transaction() as connection:
        return connection.scalar(sa.select(sa.func.max(alerts.c.id))) or 0


def read_alerts(database: Database, alert_ids: Collection[int]) -> list[Alert]:
    """Return those of `alert_ids` that exist, the newest first."""
    with database.transaction() as connection:
        return select_alerts(connection, alerts.c.id.in_(alert_ids))


def list_raised_alerts(database: Database, track: str, after_id: int) -> list[Alert]:
    """Return the alerts of `track` that were raised after the alert `after_id`, the oldest first."""
    return _list_oldest_first(database, match_track(track), alerts.c.id > after_id)


def list_active_alerts(database: Database, track: str) -> list[Alert]:
    """Return the open and acknowledged alerts of `track`, the oldest first."""
    return _list_oldest_first(database, match_track(track), IS_ACTIVE)


def list_unannounced_alerts(database: Database, track: str | None) -> list[Alert]:
    """Return the recent, unmarked alerts that are yet to be announced, the oldest first.

    They are those of `track` or, without one, the missed nights of all tracks.
    """
    is_missed_night = alerts.c.kind == AlertKind.NO_NIGHT
    return _list_oldest_first(
        database,
        ~alerts.c.announced,
        alerts.c.mark.is_(None),
        alerts.c.raised_at > datetime.now(UTC) - _MAX_ANNOUNCEMENT_AGE,
        alerts.c.is_open | ~is_missed_night,
        match_track(track) if track else is_missed_night,
        limit=_MAX_ANNOUNCED_ALERTS,
    )


def search_alerts(
    database: Database,
    *,
    track: str = "",
    kind: AlertKind | None = None,
    state: AlertState | None = None,
    only_active: bool = False,
    text: str = "",
    limit: int,
    offset: int = 0,
) -> Matches[Alert]:
    """Return the alerts that pass each filter that is given, the newest first.

    `text` is searched for in an alert's title, cause and note, and in its findings' workloads.
    """
    conditions = []
    if track:
        conditions.append(match_track(track))
    if kind:
        conditions.append(alerts.c.kind == kind)
    if state:
        conditions.append(_STATE.in_([state.value]))
    if only_active:
        conditions.append(IS_ACTIVE)
    if text:
        ids_by_workload = (
            sa.select(findings.c.alert_id).join(watches).where(match_substring(text, watches.c.workload))
        )
        has_text = match_substring(text, alerts.c.title, alerts.c.cause, alerts.c.note)
        conditions.append(has_text | alerts.c.id.in_(ids_by_workload))
    # The window function gives the total with the page, so the text is searched only once.
    query = sa.select(alerts.c.id, sa.func.count().over().label("total_count")).where(*conditions)
    with database.transaction() as connection:
        rows = connection.execute(query.order_by(alerts.c.id.desc()).limit(limit).offset(offset)).all()
        if not rows:
            return Matches([], total_count=count_rows(connection, alerts, *conditions) if offset else 0)
        items = select_alerts(connection, alerts.c.id.in_([row.id for row in rows]))
        return Matches(items, total_count=rows[0].total_count)


def select_alerts(connection: sa.Connection, *conditions: Condition, limit: int | None = None) -> list[Alert]:
    """Return the newest `limit` alerts that meet `conditions`, which may name only the table `alerts`."""
    # The alerts are chosen first, so that only those are joined with their nights.
    chosen_ids = sa.select(alerts.c.id).where(*conditions).order_by(alerts.c.id.desc()).limit(limit)
    query = sa.select(alerts, tracks.c.name.label("track"), _STATE.label("state")).join_from(alerts, tracks)
    positions_by_label = {
        "base_revision": alerts.c.since,
        "revision": alerts.c.until,
        "closing_revision": alerts.c.closed,
    }
    for label, position in positions_by_label.items():
        night = nights.alias()
        is_at_position = (night.c.track_id == alerts.c.track_id) & (night.c.position == position)
        query = query.outerjoin(night, is_at_position).add_columns(night.c.revision.label(label))
    query = query.where(alerts.c.id.in_(chosen_ids.correlate(None))).order_by(alerts.c.id.desc())
    return [_decode_alert(row) for row in connection.execute(query)]


def list_findings(database: Database, alert_id: int, *, limit: int, offset: int = 0) -> list[StoredFinding]:
    """Return the findings of `alert_id`: the open ones first, and among those the largest change."""
    ratio = findings.c.ratio
    magnitude = sa.case((ratio < 1, 1 / ratio), else_=sa.func.coalesce(ratio, 1))
    query = (
        _FINDINGS_WITH_KEYS.where(findings.c.alert_id == alert_id)
        .order_by(findings.c.closed.is_not(None), magnitude.desc(), watches.c.workload, watches.c.id)
        .limit(limit)
        .offset(offset)
    )
    with database.transaction() as connection:
        return [_decode_stored_finding(row) for row in connection.execute(query)]


def list_tracked_job_findings(
    database: Database, tracked_job_id: int, *, first_position: int, last_position: int
) -> list[StoredFinding]:
    """Return one job's findings whose `until` is within the two positions, in that order."""
    query = _FINDINGS_WITH_KEYS.where(
        findings.c.watch_id == tracked_job_id, findings.c.until.between(first_position, last_position)
    )
    with database.transaction() as connection:
        return [_decode_stored_finding(row) for row in connection.execute(query.order_by(findings.c.until))]


def _list_oldest_first(database: Database, *conditions: Condition, limit: int | None = None) -> list[Alert]:
    with database.transaction() as connection:
        return select_alerts(connection, *conditions, limit=limit)[::-1]


def _update_alerts(database: Database, alert_ids: Collection[int], columns: JsonObject) -> None:
    with database.transaction(write=True) as connection:
        connection.execute(sa.update(alerts).where(alerts.c.id.in_(alert_ids)).values(columns))


def _decode_alert(row: Row) -> Alert:
    return Alert(
        id=row.id,
        track=row.track,
        kind=AlertKind(row.kind),
        state=AlertState(row.state),
        title=row.title,
        cause=row.cause,
        workloads=row.workloads,
        finding_count=row.size,
        base_revision=row.base_revision,
        revision=row.revision,
        closing_revision=row.closing_revision,
        raised_at=row.raised_at,
        mark=AlertMark(row.mark) if row.mark else None,
        note=row.note,
        link=row.link,
        marked_at=row.marked_at,
        diagnosed_result_id=ResultId.parse(row.diagnosed) if row.diagnosed else None,
        diagnosis_headline=row.diagnosis,
    )


def _create_finding_row(alert_id: int, tracked_job_id: int, finding: Finding) -> JsonObject:
    return {
        "alert_id": alert_id,
        "watch_id": tracked_job_id,
        "since": finding.since,
        "until": finding.until,
        "closed": finding.closed_position,
        "result": str(finding.result_id) if finding.result_id else None,
        "message": finding.message,
        "ratio": finding.ratio,
        "ratio_low": finding.ratio_low,
        "ratio_high": finding.ratio_high,
        "error_before": finding.error_before,
    }


def _decode_finding(row: Row) -> Finding:
    return Finding(
        since=row.since,
        until=row.until,
        closed_position=row.closed,
        result_id=ResultId.parse(row.result) if row.result else None,
        message=row.message,
        ratio=row.ratio,
        ratio_low=row.ratio_low,
        ratio_high=row.ratio_high,
        error_before=row.error_before,
    )


def _decode_stored_finding(row: Row) -> StoredFinding:
    return StoredFinding(
        alert_id=row.alert_id,
        tracked_job_id=row.watch_id,
        key=decode_job_key(row),
        finding=_decode_finding(row),
    )
