"""Executes a request for a caller who may watch its progress, and may interrupt it."""

import inspect
from collections.abc import Callable

from tvmci.backends.backend import Backend
from tvmci.model.progress import ProgressCallback, ProgressEvent
from tvmci.workflows.event_loop import CallerTask
from tvmci.workflows.interrupts import RunInterrupted, TerminationSignal
from tvmci.workflows.requests import Request
from tvmci_worker.protocol.errors import UsageError


class _ProgressRelay:
    """Records the newest run's id, and forwards events to `callback` until that raises an exception."""

    def __init__(self, callback: ProgressCallback | None) -> None:
        self.run_id: int | None = None
        self.callback_error: BaseException | None = None
        self._callback = callback
        self._caller_task = CallerTask()

    def forward_event(self, event: ProgressEvent) -> None:
        self.run_id = event.run_id
        self._caller_task.raise_if_cancelled()
        if self._callback is None or self.callback_error is not None:
            return
        try:
            self._callback(event)
        except BaseException as error:
            self.callback_error = error
            raise


def execute_with_progress[Response](
    backend: Backend,
    request: Request[Response],
    on_progress: ProgressCallback | None,
    on_stop: Callable[[int], object] = lambda run_id: None,
) -> Response:
    """Execute `request` on `backend`.

    Raises `RunInterrupted` in place of a `KeyboardInterrupt` that stopped a stored run. An exception from
    `on_progress` stops the run too, and is raised again with the attribute `run_id`. Before either is raised,
    `on_stop` is called with the run's id.
    """
    if on_progress is not None and not callable(on_progress):
        raise UsageError(f"on_progress must be callable, not {type(on_progress).__name__}")
    if inspect.iscoroutinefunction(on_progress):
        raise UsageError(
            "on_progress is never awaited, so it must be a plain function and not an `async def`"
        )
    relay = _ProgressRelay(on_progress)
    try:
        return backend.execute_request(request, relay.forward_event)
    except TerminationSignal:  # the run has not stopped
        raise
    except KeyboardInterrupt as interrupt:
        if relay.run_id is None:
            raise
        on_stop(relay.run_id)
        raise RunInterrupted(relay.run_id) from interrupt
    except BaseException as error:
        if error is relay.callback_error and relay.run_id is not None:
            vars(error).setdefault("run_id", relay.run_id)
            error.add_note(str(RunInterrupted(relay.run_id)))
            on_stop(relay.run_id)
        raise
