"""Routes each view to its URLs: as a page, as JSON under /api, and its rows as CSV."""

import importlib.metadata
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tvmci.cluster.client import HeadClient
from tvmci.dashboard.csv_export import format_csv
from tvmci.dashboard.parameters import DatabaseParameter, Page, Services
from tvmci.dashboard.rendering import render_page
from tvmci.dashboard.request_guard import RequestGuard
from tvmci.dashboard.views import (
    alerts,
    causes,
    cells,
    compare,
    matrix,
    operators,
    results,
    runs,
    series,
    shortcuts,
    tests,
    tracks,
    workers,
)
from tvmci.reports.documents import AlertDocument
from tvmci.store.database import Database
from tvmci.store.tracks import list_track_names
from tvmci_worker.protocol.errors import InfrastructureError

_HEALTH_PATH = "/health"  # its page is the front page


@dataclass(frozen=True)
class Route:
    """One view's URLs.

    Attributes:
        path: Of its page; the JSON is at /api`path`.
        name: Starts its operation id in /openapi.json, from which client generators name their methods.
        template_name: None if it has no page.
        csv_row_type: Set if it has a CSV file: of its items if it returns a `Page`, or else of its `rows`.
    """

    path: str
    name: str
    view: Callable[..., Any]
    template_name: str | None
    csv_row_type: type | None = None


ROUTES = (
    Route(_HEALTH_PATH, "health", tracks.get_health, "health.html"),
    Route("/nights", "nights", tracks.get_nights, "nights.html", tracks.NightRow),
    Route("/alerts", "alerts", alerts.list_alerts, "alerts.html", AlertDocument),
    Route("/alerts/{alert}", "alert", alerts.get_alert, "alert.html", alerts.FindingRow),
    Route("/series", "all_series", series.list_series, "series_list.html", series.SeriesRow),
    Route("/series/{series}", "series", series.get_series, "series.html", series.PointRow),
    Route("/runs", "runs", runs.list_runs, "runs.html", runs.RunRow),
    Route("/runs/{run}", "matrix", matrix.get_matrix, "matrix.html"),
    Route("/runs/{run}/results", "results", matrix.list_results, None, cells.Cell),
    Route("/runs/{run}/tests", "tests", tests.get_tests, "tests.html", tests.TestRow),
    Route("/runs/{run}/causes", "causes", causes.get_causes, "causes.html", causes.CauseRow),
    Route(
        "/runs/{run}/operators", "operators", operators.get_operators, "operators.html", operators.OperatorRow
    ),
    Route("/compare", "compare", compare.compare_runs, "compare.html", compare.DifferenceRow),
    Route("/results/{result}", "result", results.get_result, "result.html"),
    Route("/workers", "workers", workers.get_workers, "workers.html"),
)


def create_app(
    database: Database,
    token: str,
    *,
    head: HeadClient | None = None,
    allowed_hosts: Collection[str] | None = None,
) -> ASGIApp:
    """Create the dashboard of `database`, in which `token` allows marking alerts.

    It shows the live workers of `head`. With `allowed_hosts`, it answers only to those names.
    """
    app = FastAPI(title="tvmci", version=importlib.metadata.version("tvmci"), docs_url=None, redoc_url=None)
    app.state.services = Services(database, token, head)
    for route in ROUTES:
        # The CSV comes first, or a path parameter of the JSON's URL would take ".csv" too.
        if route.csv_row_type:
            _add_csv_endpoint(app, route, route.csv_row_type)
        app.get(f"/api{route.path}", name=route.name)(route.view)
        if route.template_name:
            _add_page_endpoint(app, route, route.template_name)
    app.put("/api/alerts/{alert}/mark", name="mark", dependencies=[Depends(alerts.check_token)])(
        alerts.set_mark
    )
    app.get("/badge.svg", name="badge", response_class=Response)(shortcuts.get_badge)
    app.get("/matrix", include_in_schema=False)(shortcuts.redirect_to_newest_matrix)
    app.get("/tests", include_in_schema=False)(shortcuts.redirect_to_newest_tests)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for error_type in (HTTPException, RequestValidationError, InfrastructureError):
        app.add_exception_handler(error_type, _create_error_response)
    app.add_middleware(GZipMiddleware, compresslevel=3)
    return RequestGuard(app, allowed_hosts)


def _add_csv_endpoint(app: FastAPI, route: Route, row_type: type) -> None:
    @app.get(f"/api{route.path}.csv", name=f"{route.name}_csv", response_class=Response)
    def get_csv(response: Annotated[Any, Depends(route.view)]) -> Response:
        """Every row that the filters leave."""
        page = response if isinstance(response, Page) else response.rows
        return Response(format_csv(page.items, row_type), media_type="text/csv")


def _add_page_endpoint(app: FastAPI, route: Route, template_name: str) -> None:
    @app.get("/" if route.path == _HEALTH_PATH else route.path, include_in_schema=False)
    def get_page(
        request: Request, database: DatabaseParameter, response: Annotated[Any, Depends(route.view)]
    ) -> Response:
        if isinstance(response, matrix.MatrixResponse) and response.run.has_tests and not response.statuses:
            return RedirectResponse(f"/runs/{response.run.id}/tests")  # the run has nothing but tests
        return render_page(request, template_name, data=response, tracks=list_track_names(database))


def _create_error_response(request: Request, error: Exception) -> Response:
    """Answer as JSON under /api, and as a page elsewhere."""
    headers = None
    if isinstance(error, HTTPException):
        status_code = error.status_code
        detail = error.detail
        headers = error.headers
    elif isinstance(error, RequestValidationError):
        status_code = 422
        detail = _describe_validation_error(error)
    else:
        status_code = 503
        detail = "The database does not answer. Try again in a moment."  # the error says where it is
    if request.url.path.startswith("/api/"):
        return JSONResponse({"detail": detail}, status_code, headers)
    return render_page(request, "error.html", status_code, code=status_code, detail=detail)


def _describe_validation_error(error: RequestValidationError) -> str:
    descriptions = []
    for problem in error.errors():
        location = problem["loc"]  # such as ("query", "limit"), or only ("body",)
        name = location[1] if len(location) > 1 else location[0]
        descriptions.append(f"{name}: {problem['msg']}")
    return "; ".join(descriptions)
