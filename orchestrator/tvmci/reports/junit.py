"""Writes a run as JUnit XML."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, TextIO
from xml.etree import ElementTree

from tvmci.analysis.pairs import ResultPair, pair_results
from tvmci.analysis.summary import RunSummary
from tvmci.common.text import escape_unprintable, to_single_line
from tvmci.model.comparison import Verdict
from tvmci.model.result import NEUTRAL_STATUSES, NOT_RUN_STATUSES, SUCCESS_STATUSES, Result
from tvmci.model.run import Run
from tvmci.reports.changes import list_remarks
from tvmci.reports.commands import format_failure_command
from tvmci.reports.phrases import get_target_name
from tvmci_worker.protocol.status import Status


class _Tag(StrEnum):
    """The child element of a test case that did not simply pass."""

    FAILURE = "failure"
    ERROR = "error"  # also for a job that did not run, which as `skipped` would look like a success
    SKIPPED = "skipped"
    FLAKY_FAILURE = "flakyFailure"  # Maven Surefire's extension


_VERDICT_ORDER = list(Verdict)
_SKIPPED_VERDICTS = (Verdict.INCONCLUSIVE, Verdict.STILL_FAILING)
_PASSING_STATUSES = (*SUCCESS_STATUSES, Status.XPASS)
# Where a test's tag differs from that of a workload with the same status.
_TEST_TAGS = {Status.ERROR: _Tag.ERROR, Status.FLAKY: _Tag.FLAKY_FAILURE}


@dataclass(frozen=True, kw_only=True)
class _Case:
    """One `testcase` element. `type` and `message` are the attributes of its `tag`."""

    result: Result
    tag: _Tag | None
    type: str
    message: str


class _CaseName(NamedTuple):
    class_name: str
    name: str


def write_junit(file: TextIO, run: Run, summary: RunSummary, results: Iterable[Result]) -> None:
    """Write the JUnit report of `run` to `file`. `results` are those of `summary` with their details."""
    tag_counts = Counter(case.tag for case in _create_cases(run, summary.results))
    file.write(
        '<?xml version="1.0" encoding="utf-8"?>\n<testsuites>\n'
        f'<testsuite name="tvmci run {run.id}" tests="{tag_counts.total()}" '
        f'failures="{tag_counts[_Tag.FAILURE]}" errors="{tag_counts[_Tag.ERROR]}" '
        f'skipped="{tag_counts[_Tag.SKIPPED]}" time="{run.duration_s:.3f}" '
        f'timestamp="{run.started_at:%Y-%m-%dT%H:%M:%S}">\n'
    )
    for case in _create_cases(run, results):
        file.write(ElementTree.tostring(_create_element(run, case), encoding="unicode") + "\n")
    file.write("</testsuite>\n</testsuites>\n")


def _create_cases(run: Run, results: Iterable[Result]) -> Iterator[_Case]:
    if run.comparison:
        return map(_create_comparison_case, pair_results(results))
    return map(_create_result_case, results)


def _create_comparison_case(pair: ResultPair) -> _Case:
    worst_verdict = min(pair.comparison.verdicts, key=_VERDICT_ORDER.index)
    tag = None
    if pair.base.status in NOT_RUN_STATUSES or pair.head.status in NOT_RUN_STATUSES:
        tag = _Tag.ERROR
    elif pair.head.is_finding:
        tag = _Tag.FAILURE
    elif worst_verdict in _SKIPPED_VERDICTS:
        tag = _Tag.SKIPPED
    message = "; ".join(f"{remark.category}: {remark.text}" for remark in list_remarks(pair))
    return _Case(result=pair.head, tag=tag, type=worst_verdict.value, message=message)


def _create_result_case(result: Result) -> _Case:
    status = result.status
    message = result.message
    if status in _PASSING_STATUSES:
        tag = None
    elif status in NOT_RUN_STATUSES:
        tag = _Tag.ERROR
    elif result.is_finding or status in NEUTRAL_STATUSES:
        tag = _Tag.FAILURE if result.is_finding else _Tag.SKIPPED
        if result.is_test:
            tag = _TEST_TAGS.get(status, tag)
    else:
        tag = _Tag.SKIPPED
        message = f"known {status}: {message}"
    return _Case(result=result, tag=tag, type=status.value, message=message)


def _create_element(run: Run, case: _Case) -> ElementTree.Element:
    result = case.result
    case_name = _get_case_name(run, result)
    element = ElementTree.Element(
        "testcase",
        classname=escape_unprintable(case_name.class_name),
        name=escape_unprintable(case_name.name),
        time=f"{sum(result.phases_s.values()):.3f}",
    )
    if case.tag:
        paragraphs = [result.message, result.traceback]
        if case.tag is not _Tag.SKIPPED:
            paragraphs.append(format_failure_command(run, result))
        message = to_single_line(case.message, 500)
        child = ElementTree.SubElement(element, case.tag.value, type=case.type, message=message)
        child.text = escape_unprintable("\n\n".join(text for text in paragraphs if text))
    if result.log:
        ElementTree.SubElement(element, "system-out").text = escape_unprintable(result.log)
    return element


def _get_case_name(run: Run, result: Result) -> _CaseName:
    """Name a case. A test gets the names that pytest gives it, so that a CI server's history continues."""
    if not result.is_test:
        return _CaseName(f"{get_target_name(run, result)}.{result.pipeline}", result.workload)
    address, bracket, parameters = result.workload.partition("[")
    file_path, *scopes = address.split("::")
    module_name = file_path.removesuffix(".py").replace("/", ".")
    *parents, name = [module_name, *scopes]
    return _CaseName(".".join(parents), name + bracket + parameters)
