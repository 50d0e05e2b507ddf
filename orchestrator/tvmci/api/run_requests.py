"""Builds the requests of `run`, `compare`, `run_tests` and `resume`, for both front ends.

Each `prepare_` function is a context manager that keeps the backend open, so that the caller can stream the
run's reports after executing it.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tvmci.api.backend_options import open_selected_backend, read_max_slot_count
from tvmci.api.comparison_options import create_comparison_spec, read_timing_options
from tvmci.api.job_options import format_flag, get_repeat_args, read_job_options
from tvmci.api.option_reader import OptionReader
from tvmci.api.options import MAX_RETRY_COUNT
from tvmci.api.planners import create_planner, create_pytest_options
from tvmci.api.progress import execute_with_progress
from tvmci.api.report_files import ReportFiles
from tvmci.backends.backend import Backend
from tvmci.model.progress import ProgressCallback
from tvmci.planning.planner import Planner
from tvmci.planning.pytest_project import find_parent_suite_file
from tvmci.planning.toolchains import create_source
from tvmci.workflows.requests import ResumeRequest, RunRequest
from tvmci_worker.protocol.errors import UsageError


@dataclass(frozen=True)
class PreparedRun:
    """A validated request, with the open backend that is to execute it."""

    backend: Backend
    request: RunRequest | ResumeRequest
    is_detached: bool

    def execute_request(
        self, on_progress: ProgressCallback | None, on_stop: Callable[[int], object] = lambda run_id: None
    ) -> int:
        """Return the run's id once it has ended or, if it is detached, once it is stored.

        Raises `RunInterrupted` if a `KeyboardInterrupt` has stopped it, after calling `on_stop` with its id.
        """
        if self.is_detached:
            return self.backend.submit_request(self.request)
        return execute_with_progress(self.backend, self.request, on_progress, on_stop)


def check_detached_reports(reader: OptionReader, files: ReportFiles) -> None:
    """Raise `UsageError` if `files` has a report of results that a detached run does not wait for."""
    if reader.read_flag("detach") and (files.junit or files.markdown):
        raise UsageError("--detach returns before there are results; get reports from `tvmci show --wait`")


@contextlib.contextmanager
def prepare_run(paths: list[str], reader: OptionReader) -> Iterator[PreparedRun]:
    """Prepare a run of the workloads in `paths`, with `RunOptions`."""
    options = read_job_options(paths, reader)
    with open_selected_backend(reader) as backend:
        planner = create_planner(options, backend, repeat_args=["run", *get_repeat_args(options)])
        yield _prepare_new_run(backend, planner, reader)


@contextlib.contextmanager
def prepare_comparison(base: str, head: str, paths: list[str], reader: OptionReader) -> Iterator[PreparedRun]:
    """Prepare a comparison of `head` with `base`, with `CompareOptions`."""
    options = read_job_options(paths, reader)
    timing = read_timing_options(reader)
    comparison = create_comparison_spec(base, head, options, timing)
    repeat_args = ["compare", base, head, *get_repeat_args(options)]
    repeat_args += format_flag("--measure-builds", timing.measures_builds)
    repeat_args += timing.repeat_args
    with open_selected_backend(reader) as backend:
        planner = create_planner(options, backend, repeat_args=repeat_args, comparison=comparison)
        yield _prepare_new_run(backend, planner, reader)


@contextlib.contextmanager
def prepare_tests(paths: list[str], reader: OptionReader) -> Iterator[PreparedRun]:
    """Prepare a run of the pytest tests in `paths`, with `RunTestsOptions`."""
    paths = _add_parent_suite_file(paths)
    given_options = read_job_options(paths, reader)
    include_patterns = reader.read_texts("include")
    baseline_name = reader.read_text_or_number("against")
    pytest_args = format_flag("-k", given_options.pattern) + reader.read_texts("pytest_args")

    # These three options are pytest's here, and select no workloads.
    options = replace(given_options, pattern=None, targets=[], thread_count=None)
    shared_options = create_pytest_options(options)
    test_repeat_args = [
        *shared_options.repeat_args,
        *format_flag("--target", given_options.targets),
        *format_flag("--include", include_patterns),
        *format_flag("--threads", given_options.thread_count),
    ]
    with open_selected_backend(reader) as backend:
        pytest_options = replace(
            shared_options,
            paths=[path for path in paths if not path.endswith(".toml")],
            args=pytest_args,
            targets=given_options.targets or None,
            retry_count=reader.read_integer("retries", minimum=0, maximum=MAX_RETRY_COUNT),
            include_patterns=include_patterns or None,
            thread_count=given_options.thread_count,
            baseline_run_id=backend.find_run(baseline_name).id if baseline_name else None,
            repeat_args=test_repeat_args,
        )
        repeat_args = ["test", *get_repeat_args(options)]
        planner = create_planner(options, backend, repeat_args=repeat_args, pytest_options=pytest_options)
        yield _prepare_new_run(backend, planner, reader)


@contextlib.contextmanager
def prepare_resumption(run_name: str, reader: OptionReader) -> Iterator[PreparedRun]:
    """Prepare to finish the stored run `run_name`, with `ResumeOptions`."""
    max_slot_count = read_max_slot_count(reader)
    with open_selected_backend(reader) as backend:
        run_id = backend.find_run(run_name).id
        sources = backend.read_toolchain_specs(run_id).map_values(create_source)
        request = ResumeRequest(sources=sources, run_id=run_id, max_slot_count=max_slot_count)
        yield PreparedRun(backend, request, is_detached=reader.read_flag("detach"))


def _prepare_new_run(backend: Backend, planner: Planner, reader: OptionReader) -> PreparedRun:
    request = RunRequest(
        sources=planner.create_sources(),
        read_spec=planner.read_spec,
        max_slot_count=read_max_slot_count(reader),
    )
    return PreparedRun(backend, request, is_detached=reader.read_flag("detach"))


def _add_parent_suite_file(paths: list[str]) -> list[str]:
    """Tests are run from any of their directories, and their suite file is at the top."""
    if any(path.endswith(".toml") for path in paths):
        return paths
    suite_path = find_parent_suite_file()
    if suite_path is None:
        return paths
    return [suite_path, *(paths or ["."])]
