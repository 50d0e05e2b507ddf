"""Gives the same year, as one unpaired median a night, to detectors that read a series' history."""

import multiprocessing
import random
import statistics
import time
import warnings
from collections.abc import Callable

from asv.step_detect import detect_regressions, detect_steps
from otava.analysis import compute_change_points
from simulation import (
    DRIFTS,
    NIGHT_COUNT,
    SERIES_COUNT,
    STEPS,
    THRESHOLD,
    RaisedAlert,
    get_true_latency,
    load_recorded_runs,
    print_score,
)

RECORDED_RUNS = load_recorded_runs("unpaired")
KERNEL_COUNT = 20  # in the recording
FIRST_ANALYZED_NIGHT = 10
WINDOW_NIGHT_COUNT = 100  # that a detector is given
TOLERANCE_NIGHT_COUNT = 5  # change points this close together count as one

# Returns the indices at which the values become slower.
type Detector = Callable[[list[float]], list[int]]


def detect_with_asv(values: list[float]) -> list[int]:
    _, _, regressions = detect_regressions(detect_steps(values), threshold=THRESHOLD)
    return [index_after for _, index_after, _, _ in regressions or ()]


def detect_with_otava(values: list[float]) -> list[int]:
    change_points = compute_change_points(values, min_magnitude=THRESHOLD)[0]
    return [point.index for point in change_points if point.stats.mean_2 > point.stats.mean_1]


def simulate_series(detector: Detector, series: int) -> tuple[list[RaisedAlert], float]:
    """Return the alerts of a year, and the CPU seconds of its measurements and analysis."""
    started_s = time.process_time()
    rng = random.Random(series)
    runs = RECORDED_RUNS[series]
    values = [rng.choice(runs)["median_s"] * get_true_latency(series, night) for night in range(NIGHT_COUNT)]
    change_nights: list[int] = []
    alerts = []
    for night in range(FIRST_ANALYZED_NIGHT, NIGHT_COUNT):
        window_start = max(0, night + 1 - WINDOW_NIGHT_COUNT)
        for index in detector(values[window_start : night + 1]):
            change_night = window_start + index
            if any(abs(change_night - other) <= TOLERANCE_NIGHT_COUNT for other in change_nights):
                continue
            change_nights.append(change_night)
            latency_before = get_true_latency(series, change_night - TOLERANCE_NIGHT_COUNT - 1)
            latency_after = get_true_latency(series, min(change_night + TOLERANCE_NIGHT_COUNT, night))
            alerts.append(RaisedAlert(series, night, is_true=latency_after > latency_before))
    measuring_s = NIGHT_COUNT * statistics.mean(run["seconds"] for run in runs)
    return alerts, time.process_time() - started_s + measuring_s


def choose_series() -> list[int]:
    """Take 10 drifts, and for each kernel a series with a step and one without. All would take too long."""
    stable_series = [series for series in range(SERIES_COUNT) if series not in STEPS and series not in DRIFTS]
    chosen_series = [
        next(series for series in candidates if series % KERNEL_COUNT == kernel)
        for kernel in range(KERNEL_COUNT)
        for candidates in (STEPS, stable_series)
    ]
    return chosen_series + list(DRIFTS)[:10]


def main() -> None:
    warnings.simplefilter("ignore")
    chosen_series = choose_series()
    with multiprocessing.Pool() as pool:
        for title, detector in ("asv's detector", detect_with_asv), ("Otava", detect_with_otava):
            years = pool.starmap(
                simulate_series, [(detector, series) for series in chosen_series], chunksize=1
            )
            alerts = [alert for series_alerts, _ in years for alert in series_alerts]
            print_score(title, chosen_series, alerts, cpu_s=sum(cpu_s for _, cpu_s in years))


if __name__ == "__main__":
    main()
