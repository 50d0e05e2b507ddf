"""Chooses the few jobs whose compile time and peak memory a night measures in pairs.

A paired measurement takes about a dozen builds, so the night's own, unpaired figures make the choice.
"""

import math
import random
from collections.abc import Callable

from tvmci.analysis.night_context import BUILD_THRESHOLD
from tvmci.analysis.pairs import ResultPair
from tvmci.model.result import Result
from tvmci_worker.protocol.status import Phase

_JOBS_PER_CRITERION = 2
_MAX_AFFORDABLE_BUILD_S = 10  # for both sides together
_MIN_FACTOR_FOR_LONG_BUILDS = 3


def select_builds(pairs: list[ResultPair], seed: int) -> list[ResultPair]:
    """Return some of `pairs` at random, and those whose compile time or memory changed most."""
    affordable = [pair for pair in pairs if _is_worth_measuring(pair)]
    selected = random.Random(seed).sample(affordable, min(_JOBS_PER_CRITERION, len(affordable)))
    selected.extend(_list_largest_changes(affordable, _get_build_s))
    selected.extend(_list_largest_changes(affordable, lambda result: result.peak_bytes))
    return selected


def _list_largest_changes(
    pairs: list[ResultPair], get_cost: Callable[[Result], float | None]
) -> list[ResultPair]:
    def compute_log_change(pair: ResultPair) -> float:
        return abs(math.log((get_cost(pair.head) or 1) / (get_cost(pair.base) or 1)))

    largest = sorted(pairs, key=compute_log_change)[-_JOBS_PER_CRITERION:]
    return [pair for pair in largest if compute_log_change(pair) > 2 * BUILD_THRESHOLD]


def _is_worth_measuring(pair: ResultPair) -> bool:
    shorter_s, longer_s = sorted([_get_build_s(pair.base), _get_build_s(pair.head)])
    is_affordable = shorter_s + longer_s < _MAX_AFFORDABLE_BUILD_S
    return is_affordable or longer_s > _MIN_FACTOR_FOR_LONG_BUILDS * shorter_s


def _get_build_s(result: Result) -> float:
    return result.phases_s.get(Phase.IMPORT, 0) + result.phases_s.get(Phase.COMPILE, 0)
