"""Executes a request with the workflow for its type. The local backend and a head's driver both call this."""

import asyncio
from typing import TYPE_CHECKING, cast

from tvmci.execution.context import ExecutionContext
from tvmci.execution.driver import resume_run, start_run
from tvmci.workflows.requests import DiagnoseRequest, NightlyRequest, Request, ResumeRequest, RunRequest

if TYPE_CHECKING:
    from tvmci.model.diagnosis import DiagnosisResponse
    from tvmci.model.nightly import NightlyReport


async def execute_request[Response](context: ExecutionContext, request: Request[Response]) -> Response:
    """Execute `request` on the executor of `context`.

    If it is cancelled once its run is stored, a `RunRequest` or a `ResumeRequest` ends in order and still
    returns the run's id.
    """
    response: object
    match request:
        case RunRequest():
            response = await start_run(context, request.sources, request.read_spec)
        case ResumeRequest():
            response = await _execute_resume(context, request)
        case NightlyRequest():
            response = await _execute_nightly(context, request)
        case DiagnoseRequest():
            response = await _execute_diagnosis(context, request)
        case _:
            raise TypeError(f"no workflow executes a {type(request).__name__}")
    return cast(Response, response)


# These import SQLAlchemy, so they do it late: a new run starts TVM first.


async def _execute_resume(context: ExecutionContext, request: ResumeRequest) -> int:
    from tvmci.store.runs import get_run

    database = await asyncio.to_thread(context.open_database)
    run = await asyncio.to_thread(get_run, database, request.run_id)
    return await resume_run(context, request.sources, run)


async def _execute_nightly(context: ExecutionContext, request: NightlyRequest) -> NightlyReport:
    from tvmci.nightly.workflow import run_nightly

    return await run_nightly(context, request.options, request.source, request.spec)


async def _execute_diagnosis(context: ExecutionContext, request: DiagnoseRequest) -> DiagnosisResponse:
    from tvmci.diagnosis.workflow import run_diagnosis

    return await run_diagnosis(context, request.diagnosis, request.sources, request.spec)
