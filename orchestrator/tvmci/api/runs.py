"""Runs workloads, comparisons and tests, and resumes them.

Each function returns the run's report whatever the run found: its `exit_code` is the command's. Each raises
`UsageError` for invalid input, `InfrastructureError` for a fault that prevents the run, and `RunInterrupted`
after a `KeyboardInterrupt`. `on_progress` is called on the caller's thread.
"""

from contextlib import AbstractContextManager
from typing import Unpack

from tvmci.api.option_reader import OptionReader, convert_paths, convert_to_run_name, convert_to_text
from tvmci.api.options import CompareOptions, PathArgument, ResumeOptions, RunOptions, RunTestsOptions
from tvmci.api.report_files import ReportFiles
from tvmci.api.run_requests import (
    PreparedRun,
    check_detached_reports,
    prepare_comparison,
    prepare_resumption,
    prepare_run,
    prepare_tests,
)
from tvmci.api.stored_run import StoredRun
from tvmci.model.progress import ProgressCallback
from tvmci.reports.documents import RunReport


def run(
    *paths: PathArgument, on_progress: ProgressCallback | None = None, **options: Unpack[RunOptions]
) -> RunReport:
    """Compile, run, check and time the workloads in `paths`, or in tvmci.toml, as `tvmci run` does."""
    reader = OptionReader.from_keywords("run", options, RunOptions.__optional_keys__)
    return _execute_run(prepare_run(convert_paths(paths), reader), reader, on_progress)


def compare(
    base: PathArgument,
    head: PathArgument,
    *paths: PathArgument,
    on_progress: ProgressCallback | None = None,
    **options: Unpack[CompareOptions],
) -> RunReport:
    """Find what `head` breaks, fixes, slows down or speeds up, as `tvmci compare` does.

    `base` and `head` are both toolchains, both `pipeline:NAME` or both `target:SPEC`. The verdicts are in
    the report's `comparisons`.
    """
    reader = OptionReader.from_keywords("compare", options, CompareOptions.__optional_keys__)
    preparation = prepare_comparison(
        convert_to_text("base", base), convert_to_text("head", head), convert_paths(paths), reader
    )
    return _execute_run(preparation, reader, on_progress)


def run_tests(
    *paths: PathArgument, on_progress: ProgressCallback | None = None, **options: Unpack[RunTestsOptions]
) -> RunReport:
    """Run the pytest tests in `paths` across the workers, as `tvmci test` does."""
    reader = OptionReader.from_keywords("run_tests", options, RunTestsOptions.__optional_keys__)
    return _execute_run(prepare_tests(convert_paths(paths), reader), reader, on_progress)


def resume(
    run: int | str = "last", *, on_progress: ProgressCallback | None = None, **options: Unpack[ResumeOptions]
) -> RunReport:
    """Do the cancelled, lost and unschedulable jobs of a stored run, as `tvmci resume` does."""
    reader = OptionReader.from_keywords("resume", options, ResumeOptions.__optional_keys__)
    return _execute_run(prepare_resumption(convert_to_run_name(run), reader), reader, on_progress)


def _execute_run(
    preparation: AbstractContextManager[PreparedRun],
    reader: OptionReader,
    on_progress: ProgressCallback | None,
) -> RunReport:
    files = ReportFiles.from_options(reader)
    check_detached_reports(reader, files)
    with preparation as prepared_run:

        def write_partial_reports(run_id: int) -> None:
            if files.names:
                stopped_run = StoredRun.find(prepared_run.backend, run_id)
                stopped_run.write_reports(files, stopped_run.summarize_results())

        run_id = prepared_run.execute_request(on_progress, on_stop=write_partial_reports)
        return StoredRun.find(prepared_run.backend, run_id).create_report(files)
