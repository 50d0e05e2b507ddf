"""Follows a submission from the client: relays its events, and stops it if the caller is interrupted."""

import logging
from collections import deque

from tvmci.cluster.client import HeadClient
from tvmci.cluster.events import (
    FinalEvent,
    RequestFailed,
    SubmissionEvent,
    WarningLogged,
    decode_event,
)
from tvmci.common.text import escape_unprintable
from tvmci.model.progress import ProgressCallback, RunEnded, ignore_progress
from tvmci.workflows.interrupts import TerminationSignal
from tvmci_worker.node.head_connection import HeadUnreachableError, retry_while_unreachable
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

_RETRY_TIMEOUT_S = 30
_logger = logging.getLogger(__name__)


class SubmissionFollower:
    """Reads the events of one submission. The driver's warnings go to this module's logger.

    `location_flags` completes the commands that error messages suggest. `retry_timeout_s` is how long the
    head may be unreachable.
    """

    def __init__(
        self,
        client: HeadClient,
        submission_id: str,
        location_flags: str,
        retry_timeout_s: float = _RETRY_TIMEOUT_S,
    ) -> None:
        self.run_id: int | None = None  # of the newest run that the driver has started
        self._client = client
        self._submission_id = submission_id
        self._location_flags = location_flags
        self._retry_timeout_s = retry_timeout_s
        self._offset = 0
        self._unread_events: deque[SubmissionEvent] = deque()
        self._is_run_open = False
        self._read_error: Exception | None = None

    def wait_for_end(self, on_progress: ProgressCallback) -> FinalEvent:
        """Pass each progress event to `on_progress`, and return the last event, which is not a failure.

        A `KeyboardInterrupt` or an exception from `on_progress` stops the driver, and is raised again once
        that has ended. A `TerminationSignal` or an unreachable head leaves it running.

        Raises `UsageError` or `InfrastructureError` if the request fails.
        """
        final_event = self._follow_events(on_progress, until_run_started=False)
        assert final_event
        return final_event

    def wait_for_run(self) -> None:
        """Like `wait_for_end`, but return as soon as `run_id` is set."""
        self._follow_events(ignore_progress, until_run_started=True)

    def _follow_events(self, on_progress: ProgressCallback, *, until_run_started: bool) -> FinalEvent | None:
        try:
            final_event = self._relay_events(on_progress, until_run_started=until_run_started)
        except TerminationSignal:
            raise
        except BaseException as error:
            if error is not self._read_error:
                self._client.stop_submission(self._submission_id)
                self._raise_failure(self._relay_events(on_progress, until_run_started=False))
            raise
        self._raise_failure(final_event)
        return final_event

    def _relay_events(self, on_progress: ProgressCallback, *, until_run_started: bool) -> FinalEvent | None:
        """Return the last event, or None if this stops early for `until_run_started`."""
        while not (until_run_started and self.run_id is not None):
            event = self._read_event()
            if isinstance(event, FinalEvent):
                self._unread_events.appendleft(event)  # a call after an interruption must end here too
                if self._is_run_open and self.run_id is not None:  # the driver died
                    self._is_run_open = False
                    on_progress(RunEnded(self.run_id))
                return event
            if isinstance(event, WarningLogged):
                _logger.warning("%s", escape_unprintable(event.message))
            else:
                self.run_id = event.run_id
                self._is_run_open = not isinstance(event, RunEnded)
                on_progress(event)
        return None

    def _read_event(self) -> SubmissionEvent:
        try:
            while not self._unread_events:
                self._poll_events()
        except Exception as error:
            self._read_error = error
            raise
        return self._unread_events.popleft()

    def _poll_events(self) -> None:
        try:
            page = retry_while_unreachable(
                lambda: self._client.poll_events(self._submission_id, self._offset), self._retry_timeout_s
            )
        except HeadUnreachableError as error:
            command = "runs" if self.run_id is None else f"show {self.run_id} --wait"
            raise HeadUnreachableError(
                f"{error}\nThe run may still be going: tvmci {command}{self._location_flags}"
            ) from None
        self._unread_events.extend([decode_event(line) for line in page.events])
        self._offset = page.next_offset

    def _raise_failure(self, event: FinalEvent | None) -> None:
        if not isinstance(event, RequestFailed):
            return
        message = escape_unprintable(event.message)
        if event.is_usage_error:
            raise UsageError(message)
        if self.run_id is not None:
            message += f"\nTo finish the run: tvmci resume {self.run_id}{self._location_flags}"
        raise InfrastructureError(message)
