"""A year of series with injected steps and drifts, and the scoring of alerts. The peers import this too."""

import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

NIGHT_COUNT = 365
SERIES_COUNT = 2_000
THRESHOLD = 0.015
SMALLEST_STEP_RATIO = 1.03

_CAUSE_COUNT = 150  # each causes a step in one to five series
_DRIFT_COUNT = 50
_DRIFT_NIGHT_COUNT = 120


class Slowdown(NamedTuple):
    """The night on which a step happens or a drift starts, and the total factor on the latency."""

    night: int
    ratio: float


class RaisedAlert(NamedTuple):
    series: int
    night: int
    is_true: bool  # the series had really moved in that direction


def load_recorded_runs(name: str) -> list[list[dict]]:
    """Return the runs in NAME.json for each series. The recordings of twenty real kernels repeat in turn."""
    recordings = list(json.loads(Path(__file__).with_name(f"{name}.json").read_text()).values())
    return [recordings[series % len(recordings)] for series in range(SERIES_COUNT)]


def _create_slowdowns() -> tuple[dict[int, Slowdown], dict[int, Slowdown]]:
    """Return the steps and the drifts, by series. No series has both."""
    rng = random.Random(0)
    unused_series = rng.sample(range(SERIES_COUNT), SERIES_COUNT)
    steps = {}
    for _ in range(_CAUSE_COUNT):
        night = rng.randint(30, NIGHT_COUNT - 10)
        size = 0.03 * math.exp(max(0, rng.uniform(-1, 2)))  # a third are exactly 3%
        for _ in range(rng.randint(1, 5)):
            steps[unused_series.pop()] = Slowdown(night, 1 + size)
    drifts = {}
    for _ in range(_DRIFT_COUNT):
        night = rng.randint(30, NIGHT_COUNT - _DRIFT_NIGHT_COUNT - 10)
        drifts[unused_series.pop()] = Slowdown(night, 1 + rng.uniform(0.04, 0.12))
    return steps, drifts


STEPS, DRIFTS = _create_slowdowns()


def get_true_latency(series: int, night: int) -> float:
    """Return the latency without noise, relative to the first night's."""
    if step := STEPS.get(series):
        return step.ratio if night >= step.night else 1
    if drift := DRIFTS.get(series):
        progress = min(max((night - drift.night) / _DRIFT_NIGHT_COUNT, 0), 1)
        return drift.ratio**progress
    return 1


def print_score(
    title: str, scored_series: Sequence[int], alerts: Sequence[RaisedAlert], cpu_s: float
) -> None:
    """Print what a detector found in `scored_series`, and scale its false alerts and cost to all series."""
    detection_nights: dict[int, int] = {}
    for alert in alerts:
        if alert.is_true:
            detection_nights[alert.series] = min(alert.night, detection_nights.get(alert.series, alert.night))
    step_delays = [
        detection_nights.get(series, math.inf) - STEPS[series].night
        for series in scored_series
        if series in STEPS
    ]
    detections = ", ".join(
        f"{sum(delay < limit for delay in step_delays)} in {limit}" for limit in (1, 3, 10)
    )
    drifting_series = [series for series in scored_series if series in DRIFTS]
    detected_drift_count = sum(series in detection_nights for series in drifting_series)
    false_count = sum(not alert.is_true for alert in alerts)
    scale = SERIES_COUNT / len(scored_series)
    print(
        f"{title:<22} of {len(step_delays)} steps: {detections} nights; "
        f"{detected_drift_count} of {len(drifting_series)} drifts; "
        f"{false_count} false in {len(scored_series)} series, "
        f"or {false_count * scale / 12:.1f} a month in all; "
        f"{cpu_s * scale / NIGHT_COUNT / 3_600:.2f} core-hours a night",
        flush=True,
    )
