"""Any two runs side by side."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fastapi import HTTPException

from tvmci.dashboard.parameters import DatabaseParameter, Page, PageParameter, SearchParameter, TextParameter
from tvmci.dashboard.views.cells import RANK_BY_VERDICT, Cell, create_optional_cell
from tvmci.dashboard.views.runs import RunRow, create_run_row, resolve_run
from tvmci.model.run import Run
from tvmci.model.side import Side
from tvmci.store.database import Database
from tvmci.store.result_summaries import ResultSummary, read_result_summaries
from tvmci.store.runs import find_pairing_run, list_runs

_RECENT_RUN_COUNT = 20
# These ranks follow those of the paired verdicts.
_CHANGED_STATUS_RANK = len(RANK_BY_VERDICT)
_UNCHANGED_RANK = _CHANGED_STATUS_RANK + 1


@dataclass(frozen=True, kw_only=True)
class DifferenceRow:
    """`paired` was measured side by side. `unpaired_ratio` only divides two medians, and may be noise."""

    workload: str
    target: str
    pipeline: str
    base: Cell | None
    head: Cell | None
    paired: Cell | None
    unpaired_ratio: float | None
    same_series: bool


@dataclass(frozen=True, kw_only=True)
class CompareResponse:
    """`paired_run` timed the two runs' toolchains in pairs. `recent` lists runs to choose from."""

    base: RunRow | None
    head: RunRow | None
    paired_run: int | None
    recent: list[RunRow]
    rows: Page[DifferenceRow]


class _MatchedJob(NamedTuple):
    """One job's results in the base, the head and the run that paired them."""

    names: tuple[str, str, str]
    base: ResultSummary | None
    head: ResultSummary | None
    paired: ResultSummary | None
    unpaired_ratio: float | None


def compare_runs(
    database: DatabaseParameter,
    paging: PageParameter,
    base: TextParameter = "",
    head: TextParameter = "",
    text: SearchParameter = "",
    show: Literal["", "changes"] = "",
) -> CompareResponse:
    """Any two runs. Name one comparison twice for its own sides. `changes` leaves out what may be noise."""
    recent = [create_run_row(counted) for counted in list_runs(database, _RECENT_RUN_COUNT)]
    if not base.strip() or not head.strip():
        return CompareResponse(
            base=None, head=None, paired_run=None, recent=recent, rows=paging.create_page([], 0)
        )
    counted_base = resolve_run(database, base)
    counted_head = resolve_run(database, head)
    base_run = counted_base.run
    head_run = counted_head.run
    if base_run.id == head_run.id and not head_run.comparison:
        raise HTTPException(400, f"Run {head_run.id} has only one side. Name two runs.")
    pairing_run = find_pairing_run(database, base_run, head_run)
    text = text.strip().lower()
    jobs = [
        job for job in _match_jobs(database, base_run, head_run, pairing_run) if text in job.names[0].lower()
    ]
    if show == "changes":
        jobs = [job for job in jobs if _get_sort_key(job)[0] < _UNCHANGED_RANK]
    return CompareResponse(
        base=create_run_row(counted_base),
        head=create_run_row(counted_head),
        paired_run=pairing_run.id if pairing_run else None,
        recent=recent,
        rows=paging.convert_page(sorted(jobs, key=_get_sort_key), _create_row),
    )


def _match_jobs(
    database: Database, base_run: Run, head_run: Run, pairing_run: Run | None
) -> list[_MatchedJob]:
    """Match the runs' results by name. The head's jobs come first, then those that only the base has."""
    head_summaries = read_result_summaries(database, head_run)
    heads = {summary.names: summary for summary in head_summaries}
    is_same_run = base_run.id == head_run.id
    if is_same_run:  # the sides may differ in target or pipeline, so a base goes by the names of its head
        base_summaries = read_result_summaries(database, base_run, Side.BASE)
        bases_by_number = {summary.job_number: summary for summary in base_summaries}
        bases = {head.names: bases_by_number[head.peer_number] for head in head_summaries if head.peer_number}
    else:
        bases = {summary.names: summary for summary in read_result_summaries(database, base_run)}
    if pairing_run is None:
        paired_summaries = []
    elif pairing_run.id == head_run.id:
        paired_summaries = head_summaries
    else:
        paired_summaries = read_result_summaries(database, pairing_run)
    paired = {summary.names: summary for summary in paired_summaries if summary.verdict}

    jobs = []
    for names in heads | bases:
        base = bases.get(names)
        head = heads.get(names)
        unpaired_ratio = None if is_same_run else _divide_medians(base, head)
        jobs.append(_MatchedJob(names, base, head, paired.get(names), unpaired_ratio))
    return jobs


def _divide_medians(base: ResultSummary | None, head: ResultSummary | None) -> float | None:
    if base and head and base.median_s and head.median_s:
        return head.median_s / base.median_s
    return None


def _get_sort_key(job: _MatchedJob) -> tuple[int, float]:
    """Rank paired changes first and other changes of status next, each with the larger ratio first."""
    if job.paired and job.paired.verdict in RANK_BY_VERDICT:
        return RANK_BY_VERDICT[job.paired.verdict], -abs(math.log(job.paired.ratio or 1))
    has_same_status = job.base and job.head and job.base.status == job.head.status
    rank = _UNCHANGED_RANK if has_same_status else _CHANGED_STATUS_RANK
    return rank, -abs(math.log(job.unpaired_ratio or 1))


def _create_row(job: _MatchedJob) -> DifferenceRow:
    workload, target, pipeline = job.names
    return DifferenceRow(
        workload=workload,
        target=target,
        pipeline=pipeline,
        base=create_optional_cell(job.base),
        head=create_optional_cell(job.head),
        paired=create_optional_cell(job.paired),
        unpaired_ratio=job.unpaired_ratio,
        same_series=bool(job.base and job.head and job.base.series_id == job.head.series_id),
    )
