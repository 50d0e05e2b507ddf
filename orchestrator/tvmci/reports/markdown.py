"""Writes a run as Markdown that is short enough for a pull-request comment."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from tvmci.analysis.summary import FailureGroup, RunSummary
from tvmci.common.text import format_count, join_names, to_single_line
from tvmci.model.comparison import ComparisonSpec
from tvmci.model.result import Result
from tvmci.model.run import Run
from tvmci.reports.changes import (
    NOTE,
    UNCHANGED_VERDICTS,
    Category,
    ComparisonRow,
    format_mean_ratio,
    format_verdict_counts,
    list_comparison_rows,
)
from tvmci.reports.commands import format_failure_command, format_repeat_command
from tvmci.reports.phrases import (
    JobNamer,
    format_latency,
    format_run_headline,
    format_status_counts,
    list_notices,
)

# These keep a report within the 65,536 characters of a comment on GitHub.
_MAX_CAUSES = 25
_MAX_NAMES_PER_CAUSE = 4
_MAX_ROWS = 100
_MAX_ROWS_PER_CATEGORY = 20
_MAX_COMMAND_LENGTH = 1_000


def write_markdown(file: TextIO, run: Run, summary: RunSummary, results: Iterable[Result]) -> None:
    """Write the Markdown report of `run` to `file`.

    It shows no details, so it ignores `results`, which is there for the signature that all writers share.
    """
    lines = _format_comparison(run, run.comparison, summary) if run.comparison else _format_run(run, summary)
    file.write("\n".join(lines))


def format_code_span(text: str, max_length: int = 200) -> str:
    """Quote `text` as code on one line, where it cannot become a link, a mention, a tag or a table cell."""
    line = to_single_line(text, max_length).replace("|", "\\|") or " "
    if "`" not in line:
        return f"`{line}`"
    longest_run = max(len(backticks) for backticks in re.findall("`+", line))
    fence = "`" * (longest_run + 1)
    return f"{fence} {line} {fence}"


def _format_run(run: Run, summary: RunSummary) -> Iterator[str]:
    namer = JobNamer.for_results(run, summary.results)
    yield from _format_block(f"## {format_run_headline(run)}")
    yield from _format_block(format_status_counts(summary))
    if summary.failure_groups:
        yield from _format_block("### Failures by cause")
        heading = ["jobs", "cause", "workloads", "first message", "result", "command"]
        rows = [_format_failure_row(run, namer, group) for group in summary.failure_groups]
        yield from _format_table(heading, rows, _MAX_CAUSES)
    for notice in list_notices(run, summary):
        yield from _format_block(f"### {notice.title.capitalize()}: {len(notice.results):,}")
        yield from _format_block(_join_job_names(namer, notice.results, _MAX_ROWS))
    latency_rows = [
        [format_code_span(namer.format_name(result), 80), format_latency(result)]
        for result in summary.results
        if result.latency
    ]
    if latency_rows:
        yield from _format_block("### Latency")
        yield from _format_table(["workload", "median"], latency_rows, _MAX_ROWS)


def _format_failure_row(run: Run, namer: JobNamer, group: FailureGroup) -> list[str]:
    first_result = group.results[0]
    return [
        str(len(group.results)),
        format_code_span(group.title),
        _join_job_names(namer, group.results, _MAX_NAMES_PER_CAUSE),
        format_code_span(first_result.message),
        str(first_result.id),
        format_code_span(format_failure_command(run, first_result), _MAX_COMMAND_LENGTH),
    ]


def _join_job_names(namer: JobNamer, results: list[Result], max_count: int) -> str:
    return join_names([format_code_span(namer.format_name(result), 120) for result in results], max_count)


def _format_comparison(run: Run, spec: ComparisonSpec, summary: RunSummary) -> Iterator[str]:
    yield from _format_block(f"## tvmci: {format_verdict_counts(summary)}")
    for category, rows in itertools.groupby(list_comparison_rows(run, summary), lambda row: row.category):
        if category == NOTE or category in UNCHANGED_VERDICTS:
            yield from _format_collapsible_section(category, list(rows))
        else:
            yield from _format_change_section(run, category, list(rows))
    yield from _format_block(format_mean_ratio(summary))
    sides = f"{format_code_span(spec.base)} to {format_code_span(spec.head)}"
    threshold = f"{spec.threshold * 100:g}%"
    yield from _format_block(f"{format_run_headline(run)}. {sides}, with a threshold of {threshold}.")


def _format_collapsible_section(category: Category, rows: list[ComparisonRow]) -> Iterator[str]:
    """Format notes, which start expanded, or jobs that did not change, which start collapsed."""
    if category == NOTE:
        yield from _format_block(f"<details open><summary>{format_count(len(rows), 'note')}</summary>")
    else:
        yield from _format_block(f"<details><summary>{len(rows):,} {category}</summary>")
    cells = [_format_comparison_cells(row) for row in rows]
    yield from _format_table(["workload", "what"], cells, _MAX_ROWS_PER_CATEGORY)
    yield from _format_block("</details>")


def _format_change_section(run: Run, category: Category, rows: list[ComparisonRow]) -> Iterator[str]:
    yield from _format_block(f"### {category.capitalize()}")
    cells = []
    for row in rows:
        command = format_code_span(format_repeat_command(run, row.pair.head), _MAX_COMMAND_LENGTH)
        cells.append([*_format_comparison_cells(row), command])
    yield from _format_table(["workload", "what", "to repeat it"], cells, _MAX_ROWS_PER_CATEGORY)


def _format_comparison_cells(row: ComparisonRow) -> list[str]:
    return [format_code_span(row.job_name), format_code_span(row.text, 150)]


def _format_block(line: str) -> list[str]:
    """Return `line` with the blank line that ends a Markdown block."""
    return [line, ""]


def _format_table(heading: list[str], rows: list[list[str]], max_row_count: int) -> Iterator[str]:
    separator = ["---"] * len(heading)
    for row in (heading, separator, *rows[:max_row_count]):
        yield f"| {' | '.join(row)} |"
    yield ""
    if len(rows) > max_row_count:
        yield from _format_block(f"{len(rows) - max_row_count:,} more are in the JSON report.")
