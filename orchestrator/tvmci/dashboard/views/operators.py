"""One run's coverage of ONNX operators."""

from dataclasses import dataclass
from typing import Literal

from tvmci.dashboard.parameters import (
    DatabaseParameter,
    Page,
    PageParameter,
    RunNameParameter,
    SearchParameter,
)
from tvmci.dashboard.views.runs import RunRow, create_run_row, resolve_run
from tvmci.model.result import SUCCESS_STATUSES
from tvmci.store.result_summaries import count_operator_statuses
from tvmci_worker.protocol.status import Status


@dataclass(frozen=True, kw_only=True)
class OperatorRow:
    """The `jobs` on one target whose workload uses the operator."""

    operator: str
    target: str
    jobs: int
    passed: int
    unsupported: int

    @property
    def passing_share(self) -> Literal["all", "some", "none"]:
        if self.passed == self.jobs:
            return "all"
        return "some" if self.passed else "none"


@dataclass(frozen=True, kw_only=True)
class OperatorsResponse:
    """`summary` counts each target's operators by whether `all`, `some` or `none` of their jobs pass."""

    run: RunRow
    summary: dict[str, dict[str, int]]
    rows: Page[OperatorRow]


def get_operators(
    database: DatabaseParameter,
    paging: PageParameter,
    run_name: RunNameParameter,
    text: SearchParameter = "",
    passing: Literal["", "all", "some", "none"] = "",
) -> OperatorsResponse:
    """For each ONNX operator and target, how many of the workloads that use it pass."""
    counted = resolve_run(database, run_name)
    rows = [
        OperatorRow(
            operator=key.operator,
            target=counted.run.target_names[key.target],
            jobs=status_counts.total(),
            passed=sum(status_counts[status] for status in SUCCESS_STATUSES),
            unsupported=status_counts[Status.UNSUPPORTED],
        )
        for key, status_counts in sorted(count_operator_statuses(database, counted.run).items())
    ]
    summary: dict[str, dict[str, int]] = {}
    for row in rows:
        share_counts = summary.setdefault(row.target, {"all": 0, "some": 0, "none": 0})
        share_counts[row.passing_share] += 1
    text = text.strip().lower()
    matching_rows = [
        row for row in rows if text in row.operator.lower() and passing in ("", row.passing_share)
    ]
    return OperatorsResponse(
        run=create_run_row(counted), summary=summary, rows=paging.select_page(matching_rows)
    )
