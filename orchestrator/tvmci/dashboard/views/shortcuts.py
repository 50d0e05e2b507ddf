"""The URLs that are not views: the status badge, and the redirects to the newest matrix and tests."""

from fastapi.responses import RedirectResponse, Response

from tvmci.dashboard.parameters import DatabaseParameter, TextParameter
from tvmci.dashboard.rendering import TEMPLATES
from tvmci.dashboard.views.tracks import get_health, resolve_tracks
from tvmci.store.runs import RunCategory, search_runs
from tvmci.store.tracks import list_newest_nights

_RED = "#cf222e"
_AMBER = "#9a6700"
_GREEN = "#1a7f37"
_GREY = "#656d76"


def get_badge(database: DatabaseParameter, track: TextParameter = "") -> Response:
    """An image that says how many alerts need somebody."""
    health = get_health(database, track)
    if health.needs_somebody:
        return _render_badge(f"{health.needs_somebody} open", _RED)
    if health.acknowledged:
        return _render_badge(f"{health.acknowledged} acknowledged", _AMBER)
    if health.tracks:
        return _render_badge("healthy", _GREEN)
    return _render_badge("no nights", _GREY)


def redirect_to_newest_matrix(database: DatabaseParameter, track: TextParameter = "") -> Response:
    """Redirect to the last to finish of each track's newest night; without nights, to the last run."""
    nights = [
        list_newest_nights(database, name, limit=1).items[0] for name in resolve_tracks(database, track)
    ]
    if nights:
        newest_night = max(nights, key=lambda night: night.finished_at)
        return RedirectResponse(f"/runs/{newest_night.run_id}")
    has_runs = search_runs(database, limit=1).total_count > 0
    return RedirectResponse("/runs/last" if has_runs else "/runs")


def redirect_to_newest_tests(database: DatabaseParameter) -> Response:
    """Redirect to the newest run with pytest tests."""
    runs = search_runs(database, category=RunCategory.WITH_TESTS, limit=1).items
    return RedirectResponse(f"/runs/{runs[0].run.id}/tests" if runs else "/runs?kind=tests")


def _render_badge(text: str, color: str) -> Response:
    image = TEMPLATES.get_template("badge.svg").render(text=text, color=color)
    return Response(image, media_type="image/svg+xml", headers={"Cache-Control": "no-cache"})
