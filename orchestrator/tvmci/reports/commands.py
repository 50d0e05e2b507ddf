"""The command lines that reports suggest for a result: to repeat its job, or to write a reproducer."""

import re
import shlex

from tvmci.common.text import escape_unprintable
from tvmci.model.comparison import ComparisonKind, Verdict
from tvmci.model.pytest_project import PytestProject
from tvmci.model.result import Result
from tvmci.model.run import Run
from tvmci.model.side import Side
from tvmci_worker.protocol.status import Status

_DEFAULT_TOOLCHAIN = "current"
# The flags that end a comparison's repeat command, and that `repro` does not take.
_TIMING_OPTIONS = ("--threshold", "--budget")
_TIMING_SWITCH = "--measure-builds"
# A board in a target's canonical text, which has either flags or JSON.
_BOARD_ATTRIBUTE = re.compile(r'-board=|"board":')


def format_repeat_command(run: Run, result: Result) -> str:
    """Return the shell command that runs the job of `result` again."""
    if run.project and result.is_test:
        return _format_test_command(run.project, result)
    return _append_job_selection(run.repeat_command, run, result)


def format_repro_command(run: Run, result: Result) -> str | None:
    """Return the shell command that writes a reproducer of `result`, or None if it cannot have one.

    The command names the job and not the result's id, so it works without this database.
    """
    if not _can_reproduce(result):
        return None
    arguments = _remove_timing_flags(run.repeat_command[2:])
    if run.comparison and result.side is Side.BASE:
        # The base failed by itself, so the command runs that side alone, in place of `BASE HEAD`.
        arguments = [f"--{run.comparison.kind}", run.comparison.base, *arguments[2:]]
    return escape_unprintable(_append_job_selection(["tvmci", "repro", *arguments], run, result))


def format_failure_command(run: Run, result: Result) -> str:
    """Return the one command that a report shows for a failure: `repro` if it applies, else a repeat."""
    return format_repro_command(run, result) or escape_unprintable(format_repeat_command(run, result))


def _can_reproduce(result: Result) -> bool:
    if result.is_test:
        return False
    is_slower = result.comparison is not None and result.comparison.change.verdict is Verdict.SLOWER
    has_failed = result.phase is not None and result.status is not Status.INVALID
    if not (is_slower or has_failed):
        return False
    # A script runs on one machine, so it cannot reproduce what happened on a board after the build.
    return not (result.artifact and _BOARD_ATTRIBUTE.search(result.target))


def _remove_timing_flags(arguments: list[str]) -> list[str]:
    while True:
        if arguments[-1:] == [_TIMING_SWITCH]:
            arguments = arguments[:-1]
        elif len(arguments) >= 2 and arguments[-2] in _TIMING_OPTIONS:
            arguments = arguments[:-2]
        else:
            return arguments


def _format_test_command(project: PytestProject, result: Result) -> str:
    command = ["tvmci", "test", project.path_prefix + result.workload]
    if result.toolchain != _DEFAULT_TOOLCHAIN:
        command += ["--toolchain", result.toolchain]
    return shlex.join([*command, *project.repeat_args])


def _append_job_selection(command: list[str], run: Run, result: Result) -> str:
    """Quote `command`, and add the flags that select the job of `result`, except a compared one."""
    compared_kind = run.comparison.kind if run.comparison else None
    # Always in quotes, since zsh expands an unquoted `=word`.
    escaped_name = result.workload.replace("'", "'\\''")
    parts = [shlex.join(command), f"-k '={escaped_name}'"]
    if compared_kind is not ComparisonKind.TARGET:
        parts.append(f"--target {shlex.quote(result.target)}")
    if compared_kind is not ComparisonKind.PIPELINE:
        parts.append(f"--pipeline {shlex.quote(result.pipeline)}")
    return " ".join(parts)
