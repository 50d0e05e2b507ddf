"""The process on the head that executes one submission. Ray's Jobs API starts it with the submission's id.

It starts before its submission exists (see `driver_pool`), and waits for it at the head's service.
"""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Coroutine
from typing import Any

# `execute_request` imports these two late. Here they load while the driver still waits for its submission.
import tvmci.diagnosis.workflow
import tvmci.nightly.workflow  # noqa: F401
from tvmci.cluster.blob_stores import open_blob_stores
from tvmci.cluster.client import HeadClient
from tvmci.cluster.events import (
    FinalEvent,
    RequestCompleted,
    RequestFailed,
    RequestStopped,
    SubmissionEvent,
    WarningLogged,
    encode_event,
    get_events_directory,
)
from tvmci.cluster.submission import Submission, create_request, decode_submission
from tvmci.common.clock import Stopwatch
from tvmci.execution.context import ExecutionContext
from tvmci.execution.ray.executor import RayExecutor, RayExecutorOptions
from tvmci.store.database import Database
from tvmci.workflows.dispatch import execute_request
from tvmci_worker.node.head_connection import BlobStoreName, HeadConnection
from tvmci_worker.node.ray_node import connect_to_ray
from tvmci_worker.node.settings import NodeSettings, initialize_node_process
from tvmci_worker.protocol.errors import InfrastructureError, UsageError


class EventWriter(logging.Handler):
    """Appends events to a submission's file. As a logging handler, it turns each record into one."""

    def __init__(self, submission_id: str) -> None:
        super().__init__()
        self._descriptor = os.open(get_events_directory() / submission_id, os.O_WRONLY | os.O_APPEND)

    def write_event(self, event: SubmissionEvent) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end the run
            os.write(self._descriptor, encode_event(event))

    def emit(self, record: logging.LogRecord) -> None:
        self.write_event(WarningLogged(record.getMessage()))


@functools.cache
def _open_database() -> Database:
    return Database(None)  # the supervisor has set TVMCI_DB


def _get_rejoin_wait_s(node: NodeSettings) -> float:
    """Return for how much longer workers may be returning to this head after its restart."""
    try:
        restarted_at = node.restart_marker_path.stat().st_mtime
    except FileNotFoundError:
        return 0
    return max(0, restarted_at + node.timeouts.rejoin_timeout_s - time.time())


async def _execute_submission(
    node: NodeSettings, submission: Submission, events: EventWriter, stopwatch: Stopwatch
) -> object:
    needs_processes = any(source.spec.install.isolation == "process" for source in submission.sources)
    if node.isolation == "docker" and needs_processes:
        raise UsageError("this cluster runs jobs in containers only, and that run is for processes")
    options = RayExecutorOptions(
        timeouts=node.timeouts,
        worker_wait_timeout_s=node.worker_wait_timeout_s,
        max_task_count=submission.max_slot_count,
        rejoin_wait_s=_get_rejoin_wait_s(node),
    )
    async with contextlib.AsyncExitStack() as stack:
        stores = open_blob_stores(node)
        for store in stores.values():
            stack.callback(store.close)
        executor = RayExecutor(stores[BlobStoreName.OUTPUTS], stores[BlobStoreName.UPLOADS], options)
        await stack.enter_async_context(executor)
        context = ExecutionContext(
            executor=executor,
            open_database=_open_database,
            on_progress=events.write_event,
            stopwatch=stopwatch,
        )
        return await execute_request(context, create_request(submission))


async def _cancel_on_signal[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine`, and cancel it at the first signal. Repeating that signal kills the process."""
    task = asyncio.create_task(coroutine)
    loop = asyncio.get_running_loop()

    def handle_signal(signal_number: int) -> None:
        loop.remove_signal_handler(signal_number)
        signal.signal(signal_number, signal.SIG_DFL)
        task.cancel()

    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # it is ignored under nohup
        signal_numbers.append(signal.SIGHUP)
    for signal_number in signal_numbers:
        loop.add_signal_handler(signal_number, handle_signal, signal_number)
    return await task


def _run_submission(node: NodeSettings, body: bytes, events: EventWriter) -> FinalEvent:
    stopwatch = Stopwatch.start()
    try:
        execution = _execute_submission(node, decode_submission(body), events, stopwatch)
        return RequestCompleted(asyncio.run(_cancel_on_signal(execution)))
    except asyncio.CancelledError, KeyboardInterrupt:
        return RequestStopped()
    except UsageError as error:
        return RequestFailed(str(error), is_usage_error=True)
    except (InfrastructureError, OSError) as error:
        return RequestFailed(str(error))
    except Exception:
        return RequestFailed(f"the driver failed:\n{traceback.format_exc()}")


def main(submission_id: str) -> None:
    node = initialize_node_process()
    connect_to_ray(node)
    with contextlib.suppress(InfrastructureError):  # the request tries again, and reports the error
        _open_database()
    with HeadClient(HeadConnection(node.head_address, node.token_path.read_text())) as client:
        body = client.wait_for_submission(submission_id)
    events = EventWriter(submission_id)
    logging.getLogger("tvmci").addHandler(events)
    logging.getLogger("tvmci_worker").addHandler(events)
    events.write_event(_run_submission(node, body, events))


if __name__ == "__main__":
    main(sys.argv[1])
