"""Renders a response with its template, and defines the filters and functions that templates use."""

import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlencode

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from tvmci.common.text import escape_unprintable, format_count
from tvmci.common.units import format_bytes, format_ratio, format_seconds
from tvmci.dashboard.chart import CHART_METRICS, lay_out_chart
from tvmci.model.alert import IMPROVEMENT_KINDS, AlertKind, AlertMark
from tvmci.model.track import abbreviate_revision
from tvmci.reports.diagnoses import describe_diagnosis, format_added_time, format_kernel_change


class _BadgeStyle(NamedTuple):
    """Each style has a symbol, so that colour is never all that tells two apart."""

    css_class: str
    symbol: str


_DEFAULT_STYLE = _BadgeStyle("plain", "\N{EN DASH}")
# The values of statuses, verdicts, alerts' kinds and states, runs' and workers' states, and passing shares.
_VALUES_BY_STYLE = {
    _BadgeStyle("good", "\N{CHECK MARK}"): "pass built fixed closed finished idle healthy all",
    _BadgeStyle("good", "\N{BLACK DOWN-POINTING TRIANGLE}"): "faster faster_build less_memory",
    _BadgeStyle(
        "bad", "\N{MULTIPLICATION X}"
    ): "broke fail crash error timeout out_of_memory invalid none gone",
    _BadgeStyle("bad", "\N{NOT EQUAL TO}"): "mismatch changed less_accurate detuned",
    _BadgeStyle("bad", "\N{BLACK UP-POINTING TRIANGLE}"): "slower drift slower_build more_memory",
    _BadgeStyle("bad", "!"): "open no_night missing lost unschedulable",
    _BadgeStyle("warn", "?"): "inconclusive unchecked some flaky xpass",
    _BadgeStyle(
        "warn", "\N{CIRCLED DIVISION SLASH}"
    ): "unsupported cancelled interrupted set_aside newly_skipped",
    _BadgeStyle("busy", "\N{BLACK CIRCLE}"): "running pending busy acknowledged",
    _BadgeStyle("plain", "="): "same still_failing",
}
_STYLE_BY_VALUE = {value: style for style, values in _VALUES_BY_STYLE.items() for value in values.split()}
_BADGE_HTML = Markup('<span class="badge {css_class}"><span aria-hidden="true">{symbol}</span> {text}</span>')

_MAX_RELATIVE_AGE = timedelta(days=14)
_AGE_UNITS = {"day": timedelta(days=1), "hour": timedelta(hours=1), "minute": timedelta(minutes=1)}
_GIT_URL_PREFIX = re.compile(r"^git:.*(?=@)")
_COMMIT_TAIL = re.compile(r"(?<=[0-9a-f]{10})[0-9a-f]{30}$")


def render_page(
    request: Request, template_name: str, status_code: int = 200, **context: object
) -> HTMLResponse:
    """Render a template with `context`, and with the request's `path`, `query` and `change_filters`."""
    query = dict(request.query_params)

    def change_filters(path: str = request.url.path, /, **changes: object) -> str:
        """Return the URL of `path` with this request's filters and `changes`, at its first page."""
        parameters: dict[str, object] = dict(query)
        parameters["offset"] = None
        parameters.update(changes)
        return build_url(path, **parameters)

    template = TEMPLATES.get_template(template_name)
    html = template.render(context, path=request.url.path, query=query, change_filters=change_filters)
    return HTMLResponse(html, status_code)


def build_url(path: str, /, **parameters: object) -> str:
    """Append those of `parameters` that are not empty to `path`."""
    query = urlencode({name: value for name, value in parameters.items() if value})
    return f"{path}?{query}" if query else path


def render_badge(value: str, text: str | None = None) -> Markup:
    """Render a badge in the style of `value`, which is also its default `text`."""
    style = _STYLE_BY_VALUE.get(value.replace(" ", "_"), _DEFAULT_STYLE)
    return _format_badge(style, text or value)


def render_state_badge(state: str, text: str | None = None) -> Markup:
    """Render an alert's state or mark. Here `invalid` is a false alarm, and not the failed status."""
    if state == AlertMark.INVALID:
        return _format_badge(_DEFAULT_STYLE, text or state)
    return render_badge(state, text)


def render_time(time: datetime) -> Markup:
    """Render `time` relative to now, with the exact time as a tooltip."""
    exact_time = time.isoformat(timespec="seconds")
    text = format_relative_time(time, datetime.now(UTC))
    return Markup('<time datetime="{0}" title="{0}">{1}</time>').format(exact_time, text)


def format_relative_time(time: datetime, now: datetime) -> str:
    """Return a text such as `3 hours ago`, or the date of a `time` that is long before `now`."""
    age = now - time
    if age > _MAX_RELATIVE_AGE:
        return f"{time:%Y-%m-%d}"
    for unit_name, unit in _AGE_UNITS.items():
        if age >= unit:
            return f"{format_count(age // unit, unit_name)} ago"
    return "just now"


def abbreviate_toolchain(name: str) -> str:
    """Remove the URL from a git toolchain's `name`, and shorten its commit."""
    without_url = _GIT_URL_PREFIX.sub("", name)
    return _COMMIT_TAIL.sub("", without_url).removeprefix("@")


def _format_badge(style: _BadgeStyle, text: str) -> Markup:
    return _BADGE_HTML.format(css_class=style.css_class, symbol=style.symbol, text=text.replace("_", " "))


def _finalize_value(value: object) -> object:
    """Prepare each value that a template prints. A subclass of `str`, such as `Markup`, stays as it is."""
    if value is None:
        return ""
    return escape_unprintable(value) if type(value) is str else value


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tvmci.dashboard"),
    autoescape=True,
    finalize=_finalize_value,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters.update(
    abbreviate_revision=abbreviate_revision,
    abbreviate_toolchain=abbreviate_toolchain,
    describe_diagnosis=describe_diagnosis,
    format_added_time=format_added_time,
    format_bytes=format_bytes,
    format_count=format_count,
    format_kernel_change=format_kernel_change,
    format_number="{:,}".format,
    format_ratio=format_ratio,
    format_seconds=format_seconds,
    render_badge=render_badge,
    render_state_badge=render_state_badge,
    render_time=render_time,
)
TEMPLATES.globals.update(
    ALERT_KINDS=[kind.value for kind in AlertKind],
    CHART_METRICS=CHART_METRICS,
    IMPROVEMENT_KINDS=IMPROVEMENT_KINDS,
    build_url=build_url,
    lay_out_chart=lay_out_chart,
)
