import asyncio
import signal
import threading

import pytest

from tvmci.model.progress import RunEnded, RunStarted
from tvmci.workflows.event_loop import run_in_private_loop
from tvmci.workflows.interrupts import TerminationSignal

STARTED = RunStarted(run_id=1, job_count=2)
ENDED = RunEnded(run_id=1)


async def run_until_cancelled(send_event):
    """End as the driver does: in order, and with a value."""
    send_event(STARTED)
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.sleep(0)
        send_event(ENDED)
    return 1


def create_failing_callback(events, error):
    def record_event(event):
        events.append(event)
        if event == STARTED:
            raise error

    return record_event


def test_the_coroutine_runs_on_another_thread_and_its_events_arrive_on_the_callers():
    deliveries = []

    async def get_thread(send_event):
        send_event(STARTED)
        send_event(ENDED)
        return threading.current_thread()

    caller = threading.current_thread()
    loop_thread = run_in_private_loop(
        get_thread, lambda event: deliveries.append((event, threading.current_thread()))
    )
    assert loop_thread is not caller
    assert not loop_thread.is_alive()
    assert deliveries == [(STARTED, caller), (ENDED, caller)]


def test_it_works_inside_a_running_loop():
    async def call_from_loop():
        return run_in_private_loop(lambda _: asyncio.sleep(0, "value"))

    assert asyncio.run(call_from_loop()) == "value"


def test_an_exception_of_the_coroutine_reaches_the_caller():
    async def raise_error(send_event):
        raise ValueError("from the coroutine")

    with pytest.raises(ValueError, match="from the coroutine"):
        run_in_private_loop(raise_error)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ValueError(), SystemExit(143)])
def test_an_exception_in_the_caller_is_raised_after_the_coroutine_has_ended_in_order(error):
    events = []
    with pytest.raises(type(error)) as raised:
        run_in_private_loop(run_until_cancelled, create_failing_callback(events, error))
    assert raised.value is error
    assert events == [STARTED, ENDED]


def test_one_ctrl_c_stops_the_coroutine_in_order_under_asyncio_run():
    events = []

    def interrupt_at_start(event):
        events.append(event)
        if event == STARTED:
            signal.raise_signal(signal.SIGINT)

    async def call_from_loop():
        with pytest.raises(KeyboardInterrupt):
            run_in_private_loop(run_until_cancelled, interrupt_at_start)

    asyncio.run(call_from_loop())
    assert events == [STARTED, ENDED]


def test_a_termination_signal_that_has_stopped_the_coroutine_becomes_a_plain_interrupt():
    callback = create_failing_callback([], TerminationSignal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt) as raised:
        run_in_private_loop(run_until_cancelled, callback)
    assert raised.type is KeyboardInterrupt


def test_a_failure_while_stopping_outranks_the_interrupt():
    async def fail_to_stop(send_event):
        await run_until_cancelled(send_event)
        raise OSError("cannot store the results")

    with pytest.raises(OSError, match="cannot store"):
        run_in_private_loop(fail_to_stop, create_failing_callback([], KeyboardInterrupt()))


def test_a_second_interrupt_ends_the_wait():
    may_end = threading.Event()
    has_ended = threading.Event()

    async def stop_slowly(send_event):
        await run_until_cancelled(send_event)
        may_end.wait()
        has_ended.set()

    def raise_interrupt(event):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_in_private_loop(stop_slowly, raise_interrupt)
    assert not has_ended.is_set()
    may_end.set()


def test_a_coroutine_that_cancels_itself_is_an_interrupt():
    async def cancel_self(send_event):
        raise asyncio.CancelledError

    with pytest.raises(KeyboardInterrupt):
        run_in_private_loop(cancel_self)
