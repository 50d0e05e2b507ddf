"""A driver's connection to one worker's actor. Calls that are ready together are sent in one batch."""

import asyncio
import contextlib
import itertools
import logging
import uuid
from collections.abc import Callable
from typing import Any

from tvmci_worker.node.actor import Call, Reply, SessionInfo
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.task import EventHandler, Task

_CLOSE_TIMEOUT_S = 5
_logger = logging.getLogger(__name__)


class WorkerLink:
    """One session on a worker. `on_change` is called when its quarantine starts or ends."""

    def __init__(
        self, actor: Any, session: SessionInfo, heartbeat_timeout_s: float, on_change: Callable[[], None]
    ) -> None:
        self.session = session
        self.name = session.inventory.name
        self.slot_count = session.slot_count
        self.run_id: int | None = None  # which the worker's status shows for this driver's tasks
        self.other_call_count = 0  # of other drivers
        self.quarantine_reason: str | None = None
        self.is_connected = True
        self._actor = actor
        self._heartbeat_timeout_s = heartbeat_timeout_s
        self._on_change = on_change
        self._call_numbers = itertools.count()
        self._results: dict[int, asyncio.Future[Any]] = {}
        self._unsent_calls: list[Call] = []
        self._unsent_blobs: list[bytes] = []
        self._wakeup = asyncio.Event()
        self._background_calls: set[asyncio.Future[Any]] = set()

    async def call_worker(self, method: str, *arguments: object, blobs: list[bytes] | None = None) -> Any:
        """Call a method of `Worker`, after adding `blobs` to the worker's cache.

        Raises what the method raises, or `InfrastructureError` if the worker stops responding.
        """
        if self.is_connected:
            number = next(self._call_numbers)
            future = asyncio.get_running_loop().create_future()
            self._results[number] = future
            self._unsent_calls.append(Call(number, method, arguments))
            self._unsent_blobs += blobs or ()
            self._wakeup.set()
            result = await future
        else:
            result = self._create_disconnection_error()
        if isinstance(result, InfrastructureError):
            result.worker = self.name
        if isinstance(result, Exception):
            raise result
        return result

    async def stream_task(self, task: Task[Any], on_event: EventHandler, blobs: list[bytes]) -> Any:
        """Like the call `run_task`, for a task that sends events. Cancelling this cancels the task."""
        stream_id = uuid.uuid4().hex
        running = asyncio.ensure_future(self.call_worker("stream_task", task, stream_id, blobs=blobs))
        try:
            await asyncio.sleep(0)  # so that it is sent before `receive_event`
            event = await self.call_worker("receive_event", stream_id, None)
            while event is not None:
                event = await self.call_worker("receive_event", stream_id, await on_event(event))
            return await running
        finally:
            if running.cancel():
                running = asyncio.ensure_future(self.call_worker("cancel_stream", stream_id))
                self._background_calls.add(running)
                running.add_done_callback(self._background_calls.discard)
            # Retrieve the exception, which asyncio would otherwise log.
            running.add_done_callback(lambda call: call.cancelled() or call.exception())

    async def send_batches(self) -> None:
        """Send calls until the worker stops responding. One request is always open, as a heartbeat."""
        requests: set[asyncio.Task[Reply]] = set()
        try:
            while True:
                if self._unsent_calls or not requests:
                    requests.add(self._send_batch())
                await self._wakeup.wait()
                for request in [request for request in requests if request.done()]:
                    requests.remove(request)
                    self._handle_reply(request.result())
                for _ in range(3):  # lets the jobs that got a result add their next call to this batch
                    await asyncio.sleep(0)
                if not any(request.done() for request in requests):
                    self._wakeup.clear()
        except InfrastructureError:
            _logger.warning("The worker %s has stopped answering; its tasks go to others", self.name)
        finally:
            self.is_connected = False
            for request in requests:
                request.cancel()
            await asyncio.gather(*requests, return_exceptions=True)
            errors = {number: self._create_disconnection_error() for number in self._results}
            self._handle_reply(Reply(results=errors))

    async def close_session(self) -> None:
        """Cancel this driver's calls on the worker now, and not only after the heartbeat timeout."""
        with contextlib.suppress(InfrastructureError):
            await await_actor_call(
                self._actor.close_session.remote(self.session.session_id), _CLOSE_TIMEOUT_S
            )

    def _send_batch(self) -> asyncio.Task[Reply]:
        reference = self._actor.exchange_batch.remote(
            self.session.session_id, self.run_id, self._unsent_calls, self._unsent_blobs
        )
        self._unsent_calls = []
        self._unsent_blobs = []
        request = asyncio.create_task(await_actor_call(reference, self._heartbeat_timeout_s))
        request.add_done_callback(lambda _: self._wakeup.set())
        return request

    def _create_disconnection_error(self) -> InfrastructureError:
        return InfrastructureError(f"the worker {self.name} stopped answering")

    def _handle_reply(self, reply: Reply) -> None:
        for number, result in reply.results.items():
            future = self._results.pop(number)
            if not future.cancelled():
                future.set_result(result)
        for warning in reply.warnings:
            _logger.warning("%s: %s", self.name, warning)
        if reply.other_call_count is None:
            return
        self.other_call_count = reply.other_call_count
        if bool(reply.quarantine_reason) != bool(self.quarantine_reason):
            self.quarantine_reason = reply.quarantine_reason
            if reply.quarantine_reason:
                _logger.warning(
                    "The worker %s keeps failing, and is set aside: %s", self.name, reply.quarantine_reason
                )
            self._on_change()


async def await_actor_call(reference: Any, timeout_s: float) -> Any:
    """Return the value of a call to an actor. Raises `InfrastructureError` if it fails or times out."""
    from ray.exceptions import RayError

    try:
        async with asyncio.timeout(timeout_s):
            return await reference
    except (RayError, TimeoutError) as error:
        raise InfrastructureError(f"a worker does not answer: {error!r}") from None
