"""The round loop of a paired measurement and its stopping rule, for workers and boards alike."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.pair_tasks import BASE_INDEX, PairOptions, ProcessSamples

MIN_ROUND_COUNT = 8
MAX_ROUND_COUNT = 64
MAX_PAIR_DURATION_S = 0.06

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class SideValues(Generic[_Value]):
    """A value from each side of a comparison."""

    base: _Value
    head: _Value

    def get_side(self, side_index: int) -> _Value:
        return self.base if side_index == BASE_INDEX else self.head


Round = SideValues[float]  # the seconds of one call


def measure_rounds(
    measure_round: Callable[[], Round], calls_per_round: float, options: PairOptions
) -> list[Round]:
    """Call `measure_round` until `has_enough_rounds`. A round costs each side `calls_per_round` calls."""
    rounds: list[Round] = []
    while not has_enough_rounds(rounds, calls_per_round, options):
        rounds.append(measure_round())
    return rounds


def has_enough_rounds(rounds: Sequence[Round], calls_per_round: float, options: PairOptions) -> bool:
    """Return whether the ratio of a pair is stable, or its rounds have reached their count or time limit.

    A round costs less than a new pair of processes, so a pair continues until its own ratio is stable. Both
    sides evaluate this on the same values, so they stop together.
    """
    duration_s = calls_per_round * sum(max(sample.base, sample.head) for sample in rounds)
    used_share = max(duration_s / MAX_PAIR_DURATION_S, len(rounds) / MAX_ROUND_COUNT)
    if used_share * options.round_limit_divisor >= 1:
        return True
    if len(rounds) < MIN_ROUND_COUNT:
        return False
    log_ratios = [math.log(sample.base / sample.head) for sample in rounds]
    lower_quartile, _, upper_quartile = statistics.quantiles(log_ratios, n=4)
    return (upper_quartile - lower_quartile) / math.sqrt(len(rounds)) < options.max_ratio_spread


def get_latency_samples(rounds: Sequence[Round], side_index: int) -> ProcessSamples:
    """Return one side's samples of `rounds`."""
    return ProcessSamples(metrics={Metric.LATENCY: [sample.get_side(side_index) for sample in rounds]})
