"""Describes what a comparison found, in the text and order that all its reports share."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from tvmci.analysis.pairs import ResultPair, compute_mean_ratio, count_verdicts, pair_results
from tvmci.analysis.summary import RunSummary
from tvmci.common.text import format_count, join_names, to_single_line
from tvmci.common.units import format_bytes, format_ratio, format_seconds
from tvmci.model.comparison import Change, Comparison, Verdict
from tvmci.model.result import BASE_REFERENCE, COMPLETED_STATUSES, NOT_RUN_STATUSES
from tvmci.model.run import Run
from tvmci.reports.phrases import JobNamer, format_counts, format_kernel_counts
from tvmci_worker.protocol.status import Status

# The category of a remark that is not a verdict.
NOTE: Final = "note"
type Category = Verdict | Literal["note"]

# Reports list these last, and collapse or omit them.
UNCHANGED_VERDICTS = (Verdict.STILL_FAILING, Verdict.SAME)
_CATEGORY_ORDER: list[Category] = [
    *(verdict for verdict in Verdict if verdict not in UNCHANGED_VERDICTS),
    NOTE,
    *UNCHANGED_VERDICTS,
]
_DETUNING_KEY = "tuning"
_MIN_NOTABLE_SIZE_CHANGE = 0.05
_MAX_DROPPED_KERNEL_NAMES = 8


class Remark(NamedTuple):
    """One statement about the two sides of a job."""

    category: Category
    text: str


@dataclass(frozen=True, kw_only=True)
class ComparisonRow:
    """A remark as a row of a report. `job_name` and `text` are single lines."""

    category: Category
    job_name: str
    text: str
    pair: ResultPair


def list_comparison_rows(run: Run, summary: RunSummary) -> list[ComparisonRow]:
    """List the remarks about every job: the most severe category first, and in each the largest change."""
    pairs = list(pair_results(summary.results))
    namer = JobNamer.for_results(run, (pair.head for pair in pairs))
    rows = []
    for pair in pairs:
        job_name = namer.format_name(pair.head, max_length=120)
        for remark in list_remarks(pair):
            text = to_single_line(remark.text, 300)
            rows.append(ComparisonRow(category=remark.category, job_name=job_name, text=text, pair=pair))
    return sorted(rows, key=_get_sort_key)


def list_remarks(pair: ResultPair) -> Iterator[Remark]:
    """Yield the verdict on `pair`, then those on its builds that changed, then any notes."""
    yield Remark(pair.change.verdict, describe_change(pair))
    for metric, change in pair.comparison.build_changes.items():
        if change.verdict is not Verdict.SAME:
            metric_name = metric.value.replace("_", " ")
            yield Remark(change.verdict, f"{metric_name} {_format_change_ratio(change)}")
    if pair.comparison.is_detuned:
        yield Remark(Verdict.DETUNED, describe_detuning(pair))
    for text in _list_notes(pair):
        yield Remark(NOTE, text)


def get_build_changes(comparison: Comparison) -> dict[str, Change]:
    """Return what reports call `builds`: the change in each build metric, and `tuning` after a detuning."""
    changes = {metric.value: change for metric, change in comparison.build_changes.items()}
    if comparison.is_detuned:
        changes[_DETUNING_KEY] = Change(Verdict.DETUNED)
    return changes


def describe_change(pair: ResultPair) -> str:
    """Describe the change in the latency of `pair` or, if it was not timed, in its status."""
    base = pair.base
    head = pair.head
    change = pair.change
    code_suffix = "; identical code" if pair.comparison.has_same_code else ""
    if change.ratio and base.latency and head.latency:
        if change.confidence == 1:
            return f"{format_seconds(head.latency.median_s)}; identical code and runtime"
        return f"{_format_change_ratio(change)}, from {format_seconds(base.latency.median_s)}{code_suffix}"
    statuses = f"{base.status} to {head.status}"
    if change.verdict is Verdict.SAME:
        return f"{statuses}, not timed{code_suffix}"
    failed_result = base if change.verdict is Verdict.FIXED or base.status in NOT_RUN_STATUSES else head
    return f"{statuses}: {failed_result.message}".removesuffix(": ")


def describe_detuning(pair: ResultPair) -> str:
    """Name the kernels that the head of `pair` no longer has tuned or offloaded."""
    names = join_names(pair.dropped_kernels, _MAX_DROPPED_KERNEL_NAMES)
    head_counts = format_kernel_counts(pair.head) or "none"
    return f"lost {names}: from {format_kernel_counts(pair.base)} to {head_counts}"


def format_verdict_counts(summary: RunSummary) -> str:
    """Count a comparison's jobs by verdict, and likewise the changes in their builds."""
    pairs = list(pair_results(summary.results))
    job_counts = format_counts(count_verdicts(pairs))
    build_counts = Counter(
        change.verdict for pair in pairs for change in get_build_changes(pair.comparison).values()
    )
    if not build_counts:
        return job_counts
    return f"{job_counts}; in builds, {format_counts(build_counts)}"


