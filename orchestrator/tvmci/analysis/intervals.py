"""Turns the ratios of fresh process pairs into a verdict and a confidence interval.

The method is a sequential test by betting. To reject a candidate center, we bet, pair after pair, that the
next log ratio lies beyond it, and win in proportion to how far it does, up to a clipping bound. If the noise
is symmetric about that center, the bets are fair. By Ville's inequality the wealth then exceeds 1/p with a
probability of at most p, however often it is checked. So sampling may stop as soon as a verdict is reached.

In this module, `threshold` is the relative change that is too small to matter, and `measurement_count` is the
number of measurements that share `RUN_RISK`.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tvmci.model.comparison import Change, Verdict

RUN_RISK = 0.01  # of any false `slower` or `faster` in a whole run
SAME_RISK = 0.05  # of a false `same`, for each job; it raises no alarm, so it is not shared

_LOG_PRECISION = 1e-4  # of an interval's bounds
_MAX_LOG_WEALTH = 100  # keeps exp() finite
_ABOVE = 1
_BELOW = -1


@dataclass(frozen=True)
class _BettingStrategy:
    weight: float  # its share of the initial wealth
    stake: float  # the fraction of its wealth that it bets on each pair
    clip_thresholds: float  # the deviation, in thresholds, that wins or loses the whole stake


# A mixture, from the strategy that suits steady jobs to the one that suits noisy jobs.
_STRATEGIES = (
    _BettingStrategy(weight=0.3, stake=0.99, clip_thresholds=0.5),
    _BettingStrategy(weight=0.35, stake=0.95, clip_thresholds=1.8),
    _BettingStrategy(weight=0.25, stake=0.7, clip_thresholds=2.5),
    _BettingStrategy(weight=0.1, stake=0.3, clip_thresholds=3),
)


def estimate_ratio(ratios: Sequence[float]) -> float:
    """Return the geometric mean of the middle half of `ratios`. A median would jump between two modes."""
    trimmed_count = (len(ratios) + 1) // 4
    middle_half = sorted(ratios)[trimmed_count : len(ratios) - trimmed_count]
    return statistics.geometric_mean(middle_half)


def decide_verdict(ratios: Sequence[float], threshold: float, measurement_count: int) -> Verdict:
    """Return `slower`, `faster` or `same` if `ratios` show it, and `inconclusive` otherwise."""
    log_ratios = [math.log(ratio) for ratio in ratios]
    log_lower = math.log(1 - threshold)
    log_upper = math.log(1 + threshold)
    alarm_risk = RUN_RISK / measurement_count

    def is_beyond(center: float, direction: int, risk: float) -> bool:
        deviations = [direction * (log_ratio - center) for log_ratio in log_ratios]
        return _rejects_center(deviations, threshold, risk)

    estimate = estimate_ratio(ratios)
    if estimate > 1 + threshold:
        if is_beyond(log_upper, _ABOVE, alarm_risk):
            return Verdict.SLOWER
    elif estimate < 1 - threshold:
        if is_beyond(log_lower, _BELOW, alarm_risk):
            return Verdict.FASTER
    elif is_beyond(log_lower, _ABOVE, SAME_RISK) and is_beyond(log_upper, _BELOW, SAME_RISK):
        return Verdict.SAME
    return Verdict.INCONCLUSIVE


def estimate_change(ratios: Sequence[float], threshold: float, measurement_count: int) -> Change:
    """Return the verdict, with the interval of the centers that are not rejected at the verdict's risk.

    There is no interval if `ratios` are too few to reject any center.
    """
    verdict = decide_verdict(ratios, threshold, measurement_count)
    estimate = estimate_ratio(ratios)
    risk = SAME_RISK if verdict is Verdict.SAME else RUN_RISK / measurement_count
    if len(ratios) < _get_min_pair_count(risk):
        return Change(verdict, ratio=estimate, ratios=list(ratios))
    lower_bound = _find_interval_bound(ratios, _ABOVE, threshold, risk)
    upper_bound = _find_interval_bound(ratios, _BELOW, threshold, risk)
    return Change(
        verdict, ratio=estimate, interval=(lower_bound, upper_bound), confidence=1 - risk, ratios=list(ratios)
    )


def get_next_pair_count(ratios: Sequence[float], threshold: float, measurement_count: int) -> int:
    """Return how many pairs to measure before the next check: what the likelier verdict needs, or a few."""
    suggests_change = bool(ratios) and abs(estimate_ratio(ratios) - 1) > threshold
    risk = RUN_RISK / measurement_count if suggests_change else SAME_RISK
    missing_count = _get_min_pair_count(risk) - len(ratios)
    return max(missing_count, 2, len(ratios) // 8)


def _find_interval_bound(ratios: Sequence[float], direction: int, threshold: float, risk: float) -> float:
    """Find, by bisection, the nearest center that `ratios` are shown to lie beyond in `direction`.

    The first two probes are the thresholds, so that the interval always agrees with `decide_verdict`.
    """
    signed_logs = [direction * math.log(ratio) for ratio in ratios]
    rejected = min(signed_logs) - _STRATEGIES[-1].clip_thresholds * threshold
    accepted = direction * math.log(estimate_ratio(ratios))
    first_probes = [direction * math.log(1 - threshold), direction * math.log(1 + threshold)]
    while first_probes or accepted - rejected > _LOG_PRECISION:
        center = first_probes.pop() if first_probes else (rejected + accepted) / 2
        if not rejected < center < accepted:
            continue
        deviations = [signed_log - center for signed_log in signed_logs]
        if _rejects_center(deviations, threshold, risk):
            rejected = center
        else:
            accepted = center
    return math.exp(direction * rejected)


def _rejects_center(deviations: list[float], threshold: float, risk: float) -> bool:
    """Bet on each of `deviations` from a center being positive. Each bound of an interval has half `risk`."""
    wealth = 0.0
    for strategy in _STRATEGIES:
        clip = strategy.clip_thresholds * threshold
        # Conditional expressions, because calls of min() and max() would slow this hot loop down.
        payoffs = [1 if value > clip else -1 if value < -clip else value / clip for value in deviations]
        stake = strategy.stake
        log_wealth = sum([math.log1p(stake * payoff) for payoff in payoffs])
        wealth += strategy.weight * math.exp(min(log_wealth, _MAX_LOG_WEALTH))
    return wealth >= 2 / risk


@functools.cache
def _get_min_pair_count(risk: float) -> int:
    """Return the number of pairs that reject a center if every bet wins in full."""
    pair_count = 1
    while not _rejects_center([math.inf] * pair_count, threshold=1, risk=risk):
        pair_count += 1
    return pair_count
