"""A simulated year of nights: recorded noise, through the real stopping rule and the real alert analysis.

Usage: python benchmarks/alerts [tvmci|peers]...
"""

import asyncio
import math
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from simulation import (
    DRIFTS,
    NIGHT_COUNT,
    SERIES_COUNT,
    SMALLEST_STEP_RATIO,
    STEPS,
    THRESHOLD,
    RaisedAlert,
    get_true_latency,
    load_recorded_runs,
    print_score,
)

from tvmci.analysis.alert_set import AlertSet
from tvmci.analysis.night_context import ComparisonRequest, NightContext
from tvmci.analysis.pairs import ResultPair
from tvmci.analysis.regression_detector import RegressionDetector
from tvmci.execution.comparator import DEFAULT_BUDGET, SAME_CODE_BUDGET
from tvmci.execution.sampling import DecisionRule, PairBatch, SamplePair, sample_until_decided
from tvmci.model.alert import AlertGroup, AlertKind
from tvmci.model.comparison import Comparison
from tvmci.model.job import JobKey
from tvmci.model.result import Latency, Result
from tvmci.model.track import TrackedJob
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.pair_tasks import ProcessSamples
from tvmci_worker.protocol.status import Status

RECORDED_RUNS = load_recorded_runs("paired")
PAIR_DURATIONS_S = [
    sum(run["seconds"] for run in runs) / sum(len(run["ratios"]) for run in runs) for runs in RECORDED_RUNS
]
# The probability that a night changes a job's code but not its speed. The runtime changes every night.
CODE_CHANGE_PROBABILITY = 0.05
MAX_BATCH_S = 2  # as in `PairSampler`
BASE_SAMPLES = ProcessSamples({Metric.LATENCY: [1]})
PLACEHOLDER_LATENCY = Latency([1], {})


class RecordedPairSource:
    """A `PairSource` that replays entire recorded runs in random order, swapping their sides at random."""

    def __init__(self, rng: random.Random, series: int, true_ratio: float) -> None:
        self.spent_s = 0.0
        self._pair_duration_s = PAIR_DURATIONS_S[series]
        self._ratios = self._generate_ratios(rng, RECORDED_RUNS[series], true_ratio)

    @staticmethod
    def _generate_ratios(rng: random.Random, runs: list[dict], true_ratio: float) -> Iterator[float]:
        while True:
            run = rng.choice(runs)
            exponent = rng.choice((1, -1))
            for noise in run["ratios"]:
                yield true_ratio * noise**exponent

    async def measure_pairs(
        self, max_pair_count: int, budget_s: float, *, restart_sandboxes: bool = False
    ) -> PairBatch:
        affordable_count = math.ceil(min(budget_s, MAX_BATCH_S) / self._pair_duration_s)
        pair_count = max(1, min(max_pair_count, affordable_count))
        pairs = [
            SamplePair(BASE_SAMPLES, ProcessSamples({Metric.LATENCY: [next(self._ratios)]}))
            for _ in range(pair_count)
        ]
        duration_s = pair_count * self._pair_duration_s
        self.spent_s += duration_s
        return PairBatch(pairs, duration_s)


