"""Lays a series out for the SVG in chart.html. Coordinates are percentages of its width and height."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tvmci.common.units import format_bytes, format_ratio, format_seconds
from tvmci.dashboard.views.series import PointRow, SeriesResponse
from tvmci.model.alert import LATENCY_KINDS, AlertMark
from tvmci.model.track import abbreviate_revision
from tvmci.reports.documents import AlertDocument

_MAX_LABEL_COUNT = 5
_MAX_TICK_INTERVALS = 5
_MIN_RELATIVE_RANGE = 0.04  # so that noise does not fill the chart
_ZERO_RANGE_MARGIN = 1e-7


@dataclass(frozen=True, kw_only=True)
class PlottedValue:
    """What is drawn for one night: a vertex of the line, a dot, and the bottom and top of the band."""

    line: float
    dot: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class ChartMetric:
    """One of the things that a series' chart can show."""

    title: str
    format_value: Callable[[float], str]
    list_values: Callable[[SeriesResponse], list[PlottedValue | None]]  # one for each night
    tick_unit: int = 1  # the ticks are round multiples of it
    is_paired: bool = False  # it is a ratio, and one line spans all settings


@dataclass(frozen=True, kw_only=True)
class Marker:
    """One night's column. Without a value it has no `y`."""

    point: PointRow
    x: float
    y: float | None
    description: str
    alerts: list[AlertDocument]


@dataclass(frozen=True, kw_only=True)
class Trace:
    """The nights that share a `setting`, as the `points` attributes of a polyline and a polygon."""

    setting: str | None
    line: str
    band: str


@dataclass(frozen=True)
class Tick:
    y: float
    label: str


@dataclass(frozen=True, kw_only=True)
class Chart:
    markers: list[Marker]
    marker_width: float
    traces: list[Trace]
    ticks: list[Tick]
    labelled_markers: list[Marker]  # whose revisions are written on the x axis


def compute_paired_trend(series: SeriesResponse) -> list[PlottedValue | None]:
    """Return each night's latency relative to the first night's, from paired measurements only.

    The line moves only by confirmed changes, since a product of all the nights' ratios would be a random
    walk. A night's dot and band are its own ratio and interval, applied to the level of the night before.
    """
    alert_ids = {
        alert.id for alert in series.alerts if alert.kind in LATENCY_KINDS and alert.mark != AlertMark.INVALID
    }
    findings_by_position = {
        finding.until: finding for finding in series.findings if finding.alert in alert_ids
    }
    levels_by_position: dict[int, float] = {}
    level = 1.0
    values = []
    for point in series.rows.items:
        value = PlottedValue(line=level, dot=level, low=level, high=level)
        if levels_by_position:  # the first night's ratio is to a night outside the chart
            previous_level = level
            if finding := findings_by_position.get(point.position):
                level = levels_by_position.get(finding.since, 1) * (finding.ratio or 1)
            ratio = point.ratio or level / previous_level
            value = PlottedValue(
                line=level,
                dot=previous_level * ratio,
                low=previous_level * (point.ratio_low or ratio),
                high=previous_level * (point.ratio_high or ratio),
            )
        levels_by_position[point.position] = level
        values.append(value if point.median_s else None)
    return values


def _create_value(
    number: float | None, low: float | None = None, high: float | None = None
) -> PlottedValue | None:
    if number is None:
        return None
    return PlottedValue(line=number, dot=number, low=low or number, high=high or number)


def _list_latencies(series: SeriesResponse) -> list[PlottedValue | None]:
    return [_create_value(point.median_s, point.low_s, point.high_s) for point in series.rows.items]


def _list_compile_times(series: SeriesResponse) -> list[PlottedValue | None]:
    return [_create_value(point.compile_s) for point in series.rows.items]


def _list_peak_sizes(series: SeriesResponse) -> list[PlottedValue | None]:
    return [_create_value(point.peak_bytes) for point in series.rows.items]


def _list_errors(series: SeriesResponse) -> list[PlottedValue | None]:
    return [_create_value(point.max_rel_error) for point in series.rows.items]


# By the value of the query parameter `metric`, in the order of the page's tabs.
CHART_METRICS = {
    "median_s": ChartMetric(title="Latency", format_value=format_seconds, list_values=_list_latencies),
    "paired": ChartMetric(
        title="Paired trend", format_value=format_ratio, list_values=compute_paired_trend, is_paired=True
    ),
    "compile_s": ChartMetric(
        title="Compile time", format_value=format_seconds, list_values=_list_compile_times
    ),
    "peak_bytes": ChartMetric(
        title="Peak memory", format_value=format_bytes, list_values=_list_peak_sizes, tick_unit=2**20
    ),
    "max_rel_error": ChartMetric(title="Error", format_value="{:.2g}".format, list_values=_list_errors),
}


