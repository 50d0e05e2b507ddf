"""The `pytest` task: runs a session of pytest-xdist on its CPUs, with the tests that the driver assigns."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import sys
import tarfile
from pathlib import Path

import tvmci_worker
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.pytest_session import (
    PROJECT_BLOB_NAME,
    CollectionFinished,
    PytestRequest,
    SessionUpdate,
    TestOutcome,
)
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import EmptyResponse
from tvmci_worker.protocol.xdist_files import SESSION_DIRECTORY_VARIABLE, TARGETS_VARIABLE
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import InvalidInputError

_PLUGIN_NAMES = ("xdist", "tvmci_worker.pytest_plugin", "tvmci_worker.pytest_plugin.xdist_worker_plugin")
# An earlier tvmci in the toolchain registers the plugin under this name, and would add its option twice.
_EARLIER_PLUGIN_NAME = "pytest_tvmci"
_MAX_STDERR_LENGTH = 4_000
_MAX_STDOUT_LENGTH = 2_000
_MAX_INTERNAL_ERROR_LENGTH = 1_500
# pytest reports these two before it calls any hook, and only as text on stderr.
_CONFTEST_ERROR = re.compile(r"ImportError while loading conftest '(?P<path>.*)'")
_USAGE_PREFIX = re.compile(r"^ERROR: usage: .*\n.*?error: ")


def run_task(request: PytestRequest, context: TaskContext) -> EmptyResponse:
    """Run the session. The results go to the driver as events.

    Raises:
        InvalidInputError: The toolchain lacks pytest-xdist, or pytest rejects its arguments.
        InfrastructureError: pytest had an internal error.
    """
    if not importlib.util.find_spec("xdist"):
        raise InvalidInputError(f"{sys.executable} lacks pytest-xdist; install it in the toolchain")
    root = _locate_project(request, context)
    cwd = root / Path(request.cwd).relative_to(request.root)
    if PROJECT_BLOB_NAME in context.blobs:
        cwd.mkdir(parents=True, exist_ok=True)  # the snapshot omits a hidden or ignored directory
    session_directory = context.scratch_directory / "session"
    session_directory.mkdir()
    _prepare_environment(request, session_directory, cwd)
    stdout_path = session_directory / "stdout"
    stderr_path = session_directory / "stderr"
    _redirect_output(1, stdout_path)

    import pytest

    from tvmci_worker.runner.xdist.relay import SessionRelay

    leased_cpus = sorted(os.sched_getaffinity(0))
    process_count = len(leased_cpus) // request.thread_count
    relay = SessionRelay(
        request,
        root=root,
        session_directory=session_directory,
        cpus=leased_cpus[:process_count],
        send_update=context.reporter.send_event,
    )
    context.reporter.send_event(SessionUpdate(process_count))
    _redirect_output(2, stderr_path)
    exit_code = pytest.main(_build_arguments(request, root, process_count), plugins=[relay])

    stderr = _read_tail(stderr_path, _MAX_STDERR_LENGTH).replace(f"{root}/", "").strip()
    if match := _CONFTEST_ERROR.match(stderr):
        message = stderr.splitlines()[-1].removeprefix("E").strip()
        outcome = TestOutcome(Status.ERROR, phase=Phase.COLLECT, message=message, traceback=stderr)
        relay.report_collection([], {match["path"]: outcome}, CollectionFinished())
    relay.close()

    output = stderr or _read_tail(stdout_path, _MAX_STDOUT_LENGTH).strip()
    if exit_code == pytest.ExitCode.INTERNAL_ERROR:
        raise InfrastructureError(f"pytest failed: {output[-_MAX_INTERNAL_ERROR_LENGTH:]}")
    if not relay.collection_is_completed:
        raise InvalidInputError(f"pytest ran nothing: {_USAGE_PREFIX.sub('', output)}")
    return EmptyResponse()


def _locate_project(request: PytestRequest, context: TaskContext) -> Path:
    """Return the project's root directory on this machine, after unpacking its snapshot if it has one."""
    if PROJECT_BLOB_NAME not in context.blobs:
        return Path(request.root)
    root = context.scratch_directory / "project" / Path(request.root).name
    with tarfile.open(context.blobs[PROJECT_BLOB_NAME]) as archive:
        archive.extractall(root)  # the archive needs no filter, since its own code is about to run
    return root


def _prepare_environment(request: PytestRequest, session_directory: Path, cwd: Path) -> None:
    """Set the import path, working directory and variables, which xdist passes on to its processes."""
    # They import the plugins through a link. The package's parent directory must stay off the import path:
    # it may be tvmci's own site-packages, with another TVM.
    (session_directory / tvmci_worker.__name__).symlink_to(tvmci_worker.__path__[0])
    sys.path[:] = [str(session_directory), *sys.path, str(cwd)]
    # Where tvmci is installed, pytest marks this package for assertion rewriting, and warns that it has been
    # imported already. That is fatal under `-W error`. This docstring is pytest's way to opt out.
    tvmci_worker.__doc__ = "PYTEST_DONT_REWRITE"
    os.chdir(cwd)
    os.environ[SESSION_DIRECTORY_VARIABLE] = str(session_directory)
    os.environ[TARGETS_VARIABLE] = json.dumps(request.targets)
    os.environ["TVM_NUM_THREADS"] = str(request.thread_count)


def _build_arguments(request: PytestRequest, root: Path, process_count: int) -> list[str]:
    """List pytest's arguments. Those after the user's own override theirs."""
    arguments = []
    for plugin_name in _PLUGIN_NAMES:
        arguments += ["-p", plugin_name]
    arguments += ["-p", f"no:{_EARLIER_PLUGIN_NAME}"]
    return [
        *arguments,
        f"--rootdir={root}",
        *request.args,
        f"--numprocesses={process_count}",
        f"--maxprocesses={process_count}",
        "--max-worker-restart=1000000",
        "--color=no",
    ]


def _redirect_output(descriptor: int, path: Path) -> None:
    with open(path, "wb") as file:
        os.dup2(file.fileno(), descriptor)


def _read_tail(path: Path, max_length: int) -> str:
    return path.read_text(errors="replace")[-max_length:]
