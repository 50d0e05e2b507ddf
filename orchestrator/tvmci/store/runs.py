"""Finds, lists and cancels runs."""

from enum import Enum, auto

import sqlalchemy as sa

from tvmci.model.comparison import ComparisonKind, Verdict
from tvmci.model.run import CountedRun, Run, RunKind, RunState
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainInfo
from tvmci.store import stored_forms
from tvmci.store.database import Database
from tvmci.store.driver_identity import find_live_driver
from tvmci.store.row_ids import compute_content_id
from tvmci.store.schema import comparisons, nights, results, runs, toolchains
from tvmci.store.statements import Condition, Matches, Row, count_rows, match_substring
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.status import Status

LAST_RUN_NAME = "last"

_MAX_ID_DIGITS = 9  # more would overflow PostgreSQL's integer
_MAX_ACTIVE_RUNS = 200
_MAX_PAIRING_CANDIDATES = 20
_HEAD_TOOLCHAINS = toolchains.alias("head")
_BASE_TOOLCHAINS = toolchains.alias("base")
_NEWEST_RUNS = (
    sa.select(
        runs,
        *(column.label(f"head_{column.name}") for column in _HEAD_TOOLCHAINS.c),
        *(column.label(f"base_{column.name}") for column in _BASE_TOOLCHAINS.c),
    )
    .join_from(runs, _HEAD_TOOLCHAINS, runs.c.toolchain_id == _HEAD_TOOLCHAINS.c.id)
    .outerjoin(_BASE_TOOLCHAINS, runs.c.base_toolchain_id == _BASE_TOOLCHAINS.c.id)
    .order_by(runs.c.id.desc())
)


class RunCategory(Enum):
    """A set of runs that `search_runs` can be limited to."""

    ALL = auto()
    MANUAL = auto()
    NIGHTS = auto()  # the run that each stored night cites
    FOLLOW_UPS = auto()  # all other runs that nights made
    WITHOUT_FOLLOW_UPS = auto()
    WITH_TESTS = auto()  # apart from follow-ups


def find_run(database: Database, name: str) -> Run:
    """Return the run that a user calls `name`: an id, or `last`. Raises `UsageError` if there is none."""
    if name == LAST_RUN_NAME:
        run = _find_newest_run(database)
        if run is None:
            raise UsageError(f"{database.name} has no runs; `tvmci runs` lists them")
        return run
    if not name.isdecimal() or len(name) > _MAX_ID_DIGITS:
        raise UsageError(f"{name!r} is not a run's id; `tvmci runs` lists them")
    return get_run(database, int(name))


def get_run(database: Database, run_id: int) -> Run:
    """Return the run `run_id`. Raises `UsageError` if there is none."""
    is_valid_id = 0 < run_id < 10**_MAX_ID_DIGITS
    run = _find_newest_run(database, runs.c.id == run_id) if is_valid_id else None
    if run is None:
        raise UsageError(f"{database.name} has no run {run_id}; `tvmci runs` lists them")
    return run


def find_requested_run(database: Database, label: str, request_key: str) -> Run | None:
    """Return the newest run that a night made with `label` and `request_key`, if there is one."""
    return _find_newest_run(database, runs.c.label == label, runs.c.request_key == request_key)


def list_runs(database: Database, limit: int) -> list[CountedRun]:
    """Return the newest `limit` runs, the newest first."""
    with database.transaction() as connection:
        return _select_counted_runs(connection, limit=limit)


def list_active_runs(database: Database) -> list[CountedRun]:
    """Return the runs that a live driver holds, the newest first."""
    with database.transaction() as connection:
        held_runs = _select_counted_runs(connection, runs.c.driver.is_not(None), limit=_MAX_ACTIVE_RUNS)
    return [counted for counted in held_runs if counted.run.state is RunState.RUNNING]


def search_runs(
    database: Database,
    *,
    text: str = "",
    category: RunCategory = RunCategory.ALL,
    limit: int,
    offset: int = 0,
) -> Matches[CountedRun]:
    """Return the runs in `category` whose title or label contains `text`, the newest first."""
    conditions = [match_substring(text, runs.c.title, runs.c.label), _match_category(category)]
    with database.transaction() as connection:
        items = _select_counted_runs(connection, *conditions, limit=limit, offset=offset)
        return Matches(items, total_count=count_rows(connection, runs, *conditions))


