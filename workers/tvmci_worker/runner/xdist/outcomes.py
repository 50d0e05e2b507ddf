"""Combines all that pytest reports about one test, or one collector, into a `TestOutcome`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pytest

from tvmci_worker.protocol.pytest_session import TestOutcome
from tvmci_worker.protocol.status import Phase, Status

_Report = pytest.TestReport | pytest.CollectReport

_MAX_MESSAGE_LENGTH = 2_000
_HEAD_LENGTH = 4_000
_TAIL_LENGTH = 28_000
_PHASES_BY_NAME = {phase.value: phase for phase in (Phase.COLLECT, Phase.SETUP, Phase.CALL, Phase.TEARDOWN)}


def create_outcome(reports: Sequence[_Report]) -> TestOutcome:
    """Combine the `reports` of a test's setup, call, subtests and teardown."""
    own_reports = [report for report in reports if not _is_subtest_report(report)]
    outcome = _decide_outcome(reports, own_reports)
    # Later reports repeat the sections of earlier ones.
    sections = dict(section for report in reports for section in report.sections)
    log = "".join(f"--- {title} ---\n{text.rstrip()}\n" for title, text in sections.items())
    return replace(
        outcome,
        message=outcome.message[:_MAX_MESSAGE_LENGTH],
        log=truncate_middle(log),
        duration_s=float(sum(getattr(report, "duration", 0) for report in own_reports)),
    )


def truncate_middle(text: str) -> str:
    """Keep the start and the end of a long `text`."""
    excess_length = len(text) - _HEAD_LENGTH - _TAIL_LENGTH
    if excess_length <= 0:
        return text
    return f"{text[:_HEAD_LENGTH]}\n[{excess_length:,} characters left out]\n{text[-_TAIL_LENGTH:]}"


def _is_subtest_report(report: _Report) -> bool:
    return hasattr(report, "context")


def _decide_outcome(reports: Sequence[_Report], own_reports: Sequence[_Report]) -> TestOutcome:
    """The first failure decides, even a subtest's, as it does pytest's exit code."""
    if failed_reports := [report for report in reports if report.failed]:
        status = Status.FAIL if failed_reports[0].when == "call" else Status.ERROR
        return _create_failure_outcome(status, failed_reports)
    for report in own_reports:
        if hasattr(report, "wasxfail"):
            return TestOutcome(Status.XFAIL if report.skipped else Status.XPASS, message=str(report.wasxfail))
    for report in own_reports:
        if report.skipped:
            return TestOutcome(Status.SKIPPED, message=_get_skip_reason(report))
    # pytest-rerunfailures reports this outcome for an attempt that it retries.
    if rerun_reports := [report for report in own_reports if str(report.outcome) == "rerun"]:
        return _create_failure_outcome(Status.FLAKY, rerun_reports)
    return TestOutcome(Status.PASS)


def _create_failure_outcome(status: Status, failed_reports: Sequence[_Report]) -> TestOutcome:
    first_report = failed_reports[0]
    return TestOutcome(
        status,
        phase=_PHASES_BY_NAME.get(first_report.when or ""),
        message=_get_failure_message(first_report),
        traceback=truncate_middle("\n\n".join(str(report.longrepr) for report in failed_reports)),
    )


def _get_skip_reason(report: _Report) -> str:
    if isinstance(report.longrepr, tuple | list):
        _path, _line_number, reason = report.longrepr
    else:
        reason = report.longreprtext
    return reason.removeprefix("Skipped").removeprefix(": ")


def _get_failure_message(report: _Report) -> str:
    """Return the exception's message or, without one, the last line that pytest marks as an error."""
    if crash := getattr(report.longrepr, "reprcrash", None):
        return str(crash.message)
    lines = report.longreprtext.strip().splitlines() or [""]
    for line in reversed(lines):
        if line.startswith("E  "):
            return line.removeprefix("E").strip()
    return lines[-1]
