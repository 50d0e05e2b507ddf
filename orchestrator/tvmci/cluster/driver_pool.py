"""Starts a driver for each submission through Ray's Jobs API, and tells how a driver has ended."""

import asyncio
import contextlib
import shlex
import sys
import time
import uuid
from typing import Any

from tvmci.cluster.blob_stores import SUBMISSION_RETENTION_S
from tvmci.cluster.events import FinalEvent, RequestFailed, RequestStopped, get_events_directory
from tvmci.cluster.processes import DRIVER_MODULE
from tvmci_worker.protocol.errors import InfrastructureError

_STANDBY_DELAY_S = 2  # a new run starts up before the next standby driver competes for the CPU


class DriverPool:
    """Keeps one driver on standby, because a driver takes seconds to start.

    A submission takes the id of its driver's Ray job. It stays in memory until the driver fetches it.
    `jobs` is Ray's `JobSubmissionClient`. Create the pool inside the service's event loop.
    """

    def __init__(self, jobs: Any) -> None:
        self._jobs = jobs
        self._bodies: dict[str, asyncio.Future[bytes]] = {}  # by submission id
        self._standby = asyncio.create_task(self._start_driver())

    async def assign_driver(self, body: bytes) -> str:
        """Give the encoded submission `body` to a driver, and return the submission's id."""
        standby = self._standby
        self._standby = asyncio.create_task(self._start_driver(delay_s=_STANDBY_DELAY_S))
        submission_id = None
        with contextlib.suppress(InfrastructureError):
            submission_id = await standby
        if not submission_id or await self.get_exit_event(submission_id):
            submission_id = await self._start_driver()
        (get_events_directory() / submission_id).touch()
        self._bodies[submission_id].set_result(body)
        _remove_expired_events()
        return submission_id

    async def wait_for_body(self, submission_id: str) -> bytes:
        """For a driver: wait until it has been assigned a submission, and return that."""
        if submission_id not in self._bodies:
            raise InfrastructureError("the head's service has restarted")
        body = await self._bodies[submission_id]
        self._bodies.pop(submission_id, None)
        return body

    async def stop_driver(self, submission_id: str) -> None:
        """Have Ray send SIGTERM to the driver."""
        await asyncio.to_thread(self._jobs.stop_job, submission_id)

    async def get_exit_event(self, submission_id: str) -> FinalEvent | None:
        """Return the event that stands in for the last one of a driver that has exited.

        Return None if the driver is still running, or if Ray cannot tell.
        """
        try:
            job = await asyncio.to_thread(self._jobs.get_job_info, submission_id)
        except RuntimeError:  # Ray raises the same type for an unknown job and for any other failure
            if await asyncio.to_thread(self._is_job_unknown, submission_id):
                return RequestFailed("the head has restarted")
            return None
        if not job.status.is_terminal():
            return None
        self._bodies.pop(submission_id, None)
        if job.status == "STOPPED":  # JobStatus is a string enum
            return RequestStopped()
        return RequestFailed(f"the driver died, with exit code {job.driver_exit_code}")

    def _is_job_unknown(self, submission_id: str) -> bool:
        try:
            return all(job.submission_id != submission_id for job in self._jobs.list_jobs())
        except RuntimeError:
            return False

    async def _start_driver(self, delay_s: float = 0) -> str:
        await asyncio.sleep(delay_s)
        submission_id = uuid.uuid4().hex
        self._bodies[submission_id] = asyncio.get_running_loop().create_future()
        # With `exec`, Ray's signals reach the driver and not a shell.
        entrypoint = "exec " + shlex.join([sys.executable, "-P", "-m", DRIVER_MODULE, submission_id])
        try:
            await asyncio.to_thread(self._jobs.submit_job, entrypoint=entrypoint, submission_id=submission_id)
        except (RuntimeError, OSError) as error:
            raise InfrastructureError(f"Ray cannot start a driver: {error}") from None
        return submission_id


def _remove_expired_events() -> None:
    oldest_kept_time = time.time() - SUBMISSION_RETENTION_S
    for path in get_events_directory().iterdir():
        if path.stat().st_mtime < oldest_kept_time:
            path.unlink()