class SimulatedYear:
    """A track with the series of `shard`. A job's workload is named after the number of its series."""

    def __init__(self, shard: range) -> None:
        self.alerts: list[RaisedAlert] = []
        self.cpu_s = 0.0
        self._shard = shard
        self._rng = random.Random(shard[0])
        self._night = 1
        self._tracked_jobs: dict[JobKey, TrackedJob] = {}
        self._alert_set = AlertSet([])
        self._scored_findings: set[tuple[AlertGroup, JobKey]] = set()

    async def run(self) -> None:
        for night in range(2, NIGHT_COUNT + 1):
            self._night = night
            context = NightContext(
                position=night,
                earlier_positions=list(range(1, night)),
                threshold=THRESHOLD,
                is_check=night % 7 == 2,
            )
            detector = RegressionDetector(context, self._tracked_jobs, self._alert_set, self._run_comparison)
            await detector.analyze_night(night - 1, await self._run_comparison(ComparisonRequest(night - 1)))
            self._score_new_findings()

    async def _run_comparison(self, request: ComparisonRequest) -> list[ResultPair]:
        if request.measures_builds:
            return []
        requested_series = sorted(int(key.workload) for key in request.keys) if request.keys else self._shard
        # As if the series of the other shards were in this run too.
        rule = DecisionRule(THRESHOLD, len(requested_series) * SERIES_COUNT // len(self._shard))
        return [
            await self._compare_series(series, request.base_position, rule) for series in requested_series
        ]

    async def _compare_series(self, series: int, base_night: int, rule: DecisionRule) -> ResultPair:
        true_ratio = get_true_latency(series, self._night) / get_true_latency(series, base_night)
        same_code_probability = (1 - CODE_CHANGE_PROBABILITY) ** (self._night - base_night)
        has_new_code = true_ratio != 1 or self._rng.random() > same_code_probability
        source = RecordedPairSource(self._rng, series, true_ratio)
        budget = DEFAULT_BUDGET if has_new_code else SAME_CODE_BUDGET
        changes = await sample_until_decided(source, [Metric.LATENCY], rule, budget)
        self.cpu_s += source.spent_s
        result = Result(
            run_id=0,
            job_number=0,
            key=JobKey(str(series), "", ""),
            toolchain="",
            status=Status.PASS,
            latency=PLACEHOLDER_LATENCY,
            comparison=Comparison(changes[Metric.LATENCY]),
        )
        return ResultPair(result, result)

    def _score_new_findings(self) -> None:
        for group in self._alert_set.changed_groups:
            for key, finding in group.findings.items():
                if (group, key) in self._scored_findings:
                    continue
                self._scored_findings.add((group, key))
                series = int(key.workload)
                is_slower = get_true_latency(series, self._night) > get_true_latency(series, finding.since)
                is_true = is_slower and group.kind is not AlertKind.FASTER
                self.alerts.append(RaisedAlert(series, self._night, is_true))


def simulate_shard(shard: range) -> tuple[list[RaisedAlert], float]:
    """Return the year's alerts, and the CPU seconds that its measurements would have taken."""
    year = SimulatedYear(shard)
    asyncio.run(year.run())
    return year.alerts, year.cpu_s


def print_sensitivity(alerts: list[RaisedAlert]) -> None:
    """Print how many of the smallest steps were found at once, and the median size of a found drift."""
    alert_nights = {(alert.series, alert.night) for alert in alerts}
    smallest_steps = {series: step for series, step in STEPS.items() if step.ratio == SMALLEST_STEP_RATIO}
    immediate_count = sum((series, step.night) in alert_nights for series, step in smallest_steps.items())
    first_nights: dict[int, int] = {}
    for series, night in sorted(alert_nights):
        first_nights.setdefault(series, night)
    drift_sizes = sorted(
        get_true_latency(series, first_nights[series]) - 1 for series in DRIFTS if series in first_nights
    )
    print(
        f"  of exactly 3%: {immediate_count} of {len(smallest_steps)} at once; "
        f"drift shows at {drift_sizes[len(drift_sizes) // 2]:.1%}"
    )


def measure_tvmci() -> None:
    shard_count = len(os.sched_getaffinity(0))
    shards = [
        range(SERIES_COUNT * index // shard_count, SERIES_COUNT * (index + 1) // shard_count)
        for index in range(shard_count)
    ]
    # With any other start method, the pool's processes could not import this __main__.
    with multiprocessing.get_context("fork").Pool(shard_count) as pool:
        years = pool.map(simulate_shard, shards)
    alerts = [alert for shard_alerts, _ in years for alert in shard_alerts]
    print_score("tvmci", range(SERIES_COUNT), alerts, cpu_s=sum(cpu_s for _, cpu_s in years))
    print_sensitivity(alerts)


def measure_peers() -> None:
    """Run peers.py in a temporary environment that has asv and Otava."""
    uv_command = [sys.executable, "-m", "uv", "--quiet"]
    with tempfile.TemporaryDirectory() as venv:
        subprocess.run([*uv_command, "venv", "--python", sys.executable, venv], check=True)
        subprocess.run(
            [*uv_command, "pip", "install", "--python", venv, "asv==0.6.*", "apache-otava==0.8.*"], check=True
        )
        env = dict(os.environ, OPENBLAS_NUM_THREADS="1")
        subprocess.run([f"{venv}/bin/python", Path(__file__).with_name("peers.py")], check=True, env=env)


SECTIONS = {"tvmci": measure_tvmci, "peers": measure_peers}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(SECTIONS):
        sys.exit(__doc__)
    for section_name in sys.argv[1:] or SECTIONS:
        SECTIONS[section_name]()
