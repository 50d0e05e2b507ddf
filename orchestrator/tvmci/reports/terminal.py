"""Formats a run, or one result in full, as lines of text for a terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from tvmci.analysis.causes import describe_status
from tvmci.analysis.summary import FailureGroup, RunSummary
from tvmci.common.text import escape_unprintable, format_count, join_names, to_single_line
from tvmci.common.units import format_seconds
from tvmci.model.comparison import ComparisonSpec, Verdict
from tvmci.model.job import DeviceClass, JobKey
from tvmci.model.result import NOT_RUN_STATUSES, SUCCESS_STATUSES, FailureReason, Result
from tvmci.model.run import Run
from tvmci.reports.changes import (
    UNCHANGED_VERDICTS,
    Category,
    ComparisonRow,
    format_mean_ratio,
    format_verdict_counts,
    list_comparison_rows,
)
from tvmci.reports.commands import format_failure_command, format_repeat_command, format_repro_command
from tvmci.reports.facts import list_result_facts
from tvmci.reports.phrases import (
    JobNamer,
    Notice,
    format_kernel_counts,
    format_latency,
    format_run_headline,
    format_status_counts,
    get_target_name,
    list_notices,
)
from tvmci.reports.styles import Color, style_text
from tvmci.reports.tables import format_table
from tvmci_worker.protocol.status import Phase, Status

_MAX_ROWS = 40
_MAX_CAUSES = 12
_MAX_NAMES = 4
_MAX_TRACEBACK_LINES = 25
# Aligns a group's details with its title, which follows a count.
_GROUP_INDENT = " " * 7
_RESULT_COLUMNS = ("target", "pipeline", "status", "compile", "kernels", "latency", "error", "time")
_CATEGORY_COLORS: dict[Category, Color] = {
    Verdict.BROKE: Color.RED,
    Verdict.SLOWER: Color.RED,
    Verdict.DETUNED: Color.RED,
    Verdict.FIXED: Color.GREEN,
    Verdict.FASTER: Color.GREEN,
    Verdict.INCONCLUSIVE: Color.YELLOW,
}


def format_run(
    run: Run, summary: RunSummary, *, show_all: bool = False, location_flags: str = ""
) -> Iterator[str]:
    """Yield the summary of a run or a comparison.

    `show_all` lifts the limits on rows and causes. `location_flags`, such as ` --db FILE`, is appended to
    each suggested command.
    """
    if run.comparison:
        return _ComparisonFormatter(run, summary, show_all, location_flags).format_lines(run.comparison)
    return _RunFormatter(run, summary, show_all, location_flags).format_lines()


def format_result(run: Run, result: Result) -> Iterator[str]:
    """Yield all that is stored about `result`."""
    outcome = describe_status(result)
    yield f"{style_text(to_single_line(result.workload), bold=True)}: {_color_by_status(outcome, result)}"
    if result.message:
        yield escape_unprintable(result.message)
    yield ""
    facts = list_result_facts(run, result)
    facts["repeat"] = format_repeat_command(run, result)
    if format_repro_command(run, result):
        facts["reproducer"] = f"tvmci repro {result.id}"
    for label, fact in facts.items():
        yield f"{label:<12} {to_single_line(fact, 2_000)}"
    sections = {
        "Other mismatches": "\n".join(mismatch["message"] for mismatch in result.mismatches[1:]),
        "Traceback": result.traceback,
        "Log": result.log,
    }
    for title, text in sections.items():
        if text.strip():
            yield ""
            yield style_text(title, bold=True)
            yield textwrap.indent(escape_unprintable(text.rstrip()), "  ")


def format_traceback(result: Result) -> Iterator[str]:
    """Yield the id of a failed test, and the end of its traceback."""
    yield style_text(to_single_line(f"{result.id} {result.workload}", 300), bold=True)
    lines = escape_unprintable(result.traceback.rstrip()).splitlines()
    if len(lines) > _MAX_TRACEBACK_LINES:
        yield "  ..."
    for line in lines[-_MAX_TRACEBACK_LINES:]:
        yield f"  {line}"
    yield ""


class _Formatter:
    """Holds the arguments of `format_run`."""

    def __init__(self, run: Run, summary: RunSummary, show_all: bool, location_flags: str) -> None:
        self._run = run
        self._summary = summary
        self._show_all = show_all
        self._location_flags = location_flags

    @property
    def _has_jobs_to_resume(self) -> bool:
        return any(status in self._summary.status_counts for status in NOT_RUN_STATUSES)

    def _format_command(self, arguments: str) -> str:
        """Return a suggested command, which finds the run where this command did."""
        return f"tvmci {arguments}{self._location_flags}"


class _RunFormatter(_Formatter):
    """Formats a table of results, the failures by cause, the notices, the counts and the next steps."""

    def format_lines(self) -> Iterator[str]:
        namer = JobNamer.for_results(self._run, self._summary.results)
        notices = list_notices(self._run, self._summary)
        yield from self._format_result_table()
        yield from self._format_failure_groups(namer)
        for notice in notices:
            yield from self._format_notice(notice, namer)
        if self._summary.failure_groups or notices:
            yield ""
        headline = format_run_headline(self._run)
        yield style_text(f"{headline}: {format_status_counts(self._summary)}", bold=True)
        yield from self._format_next_steps()

    def _format_result_table(self) -> Iterator[str]:
        results = self._summary.results
        if not results or (len(results) > _MAX_ROWS and not self._show_all):
            return
        name_column = "test" if all(result.is_test for result in results) else "workload"
        rows = [_format_result_row(self._run, result) for result in results]
        yield from format_table([("id", name_column, *_RESULT_COLUMNS), *rows])
        yield ""

    def _format_failure_groups(self, namer: JobNamer) -> Iterator[str]:
        groups = self._summary.failure_groups
        shown_count = len(groups) if self._show_all else _MAX_CAUSES
        for group in groups[:shown_count]:
            yield from self._format_failure_group(group, namer)
        if hidden_groups := groups[shown_count:]:
            result_count = sum(len(group.results) for group in hidden_groups)
            causes = format_count(len(hidden_groups), "other cause")
            yield f"{result_count:>5,}  with {causes}: {self._format_command(f'show {self._run.id} --all')}"

    def _format_failure_group(self, group: FailureGroup, namer: JobNamer) -> Iterator[str]:
        first_result = group.results[0]
        title = group.title
        yield f"{len(group.results):>5,}  {_color_by_status(to_single_line(title), first_result)}"
        yield _GROUP_INDENT + join_names([namer.format_name(result) for result in group.results], _MAX_NAMES)
        if first_result.message not in title:
            yield _format_example_message(first_result)
        if first_result.is_finding:
            command = format_failure_command(self._run, first_result)
            yield style_text(_GROUP_INDENT + command + self._location_flags, dim=True)

    def _format_notice(self, notice: Notice, namer: JobNamer) -> Iterator[str]:
        names = [namer.format_name(result) for result in notice.results]
        yield f"{len(names):>5,}  {style_text(notice.title, color=Color.YELLOW)}"
        yield _GROUP_INDENT + join_names(names, len(names) if self._show_all else _MAX_NAMES)
        first_result = notice.results[0]
        if first_result.message and not notice.is_from_baseline_run:
            yield _format_example_message(first_result)

    def _format_next_steps(self) -> Iterator[str]:
        summary = self._summary
        run_id = self._run.id
        first_results = (group.results[0] for group in summary.failure_groups)
        if finding := next((result for result in first_results if result.is_finding), None):
            yield f"See a result's traceback and log:  {self._format_command(f'show {finding.id}')}"
        has_acceptable_finding = any(
            result.is_finding and result.status is not Status.INVALID for result in summary.results
        )
        if summary.unexpected_passes or has_acceptable_finding:
            yield f"Expect these results from now on:  {self._format_command(f'accept {run_id}')}"
        if self._has_jobs_to_resume:
            yield f"Run the jobs that did not run:     {self._format_command(f'resume {run_id}')}"
        unschedulable = [result for result in summary.results if result.status is Status.UNSCHEDULABLE]
        if any(result.reason is FailureReason.MISSING_HARDWARE for result in unschedulable):
            yield (
                "Compile without running:           --build-only, or build_only = true in the target's table"
            )
        if any(result.key == JobKey.for_test(result.workload, DeviceClass.GPU) for result in unschedulable):
            yield "Leave out the tests for a GPU:     -- -m 'not gpu'"


class _ComparisonFormatter(_Formatter):
    """Formats a table of verdicts and notes, the counts, the mean and the next steps."""

    def format_lines(self, spec: ComparisonSpec) -> Iterator[str]:
        rows = list_comparison_rows(self._run, self._summary)
        shown_rows = self._select_rows(rows)
        if shown_rows:
            heading = ("id", "workload", "verdict", to_single_line(f"{spec.base} to {spec.head}", 120))
            yield from format_table([heading, *map(_format_comparison_row, shown_rows)])
            yield ""
        if hidden_count := len(rows) - len(shown_rows):
            yield f"{hidden_count:,} more lines: {self._format_command(f'show {self._run.id} --all')}"
        headline = format_run_headline(self._run)
        yield style_text(f"{headline}: {format_verdict_counts(self._summary)}", bold=True)
        yield format_mean_ratio(self._summary)
        yield from self._format_investigation_steps(rows)
        if self._has_jobs_to_resume:
            yield f"Run what did not run:  {self._format_command(f'resume {self._run.id}')}"
        elif any(row.category is Verdict.INCONCLUSIVE and row.pair.change.ratio for row in rows):
            yield "A larger --budget or --threshold may decide what is inconclusive."

    def _select_rows(self, rows: list[ComparisonRow]) -> list[ComparisonRow]:
        """If `rows` are too many, omit the unchanged jobs and limit each other category."""
        if self._show_all or len(rows) <= _MAX_ROWS:
            return rows
        selected_rows = []
        row_counts = Counter[Category]()
        for row in rows:
            row_counts[row.category] += 1
            if row.category not in UNCHANGED_VERDICTS and row_counts[row.category] <= _MAX_ROWS:
                selected_rows.append(row)
        return selected_rows

    def _format_investigation_steps(self, rows: list[ComparisonRow]) -> Iterator[str]:
        """Suggest commands for the first finding or, without one, for a job that fails on both sides."""
        if pair := next((row.pair for row in rows if row.pair.head.is_finding), None):
            head = pair.head
            repeat_command = escape_unprintable(format_repeat_command(self._run, head))
            yield f"See a result in full:  {self._format_command(f'show {head.id}')}"
            yield f"Repeat it:             {repeat_command}{self._location_flags}"
            if pair.dropped_kernels:
                yield f"Find its revision:     {self._format_command(f'bisect {head.id}')}"
            elif format_repro_command(self._run, head):
                explain_command = self._format_command(f"explain {head.id}")
                yield f"Find its cause:        {explain_command}; or bisect, reduce, repro"
        elif pair := next((row.pair for row in rows if row.category is Verdict.STILL_FAILING), None):
            yield f"See why one fails:     {self._format_command(f'show {pair.head.id}')}"


def _format_result_row(run: Run, result: Result) -> list[str]:
    """Return the cells for the id, the name and `_RESULT_COLUMNS`."""
    status = f"{result.status} (known)" if result.status is result.known_status else f"{result.status}"
    status_cell = _color_by_status(status, result)
    if result.is_test:
        duration_s = result.phases_s.get(Phase.RUN.value)
        cells = {"status": status_cell, "time": format_seconds(duration_s) if duration_s else ""}
    else:
        cells = {
            "target": to_single_line(get_target_name(run, result), 40),
            "pipeline": to_single_line(result.pipeline, 30),
            "status": status_cell,
            "compile": _format_compile_time(result),
            "kernels": format_kernel_counts(result),
            "latency": format_latency(result),
            "error": f"{result.max_abs_error:.2g}" if result.status is Status.PASS else "",
        }
    name = to_single_line(result.workload, 100 if result.is_test else 60)
    return [str(result.id), name, *(cells.get(column, "") for column in _RESULT_COLUMNS)]


def _format_compile_time(result: Result) -> str:
    compile_s = result.phases_s.get(Phase.COMPILE.value)
    if compile_s is None or not result.artifact:
        return ""
    return "cached" if result.is_build_cached else format_seconds(compile_s)


def _format_comparison_row(row: ComparisonRow) -> list[str]:
    category = style_text(row.category, color=_CATEGORY_COLORS.get(row.category))
    return [str(row.pair.head.id), row.job_name, category, to_single_line(row.text, 120)]


def _format_example_message(result: Result) -> str:
    return style_text(f"{_GROUP_INDENT}{result.id}: {to_single_line(result.message)}", dim=True)


def _color_by_status(text: str, result: Result) -> str:
    if result.status in SUCCESS_STATUSES:
        return style_text(text, color=Color.GREEN)
    return style_text(text, color=Color.RED if result.is_finding else Color.YELLOW)
