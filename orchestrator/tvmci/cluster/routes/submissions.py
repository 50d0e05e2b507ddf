"""Routes that pass a submission from a client to its driver, and the driver's events back."""

import asyncio
import json
from typing import Annotated

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import StringConstraints

from tvmci.cluster.driver_pool import DriverPool
from tvmci.cluster.events import EventPage, encode_event, get_events_directory
from tvmci.cluster.routes.responses import create_json_response

SubmissionId = Annotated[str, StringConstraints(pattern="^[0-9a-f]{32}$")]

_EVENT_WAIT_TIMEOUT_S = 2  # a driver that is running jobs writes an event every second
_POLL_INTERVAL_S = 0.05
_MAX_PAGE_BYTES = 1 << 20


def create_router(drivers: DriverPool) -> APIRouter:
    router = APIRouter(prefix="/submissions")

    @router.post("")
    async def add_submission(request: Request) -> str:
        return await drivers.assign_driver(await request.body())

    @router.get("/{submission_id}")
    async def wait_for_submission(submission_id: SubmissionId) -> Response:
        return Response(await drivers.wait_for_body(submission_id))

    @router.delete("/{submission_id}")
    async def stop_submission(submission_id: SubmissionId) -> None:
        await drivers.stop_driver(submission_id)

    @router.get("/{submission_id}/events")
    async def poll_events(submission_id: SubmissionId, offset: int) -> Response:
        return create_json_response(await wait_for_events(drivers, submission_id, offset))

    return router


async def wait_for_events(drivers: DriverPool, submission_id: str, offset: int) -> EventPage:
    """Return the submission's events from the byte `offset` on, waiting a few seconds for the first.

    If there is none and the driver has exited, return one that says how it ended.
    """
    loop = asyncio.get_running_loop()
    deadline_s = loop.time() + _EVENT_WAIT_TIMEOUT_S
    page = _read_events(submission_id, offset)
    while not page.events and loop.time() < deadline_s:
        await asyncio.sleep(_POLL_INTERVAL_S)
        page = _read_events(submission_id, offset)
    if page.events:
        return page
    exit_event = await drivers.get_exit_event(submission_id)
    page = _read_events(submission_id, offset)  # the driver may have written its own last event meanwhile
    if exit_event and not page.events:
        return EventPage([json.loads(encode_event(exit_event))], offset)
    return page


def _read_events(submission_id: str, offset: int) -> EventPage:
    with open(get_events_directory() / submission_id, "rb") as file:
        file.seek(offset)
        complete_lines = [line for line in file.readlines(_MAX_PAGE_BYTES) if line.endswith(b"\n")]
    return EventPage(list(map(json.loads, complete_lines)), offset + sum(map(len, complete_lines)))
