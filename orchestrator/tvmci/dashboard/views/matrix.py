"""One run's results, as a matrix of workloads by target and as a flat list."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException

from tvmci.common.errors import suggest_name
from tvmci.dashboard.parameters import (
    DatabaseParameter,
    Page,
    PageParameter,
    RunNameParameter,
    SearchParameter,
    TextParameter,
)
from tvmci.dashboard.views.cells import (
    LAST_RANK,
    Cell,
    count_statuses,
    create_cell,
    create_optional_cell,
    format_failure,
    get_result_rank,
)
from tvmci.dashboard.views.runs import RunRow, create_run_row, resolve_run
from tvmci.model.comparison import Verdict
from tvmci.store.result_summaries import PENDING_STATUS, ResultSummary, read_result_summaries
from tvmci_worker.protocol.status import Status

_ANY_FAILURE = "failing"
_STATUS_CHOICES = ["", _ANY_FAILURE, PENDING_STATUS, *map(str, Status), *map(str, Verdict)]


@dataclass(frozen=True, kw_only=True)
class MatrixColumn:
    """A target, by its canonical text and by the user's `name` for it, with a pipeline."""

    target: str
    name: str
    pipeline: str


@dataclass(frozen=True, kw_only=True)
class MatrixRow:
    """`cells` has an item for each column, which is null if no such job was planned."""

    workload: str
    cells: list[Cell | None]


@dataclass(frozen=True, kw_only=True)
class MatrixResponse:
    """`statuses` counts all the run's workload jobs, whatever the filters."""

    run: RunRow
    statuses: dict[str, int]
    targets: dict[str, str]
    columns: list[MatrixColumn]
    rows: Page[MatrixRow]


class ResultFilter:
    """The query parameters that choose among a run's results. An empty one matches every result."""

    def __init__(
        self,
        text: SearchParameter = "",
        target: TextParameter = "",
        status: TextParameter = "",
        cause: TextParameter = "",
    ) -> None:
        self._text = text.strip().lower()
        self._target = target
        self._status = status
        self._cause = cause

    def filter_results(self, summaries: list[ResultSummary]) -> list[ResultSummary]:
        """Return the matching `summaries`. Raises a 400 for an unknown status."""
        if self._status not in _STATUS_CHOICES:
            suggestion = suggest_name(self._status, _STATUS_CHOICES)
            raise HTTPException(400, f"There is no status or verdict {self._status!r}{suggestion}.")
        if self._text:
            summaries = [summary for summary in summaries if self._text in summary.workload.lower()]
        if self._target:
            summaries = [summary for summary in summaries if summary.target == self._target]
        if self._status == _ANY_FAILURE:
            summaries = [summary for summary in summaries if summary.cause]
        elif self._status:
            summaries = [
                summary for summary in summaries if self._status in (summary.status, summary.verdict)
            ]
        if self._cause:
            summaries = [summary for summary in summaries if format_failure(summary) == self._cause]
        return summaries

    def matches_target(self, target: str) -> bool:
        return self._target in ("", target)


FilterParameter = Annotated[ResultFilter, Depends()]


def list_results(
    database: DatabaseParameter,
    paging: PageParameter,
    run_name: RunNameParameter,
    result_filter: FilterParameter,
) -> Page[Cell]:
    """A run's results in brief; of a comparison, the head's. `status` can be a verdict, or `failing`."""
    summaries = read_result_summaries(database, resolve_run(database, run_name).run)
    return paging.convert_page(result_filter.filter_results(summaries), create_cell)


def get_matrix(
    database: DatabaseParameter,
    paging: PageParameter,
    run_name: RunNameParameter,
    result_filter: FilterParameter,
) -> MatrixResponse:
    """A run's workloads by target: what changed first, then what fails. `run` is an id, or `last`."""
    counted = resolve_run(database, run_name)
    target_names = counted.run.target_names
    summaries = [summary for summary in read_result_summaries(database, counted.run) if not summary.is_test]
    columns = [
        MatrixColumn(target=target, name=target_names[target], pipeline=pipeline)
        for target, pipeline in dict.fromkeys((summary.target, summary.pipeline) for summary in summaries)
        if result_filter.matches_target(target)
    ]
    workloads = _sort_workloads(result_filter.filter_results(summaries))
    page_workloads = set(paging.select_items(workloads))
    summaries_by_names = {
        summary.names: summary for summary in summaries if summary.workload in page_workloads
    }

    def create_row(workload: str) -> MatrixRow:
        row = [summaries_by_names.get((workload, column.target, column.pipeline)) for column in columns]
        return MatrixRow(workload=workload, cells=[create_optional_cell(summary) for summary in row])

    return MatrixResponse(
        run=create_run_row(counted),
        statuses=count_statuses(summary.status for summary in summaries),
        targets=target_names,
        columns=columns,
        rows=paging.convert_page(workloads, create_row),
    )


def _sort_workloads(summaries: list[ResultSummary]) -> list[str]:
    """Sort the workloads' names by their most urgent result, and then alphabetically."""
    ranks: dict[str, int] = {}
    for summary in summaries:
        ranks[summary.workload] = min(get_result_rank(summary), ranks.get(summary.workload, LAST_RANK))
    return sorted(ranks, key=lambda workload: (ranks[workload], workload))
