"""Guards the user's Python code in workloads and pipelines: classifies its errors, and watches its reads."""

from __future__ import annotations

import contextlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tvmci_worker.protocol.status import Status
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import TaskFailedError, classify_exception

MISSING_TORCH_MESSAGE = (
    "the toolchain lacks PyTorch; install it there, or pass --with torch if tvmci installs the toolchain"
)
_TVM_PREFIXES = (f"{os.path.dirname(tvm.__file__)}/", f"{os.path.dirname(tvm_ffi.__file__)}/")
_WORKER_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_READ_EVENTS = ("open", "os.listdir", "os.scandir")
_HARMLESS_PREFIXES = ("/proc/", "/sys/", "/dev/null", "/dev/urandom", "/dev/tty")


@contextlib.contextmanager
def attribute_errors(context: TaskContext) -> Iterator[None]:
    """Convert an exception of the user's code to a `TaskFailedError`.

    Its status is `error` if the exception came out of TVM, and `invalid` otherwise.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise TaskFailedError(Status.UNSCHEDULABLE, MISSING_TORCH_MESSAGE) from None
        status = Status.ERROR if _is_raised_by_tvm(error, context) else Status.INVALID
        failure = classify_exception(error, status)
        if isinstance(error, FileNotFoundError):
            failure.args = (f"{failure}; if your code reads it, list it under `files` in the suite",)
        raise failure  # noqa: B904 - the failure already has its cause


def watch_file_reads(context: TaskContext) -> None:
    """For the rest of this process, clear `context.is_reusable` on a read that no cache key covers.

    A cache key covers the task's blobs and the toolchain.
    """
    package_directories = [entry for entry in sys.path if entry.endswith("-packages")]
    directories = [
        context.scratch_directory,
        sysconfig.get_path("stdlib"),
        *package_directories,
        _WORKER_PACKAGE_DIRECTORY,
    ]
    covered_prefixes = (
        *(f"{directory}/" for directory in directories),
        *_TVM_PREFIXES,
        *context.blobs.values(),
        *_HARMLESS_PREFIXES,
    )

    def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event in _READ_EVENTS or (event == "ctypes.dlopen" and "/" in str(arguments[0]))
        if not is_read or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        # Every import lists the directories of sys.path.
        if not f"{path}/".startswith(covered_prefixes) and path not in sys.path:
            context.is_reusable = False

    sys.addaudithook(handle_audit_event)


def _is_raised_by_tvm(error: BaseException, context: TaskContext) -> bool:
    """Return whether `error` passed through TVM, and did not start in the user's code that TVM called."""
    file_names = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if file_names[-1].startswith(f"{context.scratch_directory}/"):
        return False
    return any(file_name.startswith(_TVM_PREFIXES) for file_name in file_names)
