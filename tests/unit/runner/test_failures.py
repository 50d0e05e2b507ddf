"""How exceptions, deaths, logs and phases become the parts of a task's result."""

import errno
import os
import signal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.runner.child import make_task_failure
from tvmci_worker.runner.exit_reports import make_crash_failure
from tvmci_worker.runner.failures import InvalidInputError, TaskFailedError, blame
from tvmci_worker.runner.fork import PhaseTimer, TruncatingBuffer


def raise_under_blame(error, status=Status.ERROR):
    with pytest.raises(TaskFailedError) as raised, blame(status):
        raise error
    return raised.value


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [
        (ValueError("Check failed: a == b"), Status.ERROR),
        (NotImplementedError(), Status.UNSUPPORTED),
        (ValueError("float8 is not yet supported"), Status.UNSUPPORTED),
        (ValueError("x" * 500 + " unsupported"), Status.ERROR),
        (MemoryError(), Status.OUT_OF_MEMORY),
        (RuntimeError("std::bad_alloc"), Status.OUT_OF_MEMORY),
        (RuntimeError("Cannot find CUDA path"), Status.UNSCHEDULABLE),
        (OSError("version `GLIBC_2.38' not found"), Status.UNSCHEDULABLE),
        (InvalidInputError("unsupported"), Status.INVALID),
    ],
)
def test_an_error_from_tvm_gets_the_most_specific_status(error, expected_status):
    assert raise_under_blame(error).status is expected_status


def test_an_error_in_the_users_file_is_never_unsupported():
    assert raise_under_blame(NotImplementedError(), Status.INVALID).status is Status.INVALID


@pytest.mark.parametrize("error", [InfrastructureError("lost"), RuntimeError(os.strerror(errno.ENOSPC))])
def test_an_error_of_the_machine_is_not_a_failure_of_the_job(error):
    with pytest.raises(type(error)) as raised, blame(Status.ERROR):
        raise error
    assert raised.value is error


def test_a_failure_names_staged_files_by_their_relative_paths():
    error = raise_under_blame(ValueError("in /scratch/workload/lib/a.py"))
    failure = make_task_failure(error, Path("/scratch"))
    assert failure.message == "ValueError: in lib/a.py"
    assert failure.traceback.endswith("ValueError: in lib/a.py")
    assert "in raise_under_blame\n" in failure.traceback
    assert "in blame\n" not in failure.traceback


@pytest.mark.parametrize(
    ("exit_code", "message_start", "signal_name"),
    [
        (0, "exited with code 0", None),
        (-signal.SIGSEGV, "killed by SIGSEGV (", "SIGSEGV"),
        (-40, "killed by signal 40 (", "signal 40"),
    ],
)
def test_a_crash_names_its_exit_code_or_signal(exit_code, message_start, signal_name):
    failure = make_crash_failure(exit_code)
    assert failure.status is Status.CRASH
    assert failure.message.startswith(message_start)
    assert failure.signal == signal_name


@given(st.lists(st.text("abc", max_size=12), max_size=6))
def test_a_log_keeps_its_start_and_its_end_however_it_is_chunked(chunks):
    buffer = TruncatingBuffer(head_bytes=4, tail_bytes=6)
    for chunk in chunks:
        buffer.append(chunk.encode())
    text = "".join(chunks)
    expected = text if len(text) <= 10 else f"{text[:4]}\n[{len(text) - 10} bytes left out]\n{text[-6:]}"
    assert buffer.get_text() == expected


def test_a_phase_that_is_entered_twice_accumulates_its_time():
    timer = PhaseTimer()
    timer.enter_phase(Phase.IMPORT, now=10)
    timer.enter_phase(Phase.CHECK, now=11)
    timer.enter_phase(Phase.IMPORT, now=13)
    assert timer.get_durations(now=17) == {Phase.IMPORT: 5, Phase.CHECK: 2}
    assert timer.current_phase is Phase.IMPORT
