"""Starts a task's process and supervises it: enforces its limits, collects its log, and reports its death.

This is the parent's side. See `child` for the code that the fork runs.
"""

from __future__ import annotations

import contextlib
import os
import select
import time
from collections.abc import Sequence
from dataclasses import replace

from tvmci_worker.protocol.failure import TaskProgress
from tvmci_worker.protocol.json_codec import JsonObject, decode_line, encode_line
from tvmci_worker.protocol.messages import RunTaskMessage, SandboxMessage, SandboxResult
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import TaskKind
from tvmci_worker.runner import processes
from tvmci_worker.runner.child import ChildMessage, ChildPipes, run_child
from tvmci_worker.runner.exit_reports import (
    DUMP_STACK_SIGNAL,
    make_crash_failure,
    make_memory_failure,
    make_timeout_failure,
)

_READ_BYTES = 65_536
_POLL_INTERVAL_S = 0.025
_SLOW_POLL_INTERVAL_S = 0.25  # polling disturbs a measurement, and is costly for pytest's many processes
_STACK_DUMP_WAIT_S = 0.05
_MAX_FINAL_READS = 4


class HostDisconnectedError(Exception):
    """The host closed its connection to the sandbox."""


class TruncatingBuffer:
    """Keeps the first `head_bytes` and the last `tail_bytes` of a stream."""

    def __init__(self, head_bytes: int = 4_096, tail_bytes: int = 28_672) -> None:
        self._head_bytes = head_bytes
        self._tail_bytes = tail_bytes
        self._content = bytearray()
        self._dropped_bytes = 0

    def append(self, chunk: bytes) -> None:
        self._content += chunk
        excess_bytes = len(self._content) - self._head_bytes - self._tail_bytes
        if excess_bytes > 0:
            del self._content[self._head_bytes : self._head_bytes + excess_bytes]
            self._dropped_bytes += excess_bytes

    def get_text(self) -> str:
        """Return the decoded content, with a line that says how much was dropped."""
        marker = f"\n[{self._dropped_bytes:,} bytes left out]\n".encode() if self._dropped_bytes else b""
        content = self._content[: self._head_bytes] + marker + self._content[self._head_bytes :]
        return content.decode(errors="replace")


class PhaseTimer:
    """Adds up the time that a task spends in each phase. It may enter a phase more than once."""

    def __init__(self) -> None:
        self.current_phase: Phase | None = None
        self._entered_at = 0.0
        self._finished_s: dict[Phase, float] = {}

    def enter_phase(self, phase: Phase, now: float) -> None:
        self._finished_s = self.get_durations(now)
        self.current_phase = phase
        self._entered_at = now

    def get_durations(self, now: float) -> dict[Phase, float]:
        """Return the seconds in each phase, counting the current one until `now`."""
        durations_s = dict(self._finished_s)
        if self.current_phase:
            durations_s[self.current_phase] = durations_s.get(self.current_phase, 0) + now - self._entered_at
        return durations_s


