"""Executes a prepared run with a progress display, and prints its report."""

import sys
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from tvmci.api.option_reader import OptionReader
from tvmci.api.run_requests import PreparedRun, check_detached_reports
from tvmci.cli.output import Output, print_note
from tvmci.cli.progress import ProgressDisplay
from tvmci.cli.signals import stop_work_on_signal
from tvmci.common.errors import ExitCode
from tvmci.workflows.interrupts import RunInterrupted

if TYPE_CHECKING:
    from tvmci.api.stored_run import StoredRun

_MAX_TRACEBACK_COUNT = 10


def execute_and_report(preparation: AbstractContextManager[PreparedRun], reader: OptionReader) -> ExitCode:
    """Execute the run, and write and print its reports, even if a signal has stopped it."""
    output = Output.from_options(reader)
    check_detached_reports(reader, output)
    with preparation as prepared_run:
        try:
            with stop_work_on_signal(), ProgressDisplay(sys.stderr) as progress_display:
                run_id = prepared_run.execute_request(progress_display)
        except RunInterrupted as interrupt:
            run_id = interrupt.run_id

        from tvmci.api.stored_run import StoredRun  # late, since the reports' imports would delay the run

        stored_run = StoredRun.find(prepared_run.backend, run_id)
        if prepared_run.is_detached:
            _report_detached_run(stored_run, output)
            return ExitCode.SUCCESS
        return _report_ended_run(stored_run, output)


def _report_detached_run(stored_run: StoredRun, output: Output) -> None:
    from tvmci.reports.document_builder import create_run_document
    from tvmci.reports.json_report import encode_document

    run = stored_run.run
    output.write_json(encode_document(create_run_document(run)))
    output.print_lines([str(run.id)])
    print_note(f"To follow it: tvmci show {run.id} --wait{stored_run.backend.location_flags}")


def _report_ended_run(stored_run: StoredRun, output: Output) -> ExitCode:
    """Write the reports. Print one traceback for each group of failed tests, and then the summary."""
    from tvmci.reports.terminal import format_run, format_traceback

    summary = stored_run.summarize_results()
    stored_run.write_reports(output, summary)

    first_failures = [group.results[0] for group in summary.failure_groups]
    failed_tests = [result for result in first_failures if result.is_test and result.is_finding]
    for failed_test in failed_tests[:_MAX_TRACEBACK_COUNT]:
        result = stored_run.read_result(failed_test.job_number)
        if result and result.traceback:
            output.print_lines(format_traceback(result))
    output.print_lines(format_run(stored_run.run, summary, location_flags=stored_run.backend.location_flags))
    return summary.exit_code
