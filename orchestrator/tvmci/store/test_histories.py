"""How long each pytest test took, when it last failed, and how often it was flaky."""

from collections.abc import Sequence

import sqlalchemy as sa

from tvmci.model.job import TestJob
from tvmci.model.pytest_project import TestHistory
from tvmci.model.result import Result
from tvmci.store.database import Database
from tvmci.store.row_ids import compute_content_id
from tvmci.store.schema import tests
from tvmci.store.statements import create_conflict_aware_insert
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.status import Phase, Status


def create_history_row(job: TestJob, result: Result) -> JsonObject:
    """Create the row of `tests` that a history of only `result` would have. The test must have run."""
    is_flaky = result.status is Status.FLAKY
    return {
        "id": compute_content_id(job.project_name, result.workload),
        "project": job.project_name,
        "name": result.workload,
        "last_run": result.run_id,
        "seconds": result.phases_s[Phase.RUN.value],
        "results": 0 if result.status is Status.SKIPPED else 1,
        "flaky": 1 if is_flaky else 0,
        "since_failure": 0 if is_flaky or result.is_new_failure else None,
    }


def merge_history_rows(connection: sa.Connection, rows: Sequence[JsonObject]) -> None:
    """Add `rows` from `create_history_row` to the histories. A run counts once if a spool repeats it."""
    if not rows:
        return
    insert = create_conflict_aware_insert(connection, tests)
    new_row = insert.excluded
    merged_values = {
        "last_run": new_row.last_run,
        "seconds": new_row.seconds,
        "results": tests.c.results + new_row.results,
        "flaky": tests.c.flaky + new_row.flaky,
        "since_failure": sa.func.coalesce(new_row.since_failure, tests.c.since_failure + 1),
    }
    is_another_run = tests.c.last_run != new_row.last_run
    merge = insert.on_conflict_do_update(index_elements=["id"], set_=merged_values, where=is_another_run)
    connection.execute(merge, rows)


def read_test_histories(database: Database, project_name: str) -> dict[str, TestHistory]:
    """Return the history of each test of the project `project_name`, by its node id."""
    columns = tests.c["name", "seconds", "results", "flaky", "since_failure"]
    with database.transaction() as connection:
        rows = connection.execute(sa.select(*columns).where(tests.c.project == project_name)).all()
    return {
        row.name: TestHistory(
            duration_s=row.seconds,
            result_count=row.results,
            flaky_count=row.flaky,
            results_since_failure=row.since_failure,
        )
        for row in rows
    }
