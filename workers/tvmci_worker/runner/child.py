"""The code that runs in a task's process, which is a fork of the sandbox's main process.

It sends each phase, progress report, event and result to its parent as a `ChildMessage`. See `fork` for the
parent's side.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import re
import resource
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from tvmci_worker.protocol.failure import TaskFailure, TaskProgress
from tvmci_worker.protocol.json_codec import JsonObject, decode_line, encode_line, to_json_value
from tvmci_worker.protocol.messages import RunTaskMessage, SandboxResult
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.runner import processes
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.exit_reports import DUMP_STACK_SIGNAL
from tvmci_worker.runner.failures import TaskFailedError, blame, classify_exception, describe_exception
from tvmci_worker.runner.task_loader import load_task_handler

_MAX_MESSAGE_CHARS = 2_000
_MAX_TRACEBACK_CHARS = 16_000


@dataclass(frozen=True)
class ChildMessage:
    """A message from a task's process to its parent. One field besides `sent_at` is set.

    Attributes:
        sent_at: The value of `time.monotonic`, which both processes share.
    """

    phase: Phase | None = None
    progress: TaskProgress | None = None
    event: Any = None
    result: SandboxResult | None = None
    sent_at: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class ChildPipes:
    """One end of each pipe between a task's process and its parent, as file descriptors.

    Attributes:
        requests: To the child: the replies to its events and, in a shared process, further tasks.
        messages: From the child: `ChildMessage`s.
        log: From the child: its stdout and stderr.
        stacks: From the child: what `faulthandler` writes.
    """

    requests: int
    messages: int
    log: int
    stacks: int

    @property
    def descriptors(self) -> list[int]:
        return [self.requests, self.messages, self.log, self.stacks]


class _PipeReporter:
    """The `TaskReporter` of a task's process."""

    def __init__(self, messages_descriptor: int, requests: BinaryIO) -> None:
        self._messages_descriptor = messages_descriptor
        self._requests = requests
        self._pid = os.getpid()

    def enter_phase(self, phase: Phase) -> None:
        self.send_message(ChildMessage(phase=phase))

    def report_progress(self, progress: TaskProgress) -> None:
        self.send_message(ChildMessage(progress=progress))

    def send_event(self, payload: object) -> JsonObject:
        self.send_message(ChildMessage(event=payload))
        return dict(json.loads(self._requests.readline()))

    def send_message(self, message: ChildMessage) -> None:
        if os.getpid() != self._pid:  # the workload forked, and its child returned into our code
            os._exit(0)
        processes.write_all(self._messages_descriptor, encode_line(message))


def run_child(first_task: RunTaskMessage, pipes: ChildPipes) -> NoReturn:
    """Run `first_task` and exit. If it shares its process, run more tasks until the parent's pipe closes."""
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        processes.set_parent_death_signal(signal.SIGKILL)
        processes.set_dumpable(not first_task.shares_process)  # a shared process outlives other jobs
        os.dup2(pipes.log, 1)
        os.dup2(pipes.log, 2)
        faulthandler.enable(pipes.stacks)
        faulthandler.register(DUMP_STACK_SIGNAL, pipes.stacks)
        os.environ.update(first_task.env)
        requests = os.fdopen(pipes.requests, "rb")
        reporter = _PipeReporter(pipes.messages, requests)
        _run_and_report(first_task, reporter)
        if first_task.shares_process:
            for line in requests:
                processes.reset_peak_memory()
                _run_and_report(decode_line(RunTaskMessage, line), reporter)
    finally:
        os._exit(0)


def _run_and_report(task: RunTaskMessage, reporter: _PipeReporter) -> None:
    context = TaskContext(
        blobs=task.blobs,
        scratch_directory=Path.cwd(),
        reporter=reporter,
        board_sessions=task.board_sessions,
    )
    try:
        result = _run_task(task, context)
    except BaseException as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        description = describe_exception(error)[:_MAX_MESSAGE_CHARS]
        location = f"{Path(frame.filename).name}:{frame.lineno}"
        result = SandboxResult(infrastructure_error=f"{description} (at {location})")
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):  # the workload may have closed or replaced it
            stream.flush()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result = replace(result, peak_bytes=peak_bytes, is_reusable=context.is_reusable)
    reporter.send_message(ChildMessage(result=result))


def _run_task(task: RunTaskMessage, context: TaskContext) -> SandboxResult:
    """Return the task's response or failure. Any exception is an infrastructure error."""
    try:
        handler = load_task_handler(task.kind)
        response = handler.run_task(handler.decode_request(task.request), context)
    except (TaskFailedError, MemoryError) as error:
        failed = classify_exception(error, Status.OUT_OF_MEMORY)
        return SandboxResult(failure=make_task_failure(failed, context.scratch_directory))
    output_files = {name: os.path.basename(path) for name, path in context.output_paths.items()}
    # Converted here, so that a response that is not JSON is an infrastructure error and not a crash.
    return SandboxResult(response=to_json_value(response), output_files=output_files)


def make_task_failure(error: TaskFailedError, scratch_directory: Path) -> TaskFailure:
    """Convert `error` to a failure, in whose text the paths of staged files are relative to their root."""
    staging_prefix = re.compile(re.escape(str(scratch_directory)) + "/(workload|pipeline)/")
    traceback_text = _format_traceback(error.__cause__) if error.__cause__ else ""
    return TaskFailure(
        status=error.status,
        message=staging_prefix.sub("", str(error)[:_MAX_MESSAGE_CHARS]),
        traceback=staging_prefix.sub("", traceback_text),
        pass_report=error.pass_report,
        check_report=error.check_report,
        inputs_rejected=error.inputs_rejected,
    )


def _format_traceback(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name != blame.__name__]
    stack = "".join(traceback.format_list(frames))[-_MAX_TRACEBACK_CHARS:]
    description = describe_exception(error)[:_MAX_TRACEBACK_CHARS]
    return f"Traceback (most recent call last):\n{stack}{description}"
