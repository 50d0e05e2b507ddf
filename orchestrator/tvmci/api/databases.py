"""Prunes and copies a database."""

from dataclasses import dataclass
from datetime import timedelta

from tvmci.api.option_reader import OptionReader, check_integer, convert_to_text
from tvmci.api.options import DEFAULT_RETENTION_DAYS, MAX_RETENTION_DAYS, PathArgument
from tvmci.common.clock import SYSTEM_CLOCK
from tvmci.store import upkeep
from tvmci.store.database import Database


@dataclass(frozen=True, kw_only=True)
class PruneReport:
    """What `prune_database` deleted or, in a dry run, would delete."""

    dry_run: bool
    runs: int
    samples: int  # the number of results that lose their samples
    logs: int


@dataclass(frozen=True, kw_only=True)
class CopyReport:
    """What `copy_database` copied. The databases' names hold no password."""

    rows: dict[str, int]  # by table
    source_name: str
    destination_name: str


def prune_database(
    *, older_than: int = DEFAULT_RETENTION_DAYS, dry_run: bool = False, db: PathArgument | None = None
) -> PruneReport:
    """Delete the samples and logs of the runs that ended more than `older_than` days ago."""
    reader = OptionReader(dry_run=dry_run, db=db)
    day_count = check_integer("older_than", older_than, minimum=0, maximum=MAX_RETENTION_DAYS)
    is_dry_run = reader.read_flag("dry_run")
    cutoff_time = SYSTEM_CLOCK.read_utc_time() - timedelta(days=day_count)
    with Database(reader.read_text("db"), must_exist=True) as database:
        counts = upkeep.prune_database(database, cutoff_time, dry_run=is_dry_run)
    return PruneReport(
        dry_run=is_dry_run, runs=counts.run_count, samples=counts.sample_count, logs=counts.log_count
    )


def copy_database(destination: PathArgument, *, db: PathArgument | None = None) -> CopyReport:
    """Copy the whole database `db` into the empty database `destination`."""
    source_location = OptionReader(db=db).read_text("db")
    destination_location = convert_to_text("destination", destination)
    with (
        Database(source_location, must_exist=True) as source_database,
        Database(destination_location) as destination_database,
    ):
        return CopyReport(
            rows=upkeep.copy_database(source_database, destination_database),
            source_name=source_database.name,
            destination_name=destination_database.name,
        )