def format_mean_ratio(summary: RunSummary) -> str:
    """Return the sentence about the geometric mean of a comparison's latency ratios."""
    mean = compute_mean_ratio(list(pair_results(summary.results)))
    if not mean.ratio:
        return "No job was timed, and passed, on both sides."
    return (
        f"Geometric mean of the latency ratios: {format_ratio(mean.ratio)}, "
        f"over {format_count(mean.included_count, 'job')} that passed on both sides; "
        f"{mean.excluded_count:,} left out."
    )


def _get_sort_key(row: ComparisonRow) -> tuple[int, float]:
    ratio = row.pair.change.ratio or 1
    return _CATEGORY_ORDER.index(row.category), -max(ratio, 1 / ratio)


def _list_notes(pair: ResultPair) -> Iterator[str]:
    """Yield what a reader should know about `pair`, although it changes no verdict."""
    base = pair.base
    head = pair.head
    verdict = pair.change.verdict
    if verdict is Verdict.STILL_FAILING and (base.status, base.phase) != (head.status, head.phase):
        yield f"fails differently: {base.status} in {base.phase} to {head.status} in {head.phase}"
    if head.is_finding and head.message and verdict is not Verdict.BROKE:
        yield f"{head.status}, so nothing was checked: {head.message}"
    is_newly_skipped = head.status is Status.SKIPPED and base.status not in (
        Status.SKIPPED,
        *NOT_RUN_STATUSES,
    )
    if head.status is Status.FLAKY or is_newly_skipped:
        yield f"{base.status} to {head.status}: {head.message}"
    if pair.has_error_grown:
        yield _describe_error_growth(pair)
    size_ratio = pair.size_ratio
    have_both_completed = base.status in COMPLETED_STATUSES and head.status in COMPLETED_STATUSES
    if have_both_completed and size_ratio and abs(size_ratio - 1) > _MIN_NOTABLE_SIZE_CHANGE:
        base_size = format_bytes(base.artifact_bytes or 0)
        head_size = format_bytes(head.artifact_bytes or 0)
        yield f"artifact {format_ratio(size_ratio)}: {base_size} to {head_size}"


def _describe_error_growth(pair: ResultPair) -> str:
    if pair.head.reference == BASE_REFERENCE:
        reference = "BASE's outputs"
    else:
        reference = f"the reference, up from {pair.base.max_rel_error or 0:.2g}"
    return f"still passes, but is {pair.head.max_rel_error:.2g} (relative) from {reference}"


def _format_change_ratio(change: Change) -> str:
    if not change.ratio:
        return "could not be measured"
    ratio = format_ratio(change.ratio)
    if not change.interval:
        return f"{ratio} (only {format_count(len(change.ratios), 'pair')} fit the budget)"
    low, high = change.interval
    return f"{ratio} ({format_ratio(low)} to {format_ratio(high)})"
