"""Routes that read and cancel the cluster's stored runs, so that a client needs no access to the database."""

from fastapi import APIRouter
from fastapi.responses import Response

from tvmci.cluster.routes.responses import create_json_response
from tvmci.model.result import ResultId
from tvmci.store import diagnoses, plans, results, runs
from tvmci.store.database import Database


def create_router(database: Database) -> APIRouter:
    router = APIRouter()

    @router.get("/runs")
    def list_runs(limit: int) -> Response:
        return create_json_response(runs.list_runs(database, limit))

    @router.get("/run")
    def find_run(name: str) -> Response:
        return create_json_response(runs.find_run(database, name))

    @router.get("/runs/{run_id}/results")
    def read_results(run_id: int, with_details: bool, first: int, last: int) -> Response:
        """Return the results of the jobs numbered `first` to `last`, inclusive."""
        run = runs.find_run(database, str(run_id))
        page = results.read_results(
            database, run, with_details=with_details, job_numbers=range(first, last + 1)
        )
        return create_json_response(list(page))

    @router.get("/runs/{run_id}/toolchains")
    def read_toolchain_specs(run_id: int) -> Response:
        return create_json_response(plans.read_planned_toolchains(database, run_id))

    @router.get("/runs/{run_id}/diagnoses/{job_number}")
    def read_diagnosis(run_id: int, job_number: int) -> Response:
        return create_json_response(diagnoses.read_diagnosis(database, ResultId(run_id, job_number)))

    @router.post("/runs/{run_id}/cancel")
    def request_cancel(run_id: int) -> None:
        runs.request_cancel(database, run_id)

    return router
