"""Describes diagnoses: as an alert's headline, as sentences, and as terminal text with tables and diffs."""

from collections.abc import Iterator

from tvmci.common.text import escape_unprintable, format_count, join_names, to_single_line
from tvmci.common.units import format_ratio, format_seconds
from tvmci.model.diagnosis import Bisection, Diagnosis, Explanation, KernelTiming, Reduction, Reproducer
from tvmci.model.track import abbreviate_revision
from tvmci.reports.styles import Color, style_text
from tvmci.reports.tables import format_table

_MAX_TABLE_ROWS = 12
_MAX_REVISION_NAMES = 8
_MAX_NODE_NAMES = 5
_DIFF_COLORS = {"+": Color.GREEN, "-": Color.RED}
_UNFINISHED_PROBLEM = "the search has not finished"


def format_headline(diagnosis: Diagnosis) -> str:
    """Name the revision, stage, kernel and operator of `diagnosis` in one line, for an alert."""
    parts = []
    bisection = diagnosis.bisection
    if bisection and bisection.remaining:
        if bisection.first_bad:
            parts.append(f"first bad {abbreviate_revision(bisection.first_bad)}")
        else:
            parts.append(f"one of {format_count(len(bisection.remaining), 'revision')}")
    if explanation := diagnosis.explanation:
        if explanation.stage:
            parts.append(f"in {explanation.stage}")
        if explanation.kernel:
            parts.append(f"kernel {explanation.kernel}")
        if explanation.operator:
            parts.append(f"operator {explanation.operator}")
    return to_single_line(", ".join(parts), 300)


def describe_diagnosis(diagnosis: Diagnosis) -> Iterator[str]:
    """Yield the conclusion of each part of `diagnosis`, as sentences that are not yet escaped."""
    if diagnosis.bisection:
        yield _describe_bisection(diagnosis.bisection)
    if diagnosis.explanation:
        yield diagnosis.explanation.summary
    if diagnosis.reduction:
        yield _describe_reduction(diagnosis.reduction)
    if diagnosis.reproducer:
        yield from _describe_reproducer(diagnosis.reproducer)


def format_diagnosis(diagnosis: Diagnosis) -> Iterator[str]:
    """Yield the lines of `diagnosis` for a terminal: the evidence, and then the conclusions."""
    if explanation := diagnosis.explanation:
        yield from _format_kernel_table(explanation)
        yield from _format_pass_table(explanation)
        yield from _format_diffs(explanation)
    for sentence in describe_diagnosis(diagnosis):
        yield style_text(to_single_line(sentence, 1_000), bold=True)


def get_bisection_problem(bisection: Bisection) -> str:
    """Return why `bisection` names no first bad revision. Empty if it names one."""
    if bisection.is_finished:
        return bisection.problem
    return bisection.problem or _UNFINISHED_PROBLEM


def format_kernel_change(timing: KernelTiming) -> str:
    """Format a kernel's time on the head over its time on the base, or say which side lacks it."""
    if not timing.head_s:
        return "gone"
    if not timing.base_s:
        return "new"
    ratio = format_ratio(timing.head_s / timing.base_s)
    if not timing.interval:
        return ratio
    low, high = timing.interval
    return f"{ratio} ({format_ratio(low)} to {format_ratio(high)})"


def format_added_time(timing: KernelTiming) -> str:
    """Format the time that a kernel adds to one call of the workload, with its sign."""
    sign = "-" if timing.added_s < 0 else "+"
    return sign + format_seconds(abs(timing.added_s))


def _describe_bisection(bisection: Bisection) -> str:
    last_good = abbreviate_revision(str(bisection.last_good))
    if bisection.first_bad:
        subject = f" ({bisection.subject})" if bisection.subject else ""
        return f"The first bad revision is {bisection.first_bad}{subject}. The last good one is {last_good}."
    problem = get_bisection_problem(bisection)
    if not bisection.remaining:
        return f"Nothing to bisect. {problem}"
    names = join_names([abbreviate_revision(name) for name in bisection.remaining], _MAX_REVISION_NAMES)
    return f"The first bad revision comes after {last_good}, and is one of {names}: {problem}."


def _describe_reduction(reduction: Reduction) -> str:
    node_counts = f"{format_count(reduction.original_node_count, 'node')} to {len(reduction.nodes):,}"
    compilations = format_count(reduction.compilation_count, "compilation")
    return f"Reduced from {node_counts}, in {compilations}: {join_names(reduction.nodes, _MAX_NODE_NAMES)}"


def _describe_reproducer(reproducer: Reproducer) -> Iterator[str]:
    for toolchain_name, outcome in reproducer.outcomes.items():
        yield f"On {toolchain_name} the script {outcome}"
    if not reproducer.is_faithful:
        yield "The script does not fail as the job did, so it is no reproducer."
    if reproducer.variables:
        yield f"It ran with these variables, and may need them: {', '.join(reproducer.variables)}"


def _format_kernel_table(explanation: Explanation) -> Iterator[str]:
    """Show how each kernel changed or, with only one toolchain, its share of the time."""
    if not explanation.kernels:
        return
    is_comparison = len(explanation.toolchains) > 1
    total_s = sum(timing.head_s or 0 for timing in explanation.kernels)
    heading = ["kernel", "calls", "time"]
    heading += ["change", "adds"] if is_comparison else ["share"]
    rows = [heading]
    for timing in explanation.kernels[:_MAX_TABLE_ROWS]:
        row = [to_single_line(timing.name, 60), f"{timing.call_count:,}", format_seconds(timing.head_s or 0)]
        if is_comparison:
            row += [format_kernel_change(timing), format_added_time(timing)]
        else:
            row.append(f"{timing.added_s / total_s:.1%}")
        rows.append(row)
    yield from format_table(rows)
    yield ""


def _format_pass_table(explanation: Explanation) -> Iterator[str]:
    total_s = sum(explanation.pass_times_s.values())
    if not total_s:
        return
    rows = [
        (to_single_line(name), format_seconds(duration_s), f"{duration_s / total_s:.1%}")
        for name, duration_s in explanation.pass_times_s.items()
    ]
    yield from format_table([("pass", "time", "share"), *rows[:_MAX_TABLE_ROWS]])
    yield ""


def _format_diffs(explanation: Explanation) -> Iterator[str]:
    sides = " to ".join(explanation.toolchains)
    for diff in explanation.diffs:
        title = to_single_line(f"{diff.function}, after {diff.after_pass}: {sides}", 300)
        yield style_text(title, bold=True)
        for line in escape_unprintable(diff.text).splitlines():
            yield style_text(line, color=_DIFF_COLORS.get(line[:1]))
        yield ""
