"""The layout of a series' chart."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvmci.dashboard.chart import CHART_METRICS, choose_ticks, compute_paired_trend, lay_out_chart
from tvmci.dashboard.views.series import PointRow


def create_point(position, median_s=1.0, ratio=None, setting="machine"):
    return PointRow(
        position=position,
        revision=f"0.{position}",
        subject="",
        committed_at=None,
        setting=setting,
        result=f"{position}-1",
        status="pass" if median_s else "crash",
        median_s=median_s,
        low_s=None,
        high_s=None,
        verdict="same" if ratio else None,
        ratio=ratio,
        ratio_low=None,
        ratio_high=None,
        compile_s=None,
        peak_bytes=None,
        max_rel_error=None,
    )


def create_series(points, finding=None, kind="slower", mark=None):
    """`finding` is a (since, until, ratio), which belongs to an alert with `kind` and `mark`."""
    series = SimpleNamespace(rows=SimpleNamespace(items=points), findings=[], alerts=[])
    if finding:
        since, until, ratio = finding
        series.findings.append(SimpleNamespace(alert=1, since=since, until=until, ratio=ratio))
        series.alerts.append(SimpleNamespace(id=1, kind=kind, mark=mark))
    return series


NOISY_POINTS = [
    create_point(1, ratio=3),
    create_point(2, ratio=1.01),
    create_point(3, ratio=2.1),
    create_point(4),
]


def test_the_paired_trend_moves_only_by_confirmed_changes():
    values = compute_paired_trend(create_series(NOISY_POINTS, finding=(2, 3, 2.0)))
    assert [value.line for value in values] == [1, 1, 2, 2]
    assert [value.dot for value in values] == [1, 1.01, 2.1, 2]


@pytest.mark.parametrize(("kind", "mark"), [("slower", "invalid"), ("slower_build", None)])
def test_a_false_alarm_or_a_slower_build_does_not_move_the_paired_trend(kind, mark):
    values = compute_paired_trend(create_series(NOISY_POINTS, (2, 3, 2.0), kind, mark))
    assert [value.line for value in values] == [1, 1, 1, 1]


def test_another_setting_starts_another_line_except_in_the_paired_trend():
    series = create_series(
        [create_point(1), create_point(2, median_s=None), create_point(3, 2.0, setting="other")]
    )
    chart = lay_out_chart(series, CHART_METRICS["median_s"])
    assert [trace.setting for trace in chart.traces] == ["machine", "other"]
    assert [marker.y for marker in chart.markers] == [100, None, 0]
    assert len(lay_out_chart(series, CHART_METRICS["paired"]).traces) == 1


def test_a_metric_that_no_night_has_gives_markers_but_no_line():
    chart = lay_out_chart(create_series([create_point(1)]), CHART_METRICS["peak_bytes"])
    assert chart.traces == []
    assert [marker.x for marker in chart.markers] == [50]


@given(st.lists(st.just(0) | st.floats(1e-12, 1e12), min_size=1, max_size=2), st.sampled_from([1, 2**20]))
def test_a_few_ticks_span_any_range(numbers, unit):
    ticks = choose_ticks(min(numbers), max(numbers), unit)
    assert 2 <= len(ticks) <= 8
    assert 0 <= ticks[0] <= min(numbers) * (1 + 1e-9)
    assert ticks[-1] >= max(numbers) * (1 - 1e-9)
