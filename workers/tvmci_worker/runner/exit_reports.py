"""The failures of a process that died or exceeded a limit, and so could not report one itself."""

from __future__ import annotations

import signal

from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.status import Status

DUMP_STACK_SIGNAL = signal.SIGUSR2  # a task's process writes its Python stacks when it receives this
_MIB = 1 << 20


def make_timeout_failure(timeout_s: float) -> TaskFailure:
    """Return the failure of a process that was still running after `timeout_s`."""
    return TaskFailure(Status.TIMEOUT, f"still going after {timeout_s:g} s")


def make_crash_failure(exit_code: int) -> TaskFailure:
    """Return the failure of a process that ended early. A negative `exit_code` is a signal's number."""
    if exit_code >= 0:
        return TaskFailure(Status.CRASH, f"exited with code {exit_code}")
    signal_number = -exit_code
    try:
        signal_name = signal.Signals(signal_number).name
    except ValueError:  # most real-time signals have no name
        signal_name = f"signal {signal_number}"
    message = f"killed by {signal_name} ({signal.strsignal(signal_number)})"
    return TaskFailure(Status.CRASH, message, signal=signal_name)


def make_memory_failure(limit_bytes: int, used_bytes: int) -> TaskFailure:
    """Return the failure of a process whose resident memory exceeded `limit_bytes`."""
    message = f"used {used_bytes / _MIB:,.0f} MiB, over the limit of {limit_bytes / _MIB:,.0f} MiB"
    return TaskFailure(Status.OUT_OF_MEMORY, message)
