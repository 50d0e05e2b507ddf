"""A sandbox's main process: imports the toolchain once, then runs each task from the host in a fork.

It never runs generated code or starts a thread, so it is always safe to fork. `protocol.messages` defines
what it exchanges with the host.
"""

from __future__ import annotations

import os
import resource
import shutil
import signal
import socket
import stat
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from tvmci_worker.protocol.json_codec import decode_line, encode_line
from tvmci_worker.protocol.messages import (
    INPUT_DIRECTORY_NAME,
    SOCKET_NAME,
    WORK_DIRECTORY_NAME,
    RunTaskMessage,
    SandboxMessage,
    SandboxResult,
    SandboxRole,
)
from tvmci_worker.protocol.status import Status
from tvmci_worker.runner import processes
from tvmci_worker.runner.failures import describe_exception
from tvmci_worker.runner.fork import HostDisconnectedError, TaskMonitor, TaskProcess
from tvmci_worker.runner.preloading import preload_modules, preload_torch_export

_MAX_SHARED_PEAK_BYTES = 400 << 20  # a shared process that has grown beyond this is replaced


def run_server(role: SandboxRole) -> NoReturn:
    """Serve the host until it disconnects or SIGTERM arrives. The working directory is the sandbox's."""
    sandbox_directory = Path.cwd()

    def shut_down(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        processes.kill_children()
        shutil.rmtree(sandbox_directory, ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, shut_down)
    try:
        _configure_process()
        _serve_tasks(role, sandbox_directory)
    except (HostDisconnectedError, ConnectionError):
        pass
    except BaseException as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = f"{frame.filename}:{frame.lineno}" if frame.line else sys.executable
        print(f"{describe_exception(error)} (in {location})", flush=True)  # the host reads it from the log
        processes.kill_children()
        os._exit(1)
    shut_down()


def _configure_process() -> None:
    processes.set_parent_death_signal(signal.SIGTERM)
    processes.become_subreaper()
    processes.raise_oom_score()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    processes.set_dumpable(False)
    # In a container, the directory of the tools that the host provides in case the image lacks them.
    if fallback_tool_directory := os.environ.pop("TVMCI_SPARE_TOOLS", None):
        os.environ["PATH"] += f":{fallback_tool_directory}"


def _serve_tasks(role: SandboxRole, sandbox_directory: Path) -> None:
    # The socket stays open until the process exits: the host takes its end to mean that cleanup is complete.
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(SOCKET_NAME)
    host_descriptor = connection.detach()
    os.chdir(WORK_DIRECTORY_NAME)
    dispatcher = _TaskDispatcher(host_descriptor, scratch_directory=os.getcwd())
    processes.write_all(host_descriptor, encode_line(preload_modules(role)))
    input_directory = sandbox_directory / INPUT_DIRECTORY_NAME
    for line in os.fdopen(host_descriptor, "rb", closefd=False):
        task = decode_line(RunTaskMessage, line)
        blob_paths = {name: f"{input_directory}/{file_name}" for name, file_name in task.blobs.items()}
        result = dispatcher.run_task(replace(task, blobs=blob_paths))
        processes.write_all(host_descriptor, encode_line(SandboxMessage(result=result)))


class _TaskDispatcher:
    """Runs each task in a new fork, or in the fork that tasks with `shares_process` have in common."""

    def __init__(self, host_descriptor: int, scratch_directory: str) -> None:
        self._host_descriptor = host_descriptor
        self._scratch_directory = scratch_directory
        self._idle_process: TaskProcess | None = None  # the shared process, between its tasks
        self._oom_kill_count = processes.get_oom_kill_count()

    def run_task(self, task: RunTaskMessage) -> SandboxResult:
        os.sched_setaffinity(0, task.cpus)
        preload_torch_export(task)
        reuses_process = task.shares_process and self._idle_process is not None
        result = self._run_in_fork(task)
        if reuses_process and _may_indicate_corruption(result):
            result = self._run_in_fork(task)  # in a new process: an earlier task may have been the cause
        return self._detect_oom_kill(result)

    def _run_in_fork(self, task: RunTaskMessage) -> SandboxResult:
        clear_directory(self._scratch_directory)
        process = self._start_task(task)
        result = TaskMonitor(process, task, self._host_descriptor, self._idle_pid).wait_for_result()
        if task.shares_process and _is_process_reusable(result):
            self._idle_process = process
        else:
            process.close()
        processes.kill_children(excluded_pid=self._idle_pid)
        return result

    def _start_task(self, task: RunTaskMessage) -> TaskProcess:
        idle_process = self._idle_process
        if not idle_process:
            return TaskProcess(task, [self._host_descriptor])
        if not task.shares_process:
            return TaskProcess(task, [self._host_descriptor, *idle_process.pipes.descriptors])
        self._idle_process = None
        idle_process.start_task(task)
        return idle_process

    @property
    def _idle_pid(self) -> int | None:
        return self._idle_process.pid if self._idle_process else None

    def _detect_oom_kill(self, result: SandboxResult) -> SandboxResult:
        """Change a death by SIGKILL to `out_of_memory` if the kernel's OOM killer has been active."""
        if not result.failure or result.failure.signal != signal.SIGKILL.name:
            return result
        oom_kill_count = processes.get_oom_kill_count()
        if oom_kill_count <= self._oom_kill_count:
            return result
        self._oom_kill_count = oom_kill_count
        message = "the kernel ended it, for lack of memory"
        return replace(result, failure=replace(result.failure, status=Status.OUT_OF_MEMORY, message=message))


def _may_indicate_corruption(result: SandboxResult) -> bool:
    return result.status in (Status.CRASH, Status.OUT_OF_MEMORY) or result.infrastructure_error is not None


def _is_process_reusable(result: SandboxResult) -> bool:
    if _may_indicate_corruption(result) or result.status is Status.TIMEOUT:
        return False
    return result.peak_bytes < _MAX_SHARED_PEAK_BYTES


def clear_directory(directory: str) -> None:
    """Delete the contents of `directory`, including subdirectories that a job made unreadable."""
    os.chmod(directory, 0o700)
    for name in os.listdir(directory):
        path = f"{directory}/{name}"
        if stat.S_ISDIR(os.lstat(path).st_mode):
            clear_directory(path)
            os.rmdir(path)
        else:
            os.unlink(path)
