"""What SIGINT, SIGTERM and SIGHUP do to a command."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from tvmci.workflows.interrupts import TerminationSignal

type _Handler = Callable[[int, FrameType | None], object]

_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def stop_work_on_signal() -> Iterator[None]:
    """Let the first signal stop the API's work in order. A second one ends the process at once.

    SIGTERM and SIGHUP act as Ctrl-C does on the work of this process. If it has none, as while a cluster
    executes its request, they end the process as they would by default.
    """
    signal_numbers = [signal.SIGINT, *_list_termination_signals()]

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)
        if signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        raise TerminationSignal(signal_number)

    try:
        with _install_handler(signal_numbers, raise_interrupt):
            yield
    except TerminationSignal as termination:
        signal.signal(termination.signal_number, signal.SIG_DFL)
        signal.raise_signal(termination.signal_number)
        raise  # process 1 of a container is immune to a signal's default action


def treat_termination_as_interrupt() -> contextlib.AbstractContextManager[None]:
    """Make SIGTERM and SIGHUP raise `KeyboardInterrupt`, for a command that serves until it is stopped."""
    return _install_handler(_list_termination_signals(), signal.default_int_handler)


@contextlib.contextmanager
def share_signals_with_shell() -> Iterator[Callable[[], None]]:
    """Yield a function to call, from any thread, when a shell starts. From then on Ctrl-C is the shell's.

    SIGTERM and SIGHUP raise `SystemExit`, so that the shell and its container are cleaned up.
    """
    has_shell_started = threading.Event()

    # Not SIG_IGN, which the shell would inherit.
    def handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
        if not has_shell_started.is_set():
            raise KeyboardInterrupt

    def exit_process(signal_number: int, frame: FrameType | None) -> None:
        sys.exit(128 + signal_number)

    with (
        _install_handler([signal.SIGINT], handle_interrupt),
        _install_handler(_list_termination_signals(), exit_process),
    ):
        yield has_shell_started.set


def _list_termination_signals() -> list[signal.Signals]:
    """List those that this process was not started to ignore, as by `nohup`."""
    return [number for number in _TERMINATION_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


@contextlib.contextmanager
def _install_handler(signal_numbers: list[signal.Signals], handler: _Handler) -> Iterator[None]:
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
