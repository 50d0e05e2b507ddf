"""Classifies the exceptions of a task: is TVM, the user's input or the machine responsible?

A `TaskFailedError` is a finding about the job. Any other exception that leaves a task is an infrastructure
error, and the job is retried.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from tvmci_worker.protocol.checking import CheckReport
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.failure import PassReport
from tvmci_worker.protocol.status import Status

# TVM has no exception types for these conditions, so they are recognized by their messages.
_UNSUPPORTED_PATTERN = re.compile(
    r"unsupported|not (?:yet |currently )?(?:supported|implemented|enabled)|(?:does ?n.t|do not) support"
    r"|(?:only|currently) support|supports? only|only .{1,80} (?:is|are) (?:currently )?supported"
    r"|Cannot find global function target\.build"
    r"|cannot handle|unknown dtype|only constant|must be a constant",
    re.IGNORECASE,
)
_UNSUPPORTED_SEARCH_CHARS = 500  # the rest of a message may quote the program
_UNSUPPORTED_TYPE_NAMES = {"NotImplementedError", "OpNotImplemented", "OpAttributeUnImplemented"}
_OUT_OF_MEMORY_PATTERN = re.compile(r"std::bad_alloc|out of memory|Failed to allocate memory", re.IGNORECASE)
_MISSING_SDK_PATTERN = re.compile(
    r"Cannot find (?:ROCm|CUDA|libdevice)|No such file.*libdevice|nvcc fatal *: Unsupported gpu"
)
_OLD_LIBC_PATTERN = re.compile(r"version `(?:GLIBC|GCC)_[\d.]+' not found")
_MACHINE_ERROR_PATTERN = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EMFILE))))


class TaskFailedError(Exception):
    """Ends a task with a `TaskFailure` that has this status, message and details.

    The failure's traceback is that of `__cause__`, if there is one.
    """

    def __init__(
        self,
        status: Status,
        message: str,
        *,
        check_report: CheckReport | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.check_report = check_report
        self.pass_report: PassReport | None = None
        self.inputs_rejected = False


class InvalidInputError(TaskFailedError):
    """The user's workload or pipeline is invalid."""

    def __init__(self, message: str) -> None:
        super().__init__(Status.INVALID, message)


def describe_exception(error: BaseException) -> str:
    """Return the exception's type name and message, as the last line of a traceback has them."""
    return f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ")


def classify_exception(error: BaseException, status: Status, prefix: str = "") -> TaskFailedError:
    """Convert `error` to a failure with `status`, or with a more specific status that its text implies.

    The failure's message is `prefix` followed by the description of `error`.

    Raises:
        BaseException: `error` itself, if the machine is responsible, as for a full disk.
    """
    if isinstance(error, TaskFailedError):
        return error
    description = describe_exception(error)
    if isinstance(error, InfrastructureError) or _MACHINE_ERROR_PATTERN.search(description):
        raise error
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY_PATTERN.search(description):
        status = Status.OUT_OF_MEMORY
    elif _MISSING_SDK_PATTERN.search(description):
        status = Status.UNSCHEDULABLE
        prefix = "this machine lacks the device's compiler: "
    elif _OLD_LIBC_PATTERN.search(description):
        status = Status.UNSCHEDULABLE
        prefix = "it was built on a machine with a newer C library: "
    elif status is Status.ERROR and _is_unsupported_feature(error, description):
        status = Status.UNSUPPORTED
    failure = TaskFailedError(status, prefix + description)
    failure.__cause__ = error
    return failure


def _is_unsupported_feature(error: BaseException, description: str) -> bool:
    if type(error).__name__ in _UNSUPPORTED_TYPE_NAMES:
        return True
    return bool(_UNSUPPORTED_PATTERN.search(description[:_UNSUPPORTED_SEARCH_CHARS]))


@contextlib.contextmanager
def blame(status: Status, prefix: str = "") -> Iterator[None]:
    """Convert any exception of the block with `classify_exception`.

    Keep tvmci's own logic outside the block, or its bugs would be reported as TVM's.
    """
    try:
        yield
    except Exception as error:
        raise classify_exception(error, status, prefix)  # noqa: B904 - the failure already has its cause
