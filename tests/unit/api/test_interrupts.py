import asyncio
import signal
from pathlib import Path

import pytest

import tvmci
from tvmci.workflows.interrupts import TerminationSignal


def test_events_reach_the_callback(backend):
    events = []
    tvmci.run("w.py", on_progress=events.append)
    assert events == [tvmci.RunStarted(run_id=1, job_count=1), tvmci.RunEnded(run_id=1)]


def test_an_interrupt_is_raised_with_the_runs_id(backend):
    backend.response = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt) as raised:
        tvmci.run("w.py", junit="report.xml")
    assert Path("report.xml").is_file()
    assert raised.type is tvmci.RunInterrupted
    assert raised.value.run_id == 1


def test_one_ctrl_c_interrupts_a_run_under_asyncio_run(backend):
    async def run_until_interrupted():
        with pytest.raises(tvmci.RunInterrupted):
            tvmci.run("w.py", on_progress=lambda event: signal.raise_signal(signal.SIGINT))
        await asyncio.sleep(0)  # the task is no longer cancelled

    asyncio.run(run_until_interrupted())


def test_an_interrupt_before_any_run_is_stored_stays_plain(backend):
    def raise_interrupt(request, on_progress):
        raise KeyboardInterrupt

    backend.execute_request = raise_interrupt
    with pytest.raises(KeyboardInterrupt) as raised:
        tvmci.run("w.py")
    assert raised.type is KeyboardInterrupt


def test_a_run_that_outlives_a_termination_signal_is_not_called_interrupted(backend):
    backend.response = TerminationSignal(signal.SIGTERM)
    with pytest.raises(TerminationSignal):
        tvmci.run("w.py")


def test_a_callback_that_raises_is_not_called_again_and_its_error_gets_the_runs_id(backend):
    events = []

    def raise_error(event):
        events.append(event)
        raise ValueError("enough")

    with pytest.raises(ValueError, match="enough") as raised:
        tvmci.run("w.py", on_progress=raise_error, json="report.json")
    assert Path("report.json").is_file()
    assert len(events) == 1
    assert raised.value.run_id == 1
    assert "run 1 was interrupted" in raised.value.__notes__[0]
