"""One run's pytest tests: those that fail, are flaky, are slow, or have stopped running."""

from dataclasses import dataclass
from typing import Literal

from tvmci.analysis.summary import find_stopped_tests
from tvmci.dashboard.parameters import (
    DatabaseParameter,
    Page,
    PageParameter,
    RunNameParameter,
    SearchParameter,
    TextParameter,
)
from tvmci.dashboard.views.cells import count_statuses, format_failure, format_result_id
from tvmci.dashboard.views.runs import RunRow, create_run_row, resolve_run
from tvmci.model.comparison import Verdict
from tvmci.model.pytest_project import PytestProject, TestHistory
from tvmci.model.run import Run
from tvmci.model.side import Side
from tvmci.store.database import Database
from tvmci.store.result_summaries import ResultSummary, read_result_summaries
from tvmci.store.test_histories import read_test_histories
from tvmci_worker.protocol.status import Status

_MIN_SLOW_DURATION_S = 1

StopReason = Literal["gone", "newly skipped"]


@dataclass(frozen=True, slots=True, kw_only=True)
class TestRow:
    """Over all runs, `flaky` of its `results` were flaky. A test that is `gone` has the earlier result."""

    test: str
    result: str
    status: str
    is_known: bool
    verdict: str | None
    failure: str
    seconds: float | None
    flaky: int
    results: int
    stopped: StopReason | None


@dataclass(frozen=True, kw_only=True)
class TestsResponse:
    """`counts` has the length of each list that `show` can choose. `stopped` is since the run `against`."""

    run: RunRow
    against: int | None
    statuses: dict[str, int]
    counts: dict[str, int]
    seconds: float
    rows: Page[TestRow]


def get_tests(
    database: DatabaseParameter,
    paging: PageParameter,
    run_name: RunNameParameter,
    show: Literal["", "failing", "flaky", "slow", "stopped", "skipped"] = "",
    text: SearchParameter = "",
    cause: TextParameter = "",
) -> TestsResponse:
    """A run's tests: what needs a look first, then the slowest. `stopped` is gone or newly skipped."""
    counted = resolve_run(database, run_name)
    project = counted.run.project
    all_rows = _read_rows(database, counted.run, project) if project else []
    all_rows.sort(key=lambda row: -(row.seconds or 0))
    present_rows = [row for row in all_rows if row.stopped != "gone"]
    lists = _group_rows(all_rows, present_rows)
    if show:
        rows = lists[show]
    else:
        urgent_first = [*lists["failing"], *lists["stopped"], *lists["flaky"], *all_rows]
        rows = list({row.test: row for row in urgent_first}.values())
    text = text.strip().lower()
    rows = [row for row in rows if text in row.test.lower() and cause in ("", row.failure)]
    return TestsResponse(
        run=create_run_row(counted),
        against=project.baseline_run_id if project else None,
        statuses=count_statuses(row.status for row in present_rows),
        counts={name: len(listed_rows) for name, listed_rows in lists.items()},
        seconds=sum(row.seconds or 0 for row in present_rows),
        rows=paging.select_page(rows),
    )


def _group_rows(all_rows: list[TestRow], present_rows: list[TestRow]) -> dict[str, list[TestRow]]:
    """Return the list for each value of `show`."""
    failing_rows = [row for row in present_rows if row.failure and row.status != Status.FLAKY]
    failing_rows.sort(key=lambda row: (row.verdict != Verdict.BROKE, row.is_known, row.test))
    flaky_rows = [row for row in present_rows if row.flaky]
    flaky_rows.sort(key=lambda row: -row.flaky / row.results)
    return {
        "failing": failing_rows,
        "stopped": [row for row in all_rows if row.stopped],
        "flaky": flaky_rows,
        "slow": [row for row in present_rows if (row.seconds or 0) >= _MIN_SLOW_DURATION_S],
        "skipped": [row for row in present_rows if row.status == Status.SKIPPED],
    }


def _read_rows(database: Database, run: Run, project: PytestProject) -> list[TestRow]:
    """Return a row for each test of `run`, and for each test of its baseline that is gone."""
    current = _read_tests(database, run)
    baseline = {}
    if project.baseline_run_id:
        baseline = _read_tests(database, resolve_run(database, str(project.baseline_run_id)).run)
    elif run.comparison:
        baseline = _read_tests(database, run, Side.BASE)
    stopped = find_stopped_tests(_get_statuses(baseline), _get_statuses(current))
    stop_reasons: dict[str, StopReason] = dict.fromkeys(stopped.newly_skipped, "newly skipped")
    for node_id in stopped.gone:
        stop_reasons[node_id] = "gone"
        current[node_id] = baseline[node_id]
    histories = read_test_histories(database, project.name)
    return [
        _create_row(summary, histories.get(node_id), stop_reasons.get(node_id))
        for node_id, summary in current.items()
    ]


def _read_tests(database: Database, run: Run, side: Side = Side.HEAD) -> dict[str, ResultSummary]:
    summaries = read_result_summaries(database, run, side)
    return {summary.workload: summary for summary in summaries if summary.is_test}


def _get_statuses(summaries: dict[str, ResultSummary]) -> dict[str, str]:
    return {node_id: summary.status for node_id, summary in summaries.items()}


def _create_row(
    summary: ResultSummary, history: TestHistory | None, stop_reason: StopReason | None
) -> TestRow:
    return TestRow(
        test=summary.workload,
        result=format_result_id(summary),
        status=summary.status,
        is_known=summary.is_known,
        verdict=summary.verdict,
        failure=format_failure(summary),
        seconds=summary.run_s,
        flaky=history.flaky_count if history else 0,
        results=history.result_count if history else 0,
        stopped=stop_reason,
    )