@dataclass(frozen=True)
class _YAxis:
    bottom: float
    top: float

    def compute_y(self, number: float) -> float:
        return round(100 * (self.top - number) / (self.top - self.bottom), 2)


def lay_out_chart(series: SeriesResponse, metric: ChartMetric) -> Chart:
    """Position the nights of `series` in equal columns, on an axis that spans their values of `metric`."""
    points = series.rows.items
    values = metric.list_values(series)
    numbers = [
        number for value in values if value for number in (value.line, value.dot, value.low, value.high)
    ]
    tick_values = choose_ticks(min(numbers, default=0), max(numbers, default=1), metric.tick_unit)
    axis = _YAxis(bottom=tick_values[0], top=tick_values[-1])
    marker_width = 100 / max(len(points), 1)
    alerts_by_position = _group_alerts(series)

    markers = []
    values_by_setting: dict[str | None, dict[float, PlottedValue]] = defaultdict(dict)  # then by x
    for index, (point, value) in enumerate(zip(points, values, strict=True)):
        x = round((index + 0.5) * marker_width, 3)
        if value:
            values_by_setting[None if metric.is_paired else point.setting][x] = value
        marker = Marker(
            point=point,
            x=x,
            y=axis.compute_y(value.dot) if value else None,
            description=_describe_point(point, value, metric),
            alerts=alerts_by_position.get(point.position, []),
        )
        markers.append(marker)

    label_interval = math.ceil(len(markers) / _MAX_LABEL_COUNT) or 1
    return Chart(
        markers=markers,
        marker_width=round(marker_width, 3),
        traces=[
            _create_trace(setting, values_by_x, axis) for setting, values_by_x in values_by_setting.items()
        ],
        ticks=[Tick(axis.compute_y(number), _format_tick(number, metric)) for number in tick_values],
        labelled_markers=markers[label_interval // 2 :: label_interval],
    )


def choose_ticks(low: float, high: float, unit: int) -> list[float]:
    """Return evenly spaced, round multiples of `unit` that span `low` to `high`, neither being negative."""
    margin = max(0, _MIN_RELATIVE_RANGE * high - (high - low)) / 2 if high else _ZERO_RANGE_MARGIN
    bottom = max(low - margin, 0) / unit
    top = (high + margin) / unit
    power_of_ten = 10 ** math.floor(math.log10((top - bottom) / 4))
    candidate_steps = (factor * power_of_ten for factor in (1, 2, 5, 10))
    step = next(step for step in candidate_steps if (top - bottom) / step <= _MAX_TICK_INTERVALS)
    return [index * step * unit for index in range(math.floor(bottom / step), math.ceil(top / step) + 1)]


def _group_alerts(series: SeriesResponse) -> dict[int, list[AlertDocument]]:
    """Group the alerts by the position of the night that raised them for this job."""
    alerts_by_id = {alert.id: alert for alert in series.alerts}
    alerts_by_position = defaultdict(list)
    for finding in series.findings:
        alerts_by_position[finding.until].append(alerts_by_id[finding.alert])
    return alerts_by_position


def _describe_point(point: PointRow, value: PlottedValue | None, metric: ChartMetric) -> str:
    details = [point.status.replace("_", " ")]
    if value:
        details.append(metric.format_value(value.dot))
    if point.ratio:
        details.append(f"{point.verdict}: {format_ratio(point.ratio)} against the night before")
    return f"{abbreviate_revision(point.revision)}: {', '.join(details)}. {point.subject}".strip()


def _create_trace(setting: str | None, values_by_x: dict[float, PlottedValue], axis: _YAxis) -> Trace:
    line = [f"{x},{axis.compute_y(value.line)}" for x, value in values_by_x.items()]
    top_edge = [f"{x},{axis.compute_y(value.high)}" for x, value in values_by_x.items()]
    bottom_edge = [f"{x},{axis.compute_y(value.low)}" for x, value in reversed(values_by_x.items())]
    return Trace(setting=setting, line=" ".join(line), band=" ".join(top_edge + bottom_edge))


def _format_tick(number: float, metric: ChartMetric) -> str:
    if number == 0 and not metric.is_paired:
        return "0"  # with no unit
    return metric.format_value(number)
