"""The stopping rule of paired sampling."""

import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_clock import FakeClock
from tvmci.execution.sampling import (
    DecisionRule,
    PairBatch,
    SamplePair,
    SamplingBudget,
    SideFailedError,
    sample_until_decided,
)
from tvmci.model.comparison import Change, Verdict
from tvmci_worker.protocol.metrics import BUILD_METRICS, Metric
from tvmci_worker.protocol.pair_tasks import ProcessSamples

RULE = DecisionRule(threshold=0.02, measurement_count=1)
BUDGET = SamplingBudget(duration_s=20, min_pair_count=10, extension_factor=3)


class ScriptedPairSource:
    """Supplies pairs with the given ratios for each metric, at one pair a second, and fails when they run out."""

    def __init__(self, ratios_by_metric):
        self._ratios_by_metric = {metric: iter(ratios) for metric, ratios in ratios_by_metric.items()}
        self.batch_sizes = []
        self.restart_flags = []

    async def measure_pairs(self, max_pair_count, budget_s, *, restart_sandboxes=False):
        pair_count = max(1, min(max_pair_count, math.ceil(budget_s)))
        self.batch_sizes.append(pair_count)
        self.restart_flags.append(restart_sandboxes)
        return PairBatch([self._create_pair() for _ in range(pair_count)], duration_s=pair_count)

    def _create_pair(self):
        head_metrics = {metric: [next(ratios, None)] for metric, ratios in self._ratios_by_metric.items()}
        if [None] in head_metrics.values():
            raise SideFailedError
        return SamplePair(ProcessSamples(dict.fromkeys(head_metrics, (1.0,))), ProcessSamples(head_metrics))


def sample_latency(ratios, rule=RULE, budget=BUDGET):
    source = ScriptedPairSource({Metric.LATENCY: ratios})
    return FakeClock().run(sample_until_decided(source, [Metric.LATENCY], rule, budget))[Metric.LATENCY]


@pytest.mark.parametrize(
    ("ratio", "verdict"), [(1, Verdict.SAME), (1.5, Verdict.SLOWER), (0.5, Verdict.FASTER)]
)
def test_a_steady_ratio_is_decided_long_before_the_budget_ends(ratio, verdict):
    change = sample_latency(itertools.repeat(ratio))
    assert (change.verdict, change.ratio) == (verdict, pytest.approx(ratio))
    assert len(change.ratios) <= 10


def test_more_measurements_in_a_run_need_more_pairs():
    alone = sample_latency(itertools.repeat(1.5))
    among_many = sample_latency(itertools.repeat(1.5), DecisionRule(RULE.threshold, measurement_count=1_000))
    assert len(among_many.ratios) > len(alone.ratios)
    assert among_many.confidence == pytest.approx(1 - 0.01 / 1_000)


def test_noise_around_one_ends_with_the_budget():
    change = sample_latency(itertools.cycle([0.8, 1.25]))
    assert (change.verdict, len(change.ratios)) == (Verdict.INCONCLUSIVE, BUDGET.duration_s)


def test_the_budget_is_extended_while_the_estimate_is_beyond_the_threshold():
    change = sample_latency(itertools.cycle([0.9, 2.0]))
    assert (change.verdict, len(change.ratios)) == (Verdict.INCONCLUSIVE, 3 * BUDGET.duration_s)


def test_the_minimum_pair_count_outlasts_the_time():
    change = sample_latency(
        itertools.cycle([0.8, 1.25]), budget=SamplingBudget(duration_s=1, min_pair_count=12)
    )
    assert len(change.ratios) == 12


def test_a_failing_side_discards_the_earlier_pairs():
    assert sample_latency([0.8, 1.25] * 4) == Change(Verdict.INCONCLUSIVE)


def test_a_decided_metric_takes_no_more_pairs():
    source = ScriptedPairSource(
        {Metric.PEAK_MEMORY: itertools.repeat(1.0), Metric.COMPILE_TIME: itertools.cycle([0.8, 1.25])}
    )
    changes = FakeClock().run(sample_until_decided(source, BUILD_METRICS, RULE, BUDGET))
    assert changes[Metric.PEAK_MEMORY].verdict is Verdict.SAME
    assert len(changes[Metric.PEAK_MEMORY].ratios) < len(changes[Metric.COMPILE_TIME].ratios)


def test_a_confirmation_restarts_the_sandboxes_for_one_large_batch():
    source = ScriptedPairSource({Metric.LATENCY: itertools.repeat(1.5)})
    FakeClock().run(sample_until_decided(source, [Metric.LATENCY], RULE, BUDGET, confirmed_pair_count=14))
    assert (source.batch_sizes, source.restart_flags) == ([14], [True])


@given(seed=st.integers(0, 2**32), ratio=st.floats(0.9, 1.1), noise=st.floats(0, 0.1))
def test_sampling_stays_within_its_budget_and_its_interval_agrees_with_its_verdict(seed, ratio, noise):
    generator = random.Random(seed)
    change = sample_latency(ratio * generator.lognormvariate(0, noise) for _ in itertools.count())
    assert len(change.ratios) <= BUDGET.duration_s * BUDGET.extension_factor
    low, high = change.interval
    tolerance = 1e-9
    if change.verdict is Verdict.SLOWER:
        assert low >= 1 + RULE.threshold - tolerance
    elif change.verdict is Verdict.FASTER:
        assert high <= 1 - RULE.threshold + tolerance
    elif change.verdict is Verdict.SAME:
        assert 1 - RULE.threshold - tolerance <= low <= high <= 1 + RULE.threshold + tolerance
