"""The list of runs, and the description of a run that the other views share."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from fastapi import HTTPException

from tvmci.dashboard.parameters import DatabaseParameter, Page, PageParameter, SearchParameter
from tvmci.model.run import CountedRun, RunState
from tvmci.reports.phrases import format_toolchain_versions
from tvmci.store.database import Database
from tvmci.store.runs import (
    LAST_RUN_NAME,
    RunCategory,
    count_results,
    find_run,
    list_active_runs,
    search_runs,
)
from tvmci_worker.protocol.errors import UsageError

_CATEGORY_BY_KIND = {
    "": RunCategory.ALL,
    "nights": RunCategory.NIGHTS,
    "follow-ups": RunCategory.FOLLOW_UPS,
    "others": RunCategory.MANUAL,
    "tests": RunCategory.WITH_TESTS,
}


@dataclass(frozen=True, kw_only=True)
class RunRow:
    """A run. A comparison names its two `sides`, and counts each job once, by verdict."""

    id: int
    state: RunState
    title: str
    label: str | None
    tvm: str
    sides: list[str]
    started_at: datetime
    seconds: float
    jobs: int
    done: int
    counts: dict[str, int]
    has_tests: bool


def list_runs(
    database: DatabaseParameter,
    paging: PageParameter,
    text: SearchParameter = "",
    kind: Literal["", "nights", "follow-ups", "others", "tests"] = "",
) -> Page[RunRow]:
    """Runs, the newest first. `q` is part of a title or label."""
    category = _CATEGORY_BY_KIND[kind]
    matches = search_runs(database, text=text, category=category, limit=paging.limit, offset=paging.offset)
    return paging.create_page([create_run_row(counted) for counted in matches.items], matches.total_count)


def resolve_run(database: Database, name: str) -> CountedRun:
    """Return the run that a URL calls `name`, or raise a 404.

    `last` skips a night's follow-ups, which hold only a few jobs.
    """
    if name == LAST_RUN_NAME:
        newest_runs = search_runs(database, category=RunCategory.WITHOUT_FOLLOW_UPS, limit=1).items
        if newest_runs:
            return newest_runs[0]
    try:
        run = find_run(database, name.strip())
    except UsageError:  # its message names the database, which a visitor must not see
        raise HTTPException(404, f"There is no run {name}.") from None
    return CountedRun(run, count_results(database, run.id))


def list_active_run_rows(database: Database) -> list[RunRow]:
    return [create_run_row(counted) for counted in list_active_runs(database)]


def create_run_row(counted: CountedRun) -> RunRow:
    run = counted.run
    job_count = run.job_count // len(run.toolchains)
    return RunRow(
        id=run.id,
        state=run.state,
        title=run.title,
        label=run.label,
        tvm=format_toolchain_versions(run),
        sides=[run.comparison.base, run.comparison.head] if run.comparison else [],
        started_at=run.started_at,
        seconds=run.duration_s,
        jobs=job_count,
        done=job_count if run.state is RunState.FINISHED else sum(counted.counts.values()),
        counts=counted.counts,
        has_tests=run.project is not None,
    )
