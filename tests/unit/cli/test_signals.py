import signal

import pytest

from tvmci.cli.signals import share_signals_with_shell, stop_work_on_signal, treat_termination_as_interrupt
from tvmci.workflows.interrupts import TerminationSignal

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def get_handlers():
    return [signal.getsignal(number) for number in STOP_SIGNALS]


@pytest.fixture(autouse=True)
def default_hangup_handler():
    """Undo any `nohup` around the tests."""
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous_handler)


@pytest.mark.parametrize(
    ("signal_number", "expected_type"),
    [
        (signal.SIGINT, KeyboardInterrupt),
        (signal.SIGTERM, TerminationSignal),
        (signal.SIGHUP, TerminationSignal),
    ],
)
def test_the_first_signal_raises_and_the_next_would_end_the_process(signal_number, expected_type):
    previous_handlers = get_handlers()
    with stop_work_on_signal():
        with pytest.raises(KeyboardInterrupt) as raised:
            signal.raise_signal(signal_number)
        assert raised.type is expected_type
        assert get_handlers() == [signal.SIG_DFL] * len(STOP_SIGNALS)
    assert get_handlers() == previous_handlers


@pytest.mark.parametrize(
    "handle_signals", [stop_work_on_signal, treat_termination_as_interrupt, share_signals_with_shell]
)
def test_an_ignored_hangup_stays_ignored(handle_signals):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with handle_signals():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def test_a_termination_that_stopped_no_work_gets_its_default_action(monkeypatch):
    deliveries = []
    monkeypatch.setattr(
        "signal.raise_signal", lambda number: deliveries.append((number, signal.getsignal(number)))
    )
    with pytest.raises(TerminationSignal), stop_work_on_signal():
        raise TerminationSignal(signal.SIGHUP)
    assert deliveries == [(signal.SIGHUP, signal.SIG_DFL)]


def test_ctrl_c_is_the_shells_once_it_has_started():
    with share_signals_with_shell() as on_start:
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        on_start()
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(SystemExit, match="143"):
            signal.raise_signal(signal.SIGTERM)
