"""Runs a coroutine on a private thread, so that a caller in any thread or event loop can wait for it.

The thread also keeps the caller's CPU affinity intact, since a host pins the thread that runs its loop.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from tvmci.model.progress import ProgressCallback, ProgressEvent, ignore_progress
from tvmci.workflows.interrupts import TerminationSignal

# The kernel may deliver a signal to another thread. That does not wake the main one, which handles it.
_SIGNAL_POLL_INTERVAL_S = 0.2


class CallerTask:
    """The asyncio task, if any, that has called a blocking function of tvmci.

    `asyncio.run` turns the first Ctrl-C into a cancellation of its task, which blocking code misses.
    """

    def __init__(self) -> None:
        try:
            self._task = asyncio.current_task()
        except RuntimeError:  # this thread has no running loop
            self._task = None
        self._initial_cancel_count = self._task.cancelling() if self._task else 0

    def raise_if_cancelled(self) -> None:
        """Replace a cancellation that has been requested since construction with a `KeyboardInterrupt`."""
        if self._task and self._task.cancelling() > self._initial_cancel_count:
            self._task.uncancel()
            raise KeyboardInterrupt


def run_in_private_loop[T](
    main: Callable[[ProgressCallback], Awaitable[T]], on_progress: ProgressCallback = ignore_progress
) -> T:
    """Await `main(send_event)` on a new thread and return its value, blocking the calling thread.

    The events that `main` passes to `send_event` reach `on_progress` on the calling thread.

    An exception in the calling thread, whether a `KeyboardInterrupt` or one from `on_progress`, cancels
    `main`. It is raised again once `main` has ended and its last events have been delivered. A second
    exception ends that wait at once.

    Raises a plain `KeyboardInterrupt` if `main` cancels itself, and in place of a `TerminationSignal`.
    """
    loop_thread = _LoopThread(main)
    try:
        loop_thread.start()
        loop_thread.deliver_events(on_progress)
    except BaseException as error:
        if loop_thread.cancel_main():
            loop_thread.deliver_events(on_progress)
            loop_thread.raise_failure()
        if isinstance(error, TerminationSignal):
            raise KeyboardInterrupt from error
        raise
    try:
        return loop_thread.outcome.result()
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


class _LoopThread[T](threading.Thread):
    """Runs `main` in its own event loop, and queues its events for the thread that waits."""

    def __init__(self, main: Callable[[ProgressCallback], Awaitable[T]]) -> None:
        # A daemon, so that a caller who has abandoned the wait can exit.
        super().__init__(name="tvmci-event-loop", daemon=True)
        self.outcome: Future[T] = Future()
        self._main = main
        self._caller_task = CallerTask()
        self._events: queue.SimpleQueue[ProgressEvent | None] = queue.SimpleQueue()  # None wakes the reader
        self._lock = threading.Lock()
        self._task: asyncio.Task[object] | None = None
        self._is_cancelled = False

    def run(self) -> None:
        try:
            self.outcome.set_result(asyncio.run(self._await_main()))
        except BaseException as error:
            self.outcome.set_exception(error)
        self._events.put(None)

    async def _await_main(self) -> T:
        with self._lock:
            if self._is_cancelled:
                raise asyncio.CancelledError
            self._task = asyncio.current_task()
        return await self._main(self._events.put)

    def cancel_main(self) -> bool:
        """Cancel `main`, and return whether it had started. If it had not, it never will."""
        with self._lock:
            self._is_cancelled = True
            if self._task is None:
                return False
            with contextlib.suppress(RuntimeError):  # the loop has closed, so `main` has ended
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            return True

    def deliver_events(self, on_progress: ProgressCallback) -> None:
        """Call `on_progress` with each event, until `main` has ended and no event is left."""
        while not (self.outcome.done() and self._events.empty()):
            self._caller_task.raise_if_cancelled()
            try:
                event = self._events.get(timeout=_SIGNAL_POLL_INTERVAL_S)
            except queue.Empty:
                continue
            if event is not None:
                on_progress(event)
        self.join()

    def raise_failure(self) -> None:
        """Raise the exception that ended `main`, unless that was its cancellation."""
        error = self.outcome.exception()
        if isinstance(error, Exception):
            raise error