class TaskProcess:
    """A fork that starts `first_task` at once. If that shares its process, `start_task` gives it the next.

    The fork closes `private_descriptors`, so that a task cannot reach the host or another task's process.
    """

    def __init__(self, first_task: RunTaskMessage, private_descriptors: Sequence[int]) -> None:
        requests_read, requests_write = os.pipe()
        messages_read, messages_write = os.pipe()
        log_read, log_write = os.pipe()
        stacks_read, stacks_write = os.pipe()
        self.pipes = ChildPipes(
            requests=requests_write, messages=messages_read, log=log_read, stacks=stacks_read
        )
        child_pipes = ChildPipes(
            requests=requests_read, messages=messages_write, log=log_write, stacks=stacks_write
        )
        self.pid = os.fork()
        if self.pid == 0:
            for descriptor in (*private_descriptors, *self.pipes.descriptors):
                os.close(descriptor)
            run_child(first_task, child_pipes)
        for descriptor in child_pipes.descriptors:
            os.close(descriptor)

    def start_task(self, task: RunTaskMessage) -> None:
        """Start `task` in this shared process, whose previous task has ended."""
        os.sched_setaffinity(self.pid, task.cpus)
        self.send_line(encode_line(task))

    def send_line(self, line: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # TaskMonitor reports the process's death
            processes.write_all(self.pipes.requests, line)

    def poll_exit_code(self) -> int | None:
        """Reap the process and return its exit code, or return None if it is still running."""
        pid, wait_status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(wait_status) if pid else None

    def close(self) -> None:
        """Close the pipes. The caller kills the process."""
        for descriptor in self.pipes.descriptors:
            os.close(descriptor)


class TaskMonitor:
    """Supervises one task in `process`.

    Args:
        host_descriptor: The sandbox's socket, through which the task's events are relayed.
        idle_pid: An idle shared process, whose memory does not count toward the task's.
    """

    def __init__(
        self, process: TaskProcess, task: RunTaskMessage, host_descriptor: int, idle_pid: int | None
    ) -> None:
        self._process = process
        self._limits = task.limits
        self._host_descriptor = host_descriptor
        self._idle_pid = idle_pid
        polls_slowly = task.is_exclusive or task.kind is TaskKind.PYTEST
        self._poll_interval_s = _SLOW_POLL_INTERVAL_S if polls_slowly else _POLL_INTERVAL_S
        self._open_descriptors = [process.pipes.messages, process.pipes.log, process.pipes.stacks]
        self._partial_message = b""
        self._log = TruncatingBuffer()
        self._stacks = TruncatingBuffer()
        self._phase_timer = PhaseTimer()
        self._progress = TaskProgress()
        self._reported_result: SandboxResult | None = None
        self._timeout_started_at = time.monotonic()

    def wait_for_result(self) -> SandboxResult:
        """Return the result that the task reports, or a failure if it dies or exceeds a limit.

        Raises:
            HostDisconnectedError: The host closed the connection.
        """
        result = self._poll_until_ended()
        ended_at = time.monotonic()
        if result.status is Status.TIMEOUT:
            os.kill(self._process.pid, DUMP_STACK_SIGNAL)
            time.sleep(_STACK_DUMP_WAIT_S)
        # A descendant may still be writing, so the pipes are not read to their end.
        for _ in range(_MAX_FINAL_READS):
            if not self._read_pipes(timeout_s=0):
                break
        failure = result.failure
        if failure:
            failure = replace(
                failure,
                phase=self._phase_timer.current_phase,
                progress=self._progress,
                traceback=failure.traceback or self._stacks.get_text(),
            )
        phases_s = self._phase_timer.get_durations(ended_at)
        return replace(result, failure=failure, phases_s=phases_s, log=self._log.get_text())

    def _poll_until_ended(self) -> SandboxResult:
        polled_at = time.monotonic()
        previous_bytes = 0
        peak_bytes = 0
        while not self._reported_result:
            self._read_pipes(self._poll_interval_s)
            now = time.monotonic()
            is_message_pipe_open = self._process.pipes.messages in self._open_descriptors
            if now - polled_at < self._poll_interval_s and is_message_pipe_open:
                continue
            polled_at = now
            exit_code = self._process.poll_exit_code()
            if exit_code is not None:
                self._read_remaining_messages()
                if not self._reported_result:
                    return SandboxResult(failure=make_crash_failure(exit_code), peak_bytes=peak_bytes)
            elif now - self._timeout_started_at > self._limits.timeout_s:
                failure = make_timeout_failure(self._limits.timeout_s)
                return SandboxResult(failure=failure, peak_bytes=peak_bytes)
            used_bytes = processes.get_tree_resident_bytes(processes.list_own_children(self._idle_pid))
            # Usage counts once two consecutive polls show it, because a child that is about to exec reports
            # its parent's memory as its own.
            peak_bytes = max(peak_bytes, min(previous_bytes, used_bytes))
            previous_bytes = used_bytes
            if peak_bytes > self._limits.memory_bytes:
                return self._make_memory_result(used_bytes)
        peak_bytes = max(peak_bytes, self._reported_result.peak_bytes)
        if peak_bytes > self._limits.memory_bytes:
            return self._make_memory_result(peak_bytes)
        return replace(self._reported_result, peak_bytes=peak_bytes)

    def _make_memory_result(self, used_bytes: int) -> SandboxResult:
        failure = make_memory_failure(self._limits.memory_bytes, used_bytes)
        return SandboxResult(failure=failure, peak_bytes=used_bytes)

    def _read_remaining_messages(self) -> None:
        while self._process.pipes.messages in self._read_pipes(timeout_s=0):
            pass

    def _read_pipes(self, timeout_s: float) -> list[int]:
        """Wait up to `timeout_s` for output, read once from each ready pipe, and return those pipes."""
        pipes = self._process.pipes
        ready, _, _ = select.select([self._host_descriptor, *self._open_descriptors], [], [], timeout_s)
        if self._host_descriptor in ready:  # during a task the host only sends replies, so this is EOF
            raise HostDisconnectedError
        for descriptor in ready:
            chunk = os.read(descriptor, _READ_BYTES)
            if not chunk:
                self._open_descriptors.remove(descriptor)
            elif descriptor == pipes.log:
                self._log.append(chunk)
            elif descriptor == pipes.stacks:
                self._stacks.append(chunk)
            else:
                *lines, self._partial_message = (self._partial_message + chunk).split(b"\n")
                for line in lines:
                    self._handle_message(decode_line(ChildMessage, line))
        return ready

    def _handle_message(self, message: ChildMessage) -> None:
        if message.phase:
            self._phase_timer.enter_phase(message.phase, message.sent_at)
        elif message.progress:
            self._progress = message.progress
        elif message.result:
            self._reported_result = message.result
        else:
            self._relay_event(message.event)

    def _relay_event(self, event: JsonObject) -> None:
        """Send `event` to the host, pass its reply to the task, and restart the task's timeout."""
        processes.write_all(self._host_descriptor, encode_line(SandboxMessage(event=event)))
        reply = b""
        while not reply.endswith(b"\n"):
            chunk = os.read(self._host_descriptor, _READ_BYTES)
            if not chunk:
                raise HostDisconnectedError
            reply += chunk
        self._process.send_line(reply)
        self._timeout_started_at = time.monotonic()