def find_pairing_run(database: Database, base: Run, head: Run) -> Run | None:
    """Return a comparison that timed the toolchains of `base` and `head` in pairs, if there is one.

    That is `head` itself where possible, and otherwise the largest of the recent ones.
    """
    if head.comparison and base.id == head.id:
        return head
    if _compares_toolchains(head) and head.toolchains.base == base.toolchains.head:
        return head
    query = _NEWEST_RUNS.where(
        runs.c.base_toolchain_id == compute_toolchain_id(base.toolchains.head),
        runs.c.toolchain_id == compute_toolchain_id(head.toolchains.head),
    )
    with database.transaction() as connection:
        rows = connection.execute(query.limit(_MAX_PAIRING_CANDIDATES)).all()
    candidates = filter(_compares_toolchains, map(_decode_run, rows))
    return max(candidates, key=lambda run: run.job_count, default=None)


def count_results(database: Database, run_id: int) -> dict[str, int]:
    """Return the `CountedRun.counts` of the run `run_id`, which must exist."""
    with database.transaction() as connection:
        return _select_counted_runs(connection, runs.c.id == run_id, limit=1)[0].counts


def select_result_counts(connection: sa.Connection, run_id: int, *, is_comparison: bool) -> dict[str, int]:
    """Count a run's stored comparisons by verdict, or its results by status, in the order of the enum."""
    column = comparisons.c.verdict if is_comparison else results.c.status
    names = [member.value for member in (Verdict if is_comparison else Status)]
    query = sa.select(column, sa.func.count()).where(column.table.c.run_id == run_id).group_by(column)
    counts: dict[str, int] = dict(connection.execute(query).all())
    return {name: counts[name] for name in names if name in counts}


def request_cancel(database: Database, run_id: int) -> None:
    """Ask the driver of the run `run_id` to stop, which it learns at its next heartbeat."""
    with database.transaction(write=True) as connection:
        connection.execute(sa.update(runs).where(runs.c.id == run_id).values(cancel_requested=True))


def compute_toolchain_id(toolchain: ToolchainInfo) -> int:
    """Return the id of the row that `toolchain` has in `toolchains`."""
    return compute_content_id(stored_forms.encode_toolchain_info(toolchain))


def _compares_toolchains(run: Run) -> bool:
    return run.comparison is not None and run.comparison.kind is ComparisonKind.TOOLCHAIN


def _match_category(category: RunCategory) -> Condition:
    is_manual = runs.c.kind == RunKind.MANUAL
    is_night = runs.c.id.in_(sa.select(nights.c.run_id))
    match category:
        case RunCategory.ALL:
            return sa.true()
        case RunCategory.MANUAL:
            return is_manual
        case RunCategory.NIGHTS:
            return is_night
        case RunCategory.FOLLOW_UPS:
            return ~is_manual & ~is_night
        case RunCategory.WITHOUT_FOLLOW_UPS:
            return is_manual | is_night
        case RunCategory.WITH_TESTS:
            return (is_manual | is_night) & runs.c.project.is_not(None)


def _find_newest_run(database: Database, *conditions: Condition) -> Run | None:
    with database.transaction() as connection:
        row = connection.execute(_NEWEST_RUNS.where(*conditions).limit(1)).first()
    return None if row is None else _decode_run(row)


def _select_counted_runs(
    connection: sa.Connection, *conditions: Condition, limit: int, offset: int = 0
) -> list[CountedRun]:
    counted_runs = []
    for row in connection.execute(_NEWEST_RUNS.where(*conditions).limit(limit).offset(offset)).all():
        counts = row.counts
        if counts is None:
            counts = select_result_counts(connection, row.id, is_comparison=bool(row.contrast))
        counted_runs.append(CountedRun(_decode_run(row), counts))
    return counted_runs


def _decode_run(row: Row) -> Run:
    base_toolchain = _decode_toolchain(row, "base_") if row.contrast else None
    return Run(
        id=row.id,
        state=_get_state(row),
        title=row.title,
        started_at=row.started_at,
        duration_s=row.seconds,
        job_count=row.jobs,
        toolchains=BySide(base=base_toolchain, head=_decode_toolchain(row, "head_")),
        target_names=row.target_names,
        known_failures_path=row.known_failures,
        kind=RunKind(row.kind),
        label=row.label,
        comparison=stored_forms.decode_comparison_spec(row.contrast) if row.contrast else None,
        repeat_command=row.repeat,
        project=stored_forms.decode_project(row.project) if row.project else None,
    )


def _decode_toolchain(row: Row, prefix: str) -> ToolchainInfo:
    stored = {column.name: row._mapping[prefix + column.name] for column in toolchains.c}
    return stored_forms.decode_toolchain_info(stored)


def _get_state(row: Row) -> RunState:
    if find_live_driver(row):
        return RunState.RUNNING
    return RunState.FINISHED if row.finished else RunState.INTERRUPTED
