"""A result in brief, as the views of a whole run show it, and the order in which they list such results."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tvmci.model.comparison import Verdict
from tvmci.model.result import ResultId
from tvmci.store.result_summaries import PENDING_STATUS, ResultSummary
from tvmci_worker.protocol.status import Status

# The verdicts that report a change, the most urgent first. A lower rank is listed earlier.
RANK_BY_VERDICT: dict[str | None, int] = {
    verdict: rank
    for rank, verdict in enumerate(
        (Verdict.BROKE, Verdict.SLOWER, Verdict.DETUNED, Verdict.FIXED, Verdict.FASTER)
    )
}
_STATUSES_BY_URGENCY = (
    Status.LOST,
    Status.UNSCHEDULABLE,
    Status.CRASH,
    Status.TIMEOUT,
    Status.OUT_OF_MEMORY,
    Status.INVALID,
    Status.MISMATCH,
    Status.FAIL,
    Status.ERROR,
    Status.UNCHECKED,
    Status.UNSUPPORTED,
    Status.PASS,
)
_RANK_BY_STATUS: dict[str, int] = {
    status: rank for rank, status in enumerate(_STATUSES_BY_URGENCY, start=len(RANK_BY_VERDICT))
}
_RANK_BY_STATUS[Status.BUILT] = _RANK_BY_STATUS[Status.PASS]
LAST_RANK = 99


@dataclass(frozen=True, slots=True, kw_only=True)
class Cell:
    """A job's result in brief. One that is yet to come is `pending`. The verdict is its own run's.

    Timings of different `series` do not compare.
    """

    result: str
    workload: str
    target: str
    pipeline: str
    status: str
    known: str | None
    phase: str | None
    cause: str | None
    median_s: float | None
    run_s: float | None
    series: str | None
    verdict: str | None
    ratio: float | None
    ratio_low: float | None
    ratio_high: float | None

    @property
    def failure(self) -> str:
        return format_failure(self)


def create_cell(summary: ResultSummary) -> Cell:
    return Cell(
        result=format_result_id(summary),
        workload=summary.workload,
        target=summary.target,
        pipeline=summary.pipeline,
        status=summary.status,
        known=summary.known_status,
        phase=summary.phase,
        cause=summary.cause,
        median_s=summary.median_s,
        run_s=summary.run_s,
        series=None if summary.series_id is None else str(summary.series_id),  # too large for JavaScript
        verdict=summary.verdict,
        ratio=summary.ratio,
        ratio_low=summary.ratio_low,
        ratio_high=summary.ratio_high,
    )


def create_optional_cell(summary: ResultSummary | None) -> Cell | None:
    return create_cell(summary) if summary else None


def format_result_id(summary: ResultSummary) -> str:
    return str(ResultId(summary.run_id, summary.job_number))


def format_failure(result: ResultSummary | Cell) -> str:
    """Return the text that like failures share, and that the filter `cause` takes; "" for no failure."""
    if not result.cause:
        return ""
    if result.phase:
        return f"{result.status} in {result.phase}: {result.cause}"
    return f"{result.status}: {result.cause}"


def get_status_rank(status: str) -> int:
    """Return a rank that follows those of all changed verdicts."""
    return _RANK_BY_STATUS.get(status, LAST_RANK)


def get_result_rank(summary: ResultSummary) -> int:
    """Rank a result by its verdict if that reports a change, and otherwise by its status."""
    if summary.verdict in RANK_BY_VERDICT:
        return RANK_BY_VERDICT[summary.verdict]
    return get_status_rank(summary.status)


def count_statuses(statuses: Iterable[str]) -> dict[str, int]:
    """Count `statuses`, in the order of `Status` and with `pending` last."""
    counts = Counter(statuses)
    names = [status.value for status in Status] + [PENDING_STATUS]
    return {name: counts[name] for name in names if name in counts}
