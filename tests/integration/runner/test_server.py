"""The runner's main process, driven through its socket. Its tasks are Python scripts, so it needs no TVM."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import tvmci_worker
from tests.support.dependencies import report_missing
from tvmci_worker.protocol.diagnosis_tasks import RunReproducerRequest
from tvmci_worker.protocol.json_codec import decode_line, encode_line
from tvmci_worker.protocol.messages import (
    INPUT_DIRECTORY_NAME,
    SOCKET_NAME,
    WORK_DIRECTORY_NAME,
    ReadyMessage,
    RunTaskMessage,
    SandboxMessage,
    SandboxRole,
)
from tvmci_worker.protocol.resources import Limits
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import TaskKind

PACKAGE_DIRECTORY = Path(tvmci_worker.__file__).parent
PRINT_PID = "import os; print(os.getpid())"


class RunnerClient:
    def __init__(self, stream):
        self._stream = stream

    def run_script(self, script, **options):
        return self.run_request(RunReproducerRequest(script), **options)

    def run_request(self, request, *, timeout_s=120, memory_bytes=1 << 30, shares_process=False):
        message = RunTaskMessage(
            kind=TaskKind.RUN_REPRODUCER,
            request=request,
            limits=Limits(timeout_s, memory_bytes),
            blobs={},
            cpus=sorted(os.sched_getaffinity(0)),
            shares_process=shares_process,
        )
        self._stream.write(encode_line(message))
        self._stream.flush()
        return decode_line(SandboxMessage, self._stream.readline()).result


@contextlib.contextmanager
def start_runner(python):
    for name in INPUT_DIRECTORY_NAME, WORK_DIRECTORY_NAME:
        Path("sandbox", name).mkdir(parents=True)
    start_code = f"import runpy; runpy.run_path({str(PACKAGE_DIRECTORY / 'runner/__main__.py')!r})"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"sandbox/{SOCKET_NAME}")
        listener.listen()
        listener.settimeout(120)
        # -S leaves out site-packages, where tvmci_worker is installed.
        with subprocess.Popen([python, "-S", "-B", "-c", start_code, SandboxRole.BARE], cwd="sandbox"):
            connection, _ = listener.accept()
            with connection, connection.makefile("rwb") as stream:
                assert decode_line(ReadyMessage, stream.readline()) == ReadyMessage()
                yield RunnerClient(stream)
    assert not Path("sandbox").exists()


@pytest.fixture
def runner():
    with start_runner(sys.executable) as client:
        yield client


def test_the_parent_of_the_package_stays_off_the_import_path(runner):
    result = runner.run_script("import sys; print(*sys.path, sep='\\n')")
    assert result.response == {}
    assert {"", str(PACKAGE_DIRECTORY.parent)}.isdisjoint(result.log.splitlines())


def test_a_crash_has_its_signal_stack_and_log_and_the_runner_survives(runner):
    result = runner.run_script("import os; print('before', flush=True); os.abort()")
    assert result.status is Status.CRASH
    assert result.failure.signal == "SIGABRT"
    assert "repro.py" in result.failure.traceback
    assert result.log == "before\n"
    assert runner.run_script("pass").response == {}


def test_a_task_is_killed_at_its_timeout(runner):
    result = runner.run_script("import time; time.sleep(600)", timeout_s=0.3)
    assert result.status is Status.TIMEOUT
    assert result.failure.message == "still going after 0.3 s"


def test_a_task_fails_above_its_memory_limit(runner):
    result = runner.run_script("data = b'x' * (200 << 20)", memory_bytes=100 << 20)
    assert result.status is Status.OUT_OF_MEMORY
    assert result.peak_bytes > 100 << 20


def test_a_malformed_request_is_an_infrastructure_error(runner):
    result = runner.run_request({"script": 1})
    assert "RunReproducerRequest.script: expected str" in result.infrastructure_error


def test_a_shared_process_outlives_the_tasks_between_its_own(runner):
    first_pid = runner.run_script(PRINT_PID, shares_process=True).log
    assert runner.run_script(PRINT_PID).log != first_pid
    assert runner.run_script(PRINT_PID, shares_process=True).log == first_pid


def test_a_crash_in_a_shared_process_is_retried_in_a_new_one(runner):
    runner.run_script("import sys; sys.is_corrupt = True", shares_process=True)
    script = "import os, sys\nif hasattr(sys, 'is_corrupt'): os.abort()"
    assert runner.run_script(script, shares_process=True).response == {}


def test_the_runner_supports_the_oldest_python():
    installation = os.environ.get("PYTHON_3_10")
    if not installation:
        report_missing("Python 3.10")
    with start_runner(f"{installation}/bin/python3.10") as runner:
        result = runner.run_script("import sys; raise ValueError(sys.version_info[:2])")
    assert result.failure.message == "ValueError: (3, 10)"
