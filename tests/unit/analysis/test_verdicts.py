"""The stopping rule on seeded synthetic ratios, and the verdicts that need no timing."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import create_result
from tvmci.analysis.intervals import decide_verdict, estimate_change, estimate_ratio, get_next_pair_count
from tvmci.analysis.verdicts import (
    combine_changes,
    get_status_verdict,
    has_error_grown,
    list_dropped_kernels,
    needs_confirmation,
)
from tvmci.model.comparison import Verdict
from tvmci_worker.protocol.status import Status

THRESHOLD = 0.015
RATIOS = st.lists(st.floats(0.5, 2), min_size=1, max_size=60)


def sample_ratios(rng, true_ratio, spread, job_count, max_pair_count=150):
    """Sample until the rule decides. One pair in ten is an outlier, and the center stays at `true_ratio`."""
    ratios = []
    while len(ratios) < max_pair_count:
        for _ in range(get_next_pair_count(ratios, THRESHOLD, job_count)):
            noise = rng.gauss(0, spread)
            outlier_factor = 10 if rng.random() < 0.1 else 1
            ratios.append(true_ratio * math.exp(noise * outlier_factor))
        if decide_verdict(ratios, THRESHOLD, job_count) is not Verdict.INCONCLUSIVE:
            break
    return ratios


@pytest.mark.parametrize("job_count", [1, 20])
def test_runs_keep_their_risk_even_when_every_job_is_exactly_at_the_threshold(job_count):
    rng = random.Random(job_count)
    run_count = 2_000 // job_count
    false_alarm_count = 0
    for _ in range(run_count):
        samples = [sample_ratios(rng, 1 + THRESHOLD, 0.01, job_count, 100) for _ in range(job_count)]
        verdicts = {decide_verdict(ratios, THRESHOLD, job_count) for ratios in samples}
        false_alarm_count += bool(verdicts & {Verdict.SLOWER, Verdict.FASTER})
    assert false_alarm_count <= 0.01 * run_count


@pytest.mark.parametrize(
    ("true_ratio", "verdict"), [(1, "same"), (1.03, "slower"), (0.97, "faster"), (0.2, "faster")]
)
def test_changes_are_found_and_intervals_cover_the_truth_although_sampling_stops_on_them(true_ratio, verdict):
    rng = random.Random(0)
    changes = [
        estimate_change(sample_ratios(rng, true_ratio, 0.015, 30), THRESHOLD, 30) for _ in range(1_000)
    ]
    assert sum(change.verdict == verdict for change in changes) >= 970
    missed_count = sum(not change.interval[0] <= true_ratio <= change.interval[1] for change in changes)
    assert missed_count <= 1_000 * (1 - min(change.confidence for change in changes)) + 1


def test_noise_is_inconclusive_and_never_same():
    rng = random.Random(0)
    verdicts = [decide_verdict(sample_ratios(rng, 1, 0.5, 100, 40), THRESHOLD, 100) for _ in range(2_000)]
    assert Verdict.SAME not in verdicts
    assert verdicts.count(Verdict.INCONCLUSIVE) >= 1_998


@given(RATIOS, st.integers(1, 10**6))
def test_a_verdict_says_where_the_whole_interval_lies(ratios, job_count):
    change = estimate_change(ratios, THRESHOLD, job_count)
    low, high = change.interval or (0, math.inf)
    assert low <= change.ratio <= high
    assert (change.verdict is Verdict.SLOWER) == (low >= 1 + THRESHOLD - 1e-12)
    assert (change.verdict is Verdict.FASTER) == (high <= 1 - THRESHOLD + 1e-12)
    is_within_threshold = low >= 1 - THRESHOLD - 1e-12 and high <= 1 + THRESHOLD + 1e-12
    assert (change.verdict is Verdict.SAME) == is_within_threshold


@given(RATIOS)
def test_the_estimate_favors_neither_side(ratios):
    inverse_ratios = [1 / ratio for ratio in ratios]
    assert estimate_ratio(ratios) * estimate_ratio(inverse_ratios) == pytest.approx(1)


def test_a_few_nanoseconds_count_only_if_new_sandboxes_agree():
    slower = estimate_change([1.03] * 20, THRESHOLD, 1)
    same = estimate_change([1.0] * 20, THRESHOLD, 1)
    assert needs_confirmation(slower, 1e-6)
    assert not needs_confirmation(slower, 1e-4)
    assert not needs_confirmation(same, 1e-6)
    assert combine_changes(slower, slower).verdict is Verdict.SLOWER
    combined = combine_changes(slower, same)
    assert combined.verdict is Verdict.INCONCLUSIVE
    assert combined.interval == (same.interval[0], slower.interval[1])


def test_a_one_sided_outlier_in_every_tenth_pair_raises_no_alarm():
    rng = random.Random(0)
    for _ in range(100):
        ratios = [math.exp(rng.gauss(0, 0.01)) * (3 if rng.random() < 0.1 else 1) for _ in range(150)]
        assert decide_verdict(ratios, THRESHOLD, 1) not in (Verdict.SLOWER, Verdict.FASTER)


@pytest.mark.parametrize(
    ("base", "head", "verdict"),
    [
        ("pass", "mismatch", "broke"),
        ("unchecked", "crash", "broke"),
        ("pass", "invalid", "broke"),
        ("built", "error", "broke"),
        ("timeout", "pass", "fixed"),
        ("error", "unchecked", "inconclusive"),
        ("error", "crash", "still_failing"),
        ("pass", "lost", "inconclusive"),
        ("unschedulable", "pass", "inconclusive"),
        ("unchecked", "pass", None),
    ],
)
def test_statuses_decide_before_timing(base, head, verdict):
    assert get_status_verdict(Status(base), Status(head)) == verdict


@pytest.mark.parametrize(
    ("before", "after", "has_grown"),
    [(0, 1e-7, False), (1e-7, 1e-5, True), (1e-16, 1e-9, True), (1e-5, 1.5e-5, False)],
)
def test_growth_of_an_error_that_still_passes(before, after, has_grown):
    base = create_result(max_rel_error=before)
    assert has_error_grown(base, create_result(max_rel_error=after)) is has_grown


@pytest.mark.parametrize(
    ("before", "after", "dropped"),
    [
        ({"tuned": ["a", "b"], "untuned": []}, {"tuned": ["a"], "untuned": ["b1"]}, ["b"]),
        ({"tuned": ["a"], "untuned": ["b"]}, {"tuned": ["b"], "untuned": ["a"]}, ["a"]),
        ({"tuned": ["a"], "untuned": ["c"]}, {"tuned": ["a1"], "untuned": ["c"]}, []),
        ({"tuned": ["a", "b"], "untuned": []}, {"tuned": ["fused_a_b"], "untuned": []}, []),
        ({"offloaded": ["a"]}, {"tuned": ["a"], "untuned": []}, ["a"]),
        ({"tuned": ["a"], "untuned": []}, {}, ["a"]),
    ],
)
def test_only_kernels_that_lost_their_tuning_are_dropped(before, after, dropped):
    assert list_dropped_kernels(create_result(kernels=before), create_result(kernels=after)) == dropped
