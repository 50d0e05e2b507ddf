"""Prunes and copies a whole database."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from tvmci.model.result import ResultId
from tvmci.store.alerts import IS_ACTIVE
from tvmci.store.database import Database
from tvmci.store.runs import list_active_runs
from tvmci.store.schema import alerts, comparisons, findings, logs, metadata, nights, runs, samples, tracks
from tvmci.store.statements import count_rows
from tvmci.store.tracks import try_lock_track
from tvmci_worker.protocol.errors import UsageError

_COPY_BATCH_SIZE = 2_000


@dataclass
class PruneCounts:
    """The runs that pruning changes, and the rows of `samples` and `logs` that it deletes."""

    run_count: int = 0
    sample_count: int = 0
    log_count: int = 0


def prune_database(database: Database, before: datetime, *, dry_run: bool) -> PruneCounts:
    """Delete the samples, pairs' ratios and logs of the runs that ended `before`; with `dry_run`, only count.

    Each track's newest night stays whole, and so do the runs that active alerts cite. Each run is one
    transaction, so that no driver waits long.
    """
    counts = PruneCounts()
    for run_id in _list_prunable_run_ids(database, before):
        with database.transaction(write=not dry_run) as connection:
            sample_count = count_rows(connection, samples, samples.c.run_id == run_id)
            log_count = count_rows(connection, logs, logs.c.run_id == run_id)
            if sample_count == 0 and log_count == 0:
                continue
            counts.run_count += 1
            counts.sample_count += sample_count
            counts.log_count += log_count
            if not dry_run:
                _prune_run(connection, run_id)
    if counts.run_count and not dry_run:
        database.reclaim_space()
    return counts


def _list_prunable_run_ids(database: Database, before: datetime) -> list[int]:
    cited_results = sa.select(findings.c.result).join(alerts).where(IS_ACTIVE, findings.c.result.is_not(None))
    newest_night = sa.select(nights.c.run_id).where(nights.c.track_id == tracks.c.id)
    newest_night = newest_night.order_by(nights.c.position.desc()).limit(1)
    with database.transaction() as connection:
        kept_ids = {ResultId.parse(text).run_id for text in connection.scalars(cited_results)}
        kept_ids.update(connection.scalars(sa.select(newest_night.scalar_subquery()).select_from(tracks)))
        old_ids = set(connection.scalars(sa.select(runs.c.id).where(runs.c.heartbeat_at < before)))
    return sorted(old_ids - kept_ids)


def _prune_run(connection: sa.Connection, run_id: int) -> None:
    connection.execute(sa.delete(samples).where(samples.c.run_id == run_id))
    connection.execute(sa.delete(logs).where(logs.c.run_id == run_id))
    # A comparison without an interval keeps its few ratios, since reports count them.
    has_interval = (comparisons.c.run_id == run_id) & comparisons.c.ratio_low.is_not(None)
    connection.execute(sa.update(comparisons).where(has_interval).values(ratios=[]))


def copy_database(source: Database, destination: Database) -> dict[str, int]:
    """Copy one snapshot of `source` in one transaction, with its ids. Return the number of rows by table.

    Raises `UsageError` if a run or a night is writing to `source`, or if `destination` is not empty.
    """
    _check_copyable(source, destination)
    with source.transaction() as reader, destination.transaction(write=True) as writer:
        if not source.is_sqlite:
            reader.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        if any(writer.execute(table.select().limit(1)).first() for table in metadata.sorted_tables):
            raise UsageError(f"{destination.name} already holds runs; copy into a new database")
        row_counts = {table.name: _copy_table(table, reader, writer) for table in metadata.sorted_tables}
        if not destination.is_sqlite:
            _advance_id_sequences(writer)
            writer.exec_driver_sql(f"ANALYZE {', '.join(metadata.tables)}")
    return row_counts


def _check_copyable(source: Database, destination: Database) -> None:
    if active_runs := list_active_runs(source):
        run_id = active_runs[0].run.id
        raise UsageError(f"run {run_id} is still writing to {source.name}; copy when it has ended")
    if source.url == destination.url:
        raise UsageError(f"that would copy {source.name} onto itself; --db names the source")
    with source.transaction() as connection:
        track_names = connection.scalars(sa.select(tracks.c.name)).all()
    for track in track_names:
        with try_lock_track(source, track) as is_idle:
            if not is_idle:
                raise UsageError(f"tvmci nightly is running the track {track}; copy when it has ended")


def _copy_table(table: sa.Table, reader: sa.Connection, writer: sa.Connection) -> int:
    row_count = 0
    query = table.select().execution_options(yield_per=_COPY_BATCH_SIZE)
    for rows in reader.execute(query).mappings().partitions():
        writer.execute(table.insert(), [dict(row) for row in rows])
        row_count += len(rows)
    return row_count


def _advance_id_sequences(connection: sa.Connection) -> None:
    """Make PostgreSQL's next ids follow the copied ones. SQLite does that by itself."""
    for table in (runs, alerts):
        sequence = sa.func.pg_get_serial_sequence(table.name, "id")
        connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.id))))
