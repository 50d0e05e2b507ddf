"""One run's failures, grouped by cause."""

from collections import defaultdict
from dataclasses import dataclass

from tvmci.common.text import join_names
from tvmci.dashboard.parameters import (
    DatabaseParameter,
    Page,
    PageParameter,
    RunNameParameter,
    SearchParameter,
)
from tvmci.dashboard.views.cells import format_failure, format_result_id, get_status_rank
from tvmci.dashboard.views.runs import RunRow, create_run_row, resolve_run
from tvmci.model.comparison import Verdict
from tvmci.store.result_summaries import ResultSummary, read_result_summaries

_MAX_NAMED_WORKLOADS = 4


@dataclass(frozen=True, kw_only=True)
class CauseRow:
    """Of the `jobs` that share a cause, `known` are expected and `broke` are new in a comparison."""

    cause: str
    status: str
    jobs: int
    known: int
    broke: int
    is_of_tests: bool
    workloads: str
    example: str


@dataclass(frozen=True, kw_only=True)
class CausesResponse:
    """The causes that broke a job come first, and those that are wholly known last."""

    run: RunRow
    rows: Page[CauseRow]


def get_causes(
    database: DatabaseParameter, paging: PageParameter, run_name: RunNameParameter, text: SearchParameter = ""
) -> CausesResponse:
    """A run's failures, grouped by cause. `q` is part of a cause or a workload."""
    counted = resolve_run(database, run_name)
    text = text.strip().lower()
    summaries_by_failure = defaultdict(list)
    for summary in read_result_summaries(database, counted.run):
        failure = format_failure(summary)
        if failure and text in f"{failure} {summary.workload}".lower():
            summaries_by_failure[failure].append(summary)
    rows = [_create_row(failure, summaries) for failure, summaries in summaries_by_failure.items()]
    rows.sort(key=lambda row: (not row.broke, row.known == row.jobs, get_status_rank(row.status), -row.jobs))
    return CausesResponse(run=create_run_row(counted), rows=paging.select_page(rows))


def _create_row(failure: str, summaries: list[ResultSummary]) -> CauseRow:
    example = summaries[0]
    workloads = list(dict.fromkeys(summary.workload for summary in summaries))
    return CauseRow(
        cause=failure,
        status=example.status,
        jobs=len(summaries),
        known=sum(summary.is_known for summary in summaries),
        broke=sum(summary.verdict == Verdict.BROKE for summary in summaries),
        is_of_tests=example.is_test,
        workloads=join_names(workloads, _MAX_NAMED_WORKLOADS),
        example=format_result_id(example),
    )
