"""Monitors one xdist process from outside: enforces the limits of each test, and explains a crash."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import stat
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tvmci_worker.protocol import xdist_files
from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.json_codec import decode_line, encode_line
from tvmci_worker.protocol.pytest_session import TestOutcome
from tvmci_worker.protocol.resources import Limits
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.xdist_files import (
    TEST_ACTIVITIES,
    Activity,
    ActivityRecord,
    ProcessCollection,
    ProcessSettings,
)
from tvmci_worker.runner.exit_reports import make_crash_failure, make_memory_failure, make_timeout_failure
from tvmci_worker.runner.processes import get_tree_resident_bytes
from tvmci_worker.runner.xdist.outcomes import truncate_middle

_Content = TypeVar("_Content")

_MIN_COLLECTION_TIMEOUT_S = 60  # the first file imports TVM
_STACK_DUMP_WAIT_S = 0.05
_EXIT_POLL_COUNT = 50
_EXIT_POLL_INTERVAL_S = 0.02
_MAX_OUTPUT_BYTES = 64_000
# A frame of the interpreter's own C code, in the backtrace that TVM prints after a segfault.
_CPYTHON_FRAME = re.compile(r'^  File "(?:\./)?(?:Python|Objects|Modules|Include)/.*\n', re.MULTILINE)
_FRAMEWORK_MARKERS = ("/_pytest/", "/pluggy/", "/execnet/", "/xdist/", '"<string>"', "Extension modules")
_INTERRUPTED_FAILURE = TaskFailure(
    Status.ERROR, message="it ended pytest's session, by pytest.exit or an internal error"
)


@dataclass(frozen=True)
class ExitReport:
    """What a process was doing when it ended abnormally, and the outcome of that test or collector."""

    activity: Activity
    node_id: str
    outcome: TestOutcome


class ProcessMonitor:
    """Reads the files that one process writes to `directory`, which is created empty but for `settings`."""

    def __init__(self, directory: Path, settings: ProcessSettings, limits: Limits) -> None:
        self._directory = directory
        self._limits = limits
        self._output_descriptors: list[int] = []
        # What the timeout applies to: a test's node id, so that its phases count together, or else a record.
        self._timed_step: str | ActivityRecord | None = None
        self._step_started_s = time.monotonic()
        self._limit_failure: TaskFailure | None = None  # set once the process has been killed for a limit
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        (directory / xdist_files.SETTINGS_FILE).write_bytes(encode_line(settings))

    @property
    def was_interrupted(self) -> bool:
        """Whether a test ended the process's pytest session, as `pytest.exit` does, without a crash."""
        return (self._directory / xdist_files.INTERRUPTED_FILE).exists()

    def read_collection(self) -> ProcessCollection:
        """Return what the process has collected, and start following its captured output."""
        content = (self._directory / xdist_files.COLLECTION_FILE).read_bytes()
        collection = decode_line(ProcessCollection, content)
        pid = self._read_pid()
        for descriptor in collection.output_descriptors:
            path = f"/proc/{pid}/fd/{descriptor}"  # pytest's capture files have no name
            with contextlib.suppress(OSError):
                if stat.S_ISREG(os.stat(path).st_mode):
                    self._output_descriptors.append(os.open(path, os.O_RDONLY))
        return collection

    def enforce_limits(self) -> None:
        """Kill the process and its children if it is over the memory limit or the timeout."""
        pid = self._read_pid()
        record = self._read_file(xdist_files.ACTIVITY_FILE, ActivityRecord)
        if not (pid and record):
            return
        is_in_test = record.activity in TEST_ACTIVITIES
        step = record.node_id if is_in_test else record
        if step != self._timed_step:
            self._timed_step = step
            self._step_started_s = time.monotonic()
        timeout_s = self._limits.timeout_s
        if not is_in_test:
            timeout_s = max(timeout_s, _MIN_COLLECTION_TIMEOUT_S)
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            if self._limit_failure or _peek_exit_code(pid) is not None:
                os.killpg(pid, signal.SIGKILL)  # a surviving child may hold xdist's pipes open
                return
            # Memory comes first: a test that is over both limits is probably slow because of its size.
            used_bytes = get_tree_resident_bytes([pid])
            if used_bytes > self._limits.memory_bytes:
                self._limit_failure = make_memory_failure(self._limits.memory_bytes, used_bytes)
                os.killpg(pid, signal.SIGKILL)
            elif record.activity is not Activity.IDLE and time.monotonic() > self._step_started_s + timeout_s:
                self._limit_failure = make_timeout_failure(timeout_s)
                os.kill(pid, xdist_files.DUMP_STACK_SIGNAL)
                time.sleep(_STACK_DUMP_WAIT_S)
                os.killpg(pid, signal.SIGKILL)

    def get_exit_report(self) -> ExitReport:
        """Explain why the process has crashed or was interrupted, and kill what remains of it."""
        record = self._read_file(xdist_files.ACTIVITY_FILE, ActivityRecord)
        record = record or ActivityRecord(0, Activity.START)
        exit_code = self._end_process_group()
        if self._limit_failure:
            failure = self._limit_failure
        elif exit_code is None or self.was_interrupted:
            failure = _INTERRUPTED_FAILURE
        else:
            failure = make_crash_failure(exit_code)
        has_phase = record.activity in (*TEST_ACTIVITIES, Activity.COLLECT)
        was_timed = self._timed_step == record.node_id
        outcome = TestOutcome(
            failure.status,
            phase=Phase(record.activity.value) if has_phase else None,
            message=failure.message,
            signal=failure.signal,
            traceback=truncate_middle(self._read_stacks()),
            log=truncate_middle(self._read_output()),
            duration_s=time.monotonic() - self._step_started_s if was_timed else 0.0,
            killed_process=True,
        )
        return ExitReport(record.activity, record.node_id, outcome)

    def close(self) -> None:
        """Stop following the captured output."""
        while self._output_descriptors:
            os.close(self._output_descriptors.pop())

    def _read_file(self, name: str, content_type: type[_Content]) -> _Content | None:
        """Decode the first line of a file. Return None if it is missing or only partly written."""
        try:
            with open(self._directory / name, "rb") as file:
                return decode_line(content_type, file.readline())
        except (OSError, ValueError):
            return None

    def _read_pid(self) -> int | None:
        return self._read_file(xdist_files.PID_FILE, int)

    def _end_process_group(self) -> int | None:
        """Wait briefly for the process to exit, and then kill its group. Return its own exit code, if any."""
        pid = self._read_pid()
        if not pid:
            return None
        exit_code = None
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            # xdist notices that the pipes have closed just before the process has exited.
            for _ in range(_EXIT_POLL_COUNT):
                exit_code = _peek_exit_code(pid)
                if exit_code is not None:
                    break
                time.sleep(_EXIT_POLL_INTERVAL_S)
            os.killpg(pid, signal.SIGKILL)
        return exit_code

    def _read_stacks(self) -> str:
        stack_path = self._directory / xdist_files.STACK_FILE
        if not stack_path.exists():
            return ""
        return remove_framework_frames(stack_path.read_text(errors="replace"))

    def _read_output(self) -> str:
        """Return the end of what pytest had captured from the running test."""
        output = b""
        for descriptor in self._output_descriptors:
            offset = max(os.fstat(descriptor).st_size - _MAX_OUTPUT_BYTES, 0)
            output += os.pread(descriptor, _MAX_OUTPUT_BYTES, offset)
        return _CPYTHON_FRAME.sub("", output.decode(errors="replace"))


def remove_framework_frames(stacks: str) -> str:
    """Remove the frames of pytest and xdist from faulthandler's `stacks`, and threads with no others."""
    threads = []
    for thread in stacks.split("\n\n"):
        lines = [line for line in thread.splitlines() if not any(text in line for text in _FRAMEWORK_MARKERS)]
        if len(lines) > 1:  # the first is a heading
            threads.append("\n".join(lines))
    return "\n\n".join(threads)


def _peek_exit_code(pid: int) -> int | None:
    """Return the exit code, or a signal's number negated, or None if the process is alive.

    A dead process is left unreaped, so that its pid still names its process group.
    """
    status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if status is None:
        return None
    return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status
