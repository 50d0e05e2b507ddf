"""Builds the request of `bisect`, `explain`, `reduce` or `repro` from its subject and options."""

import os
import re
from dataclasses import replace

from tvmci.api.backend_options import read_max_slot_count
from tvmci.api.comparison_options import create_comparison_spec, read_timing_options
from tvmci.api.job_options import JobOptions, format_flag, get_repeat_args, read_job_options
from tvmci.api.option_reader import OptionReader
from tvmci.api.planners import create_planner
from tvmci.backends.backend import Backend
from tvmci.common.text import join_names
from tvmci.model.diagnosis import DiagnosisCommand, DiagnosisRequest
from tvmci.model.result import ResultId
from tvmci.planning.planner import Planner
from tvmci.planning.suite_paths import find_project_suite, load_suite
from tvmci.planning.toolchains import create_source
from tvmci.workflows.requests import DiagnoseRequest
from tvmci_worker.protocol.errors import UsageError

_RESULT_ID = re.compile(r"\d{1,9}-\d{1,9}")
_WORKLOAD_SUFFIXES = (".onnx", ".pt2", ".py", ".toml")
_UNTIMED_COMMANDS = (DiagnosisCommand.EXPLAIN, DiagnosisCommand.REDUCE)
_MAX_LISTED_WORKLOADS = 5


def create_diagnose_request(
    backend: Backend, command: DiagnosisCommand, subject: list[str], reader: OptionReader
) -> DiagnoseRequest:
    """Create the request for `subject`: a result's id, one job's paths, or BASE and HEAD ahead of those.

    Raises `UsageError` for any other `subject`, or an invalid option.
    """
    options = read_job_options([], reader)
    max_slot_count = read_max_slot_count(reader)
    if result_id := _parse_result_id(subject):
        _check_no_job_options(options)
        run = backend.find_run(str(result_id.run_id))
        return DiagnoseRequest(
            sources=backend.read_toolchain_specs(run.id).map_values(create_source),
            spec=None,
            diagnosis=DiagnosisRequest(command, result_id),
            max_slot_count=max_slot_count,
        )

    planner = _create_job_planner(backend, command, subject, options, reader)
    spec = planner.read_spec()
    if spec.job_count > len(planner.toolchain_specs):
        names = join_names([entry.workload.name for entry in spec.entries], _MAX_LISTED_WORKLOADS)
        raise UsageError(f"that is several jobs, of {names}; choose one with -k =NAME, --target, --pipeline")
    return DiagnoseRequest(
        sources=planner.create_sources(),
        spec=spec,
        diagnosis=DiagnosisRequest(command, result_id=None),
        max_slot_count=max_slot_count,
    )


def _parse_result_id(subject: list[str]) -> ResultId | None:
    """Return the id that `subject` is, if no file has that name. Raises `UsageError` for a run's id."""
    if len(subject) != 1 or os.path.exists(subject[0]):
        return None
    [text] = subject
    if text.isdecimal():
        raise UsageError(f"{text} is a run; name one of its results, such as {text}-1")
    return ResultId.parse(text) if _RESULT_ID.fullmatch(text) else None


def _check_no_job_options(options: JobOptions) -> None:
    given_args = get_repeat_args(replace(options, should_measure=True))
    given_args += format_flag("--target", options.targets)
    given_args += format_flag("--pipeline", options.pipelines)
    if given_args:
        raise UsageError(f"a result has its own settings, so leave out {given_args[0]}, or name a PATH")


def _create_job_planner(
    backend: Backend, command: DiagnosisCommand, subject: list[str], options: JobOptions, reader: OptionReader
) -> Planner:
    """Plan the job that makes the result to diagnose."""
    options = replace(options, pattern=options.pattern or "*")  # a pattern leaves out the suite's tests
    is_comparison = len(subject) > 1 and not _is_workload_path(subject[0])
    if not is_comparison:
        if command is DiagnosisCommand.BISECT:
            raise UsageError("bisect takes GOOD BAD PATH, or the id of a comparison's result, such as 12-4")
        options = replace(options, paths=subject, should_measure=False)
        return create_planner(options, backend, repeat_args=["run", *get_repeat_args(options)])

    base, head, *paths = subject
    should_measure = options.should_measure and command not in _UNTIMED_COMMANDS
    options = replace(options, paths=paths, should_measure=should_measure)
    timing = read_timing_options(reader)
    return create_planner(
        options,
        backend,
        repeat_args=["compare", base, head, *get_repeat_args(options), *timing.repeat_args],
        comparison=create_comparison_spec(base, head, options, timing),
    )


def _is_workload_path(argument: str) -> bool:
    """Tell a workload from a toolchain, which can be a path too: a wheel, an interpreter or its directory."""
    suite_path = find_project_suite([])
    if suite_path and argument in load_suite(suite_path).toolchains:
        return False
    if os.path.isdir(argument) and not os.path.exists(f"{argument}/bin/python"):
        return True
    return argument.startswith("builtin:") or argument.lower().endswith(_WORKLOAD_SUFFIXES)
