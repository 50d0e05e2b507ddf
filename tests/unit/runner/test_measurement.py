"""The decisions of the timing methods, and the barrier between two sides."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvmci_worker.protocol.pair_tasks import BASE_INDEX, HEAD_INDEX, PairOptions, PairSubject
from tvmci_worker.protocol.timing import TimingClock, TimingMetadata
from tvmci_worker.runner.measurement.barrier import PairBarrier, PeerExitedError
from tvmci_worker.runner.measurement.latency import SamplingPlan, measure_latency, plan_sampling
from tvmci_worker.runner.measurement.rounds import (
    MAX_ROUND_COUNT,
    MIN_ROUND_COUNT,
    SideValues,
    measure_rounds,
)
from tvmci_worker.runner.measurement.timing_method import CallProbe, choose_timing_method

OPTIONS = PairOptions(PairSubject.RUN, max_pair_count=1, budget_s=1, seed=0, max_ratio_spread=0.01)
STABLE_ROUNDS = [SideValues(base=1e-5, head=2e-5)]
NOISY_ROUNDS = [SideValues(base=1e-5, head=2e-5), SideValues(base=2e-5, head=1e-5)]


class FakeProgram:
    is_stateful = False

    def __init__(self, call_s):
        self._call_s = call_s
        self.timer_calls = []

    def time_calls(self, calls_per_sample, sample_count):
        self.timer_calls.append((calls_per_sample, sample_count))
        return [self._call_s] * sample_count


def count_rounds(rounds, calls_per_round=1, options=OPTIONS):
    return len(measure_rounds(itertools.cycle(rounds).__next__, calls_per_round, options))


def choose_method(call_s, *, blocks=False, uses_device=False, **conditions):
    probe = CallProbe(call_s, reset_s=0, blocks=blocks, uses_device=uses_device)
    defaults = {"thread_count": 1, "is_stateful": False, "registers_functions": False}
    return choose_timing_method(probe, **defaults | conditions)


def run_on_both_sides(run_side):
    """Call `run_side(barrier, side_index)` in a thread for each side, and return the futures."""
    pipe_paths = ["base-pipe", "head-pipe"]
    for path in pipe_paths:
        os.mkfifo(path)

    def connect_and_run(side_index):
        with closing(PairBarrier(pipe_paths, side_index, seed=1)) as barrier:
            return run_side(barrier, side_index)

    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(connect_and_run, side_index) for side_index in (BASE_INDEX, HEAD_INDEX)]


def test_a_pair_with_a_stable_ratio_stops_at_the_minimum_round_count():
    assert count_rounds(STABLE_ROUNDS) == MIN_ROUND_COUNT


def test_a_noisy_pair_stops_at_the_maximum_round_count():
    assert count_rounds(NOISY_ROUNDS) == MAX_ROUND_COUNT
    assert count_rounds(NOISY_ROUNDS, options=replace(OPTIONS, round_limit_divisor=2)) == MAX_ROUND_COUNT // 2


def test_a_slow_pair_stops_at_the_time_limit():
    assert count_rounds([SideValues(base=0.001, head=5.0)]) == 1
    assert count_rounds(STABLE_ROUNDS, calls_per_round=1_100) == 3


@given(st.lists(st.builds(SideValues, st.floats(1e-9, 10), st.floats(1e-9, 10)), min_size=1, max_size=5))
def test_a_pair_always_has_a_round_and_ends(rounds):
    assert 1 <= count_rounds(rounds) <= MAX_ROUND_COUNT


def test_a_short_call_is_looped_by_the_engine_unless_it_changes_state():
    stateless = choose_method(3e-5)
    assert (stateless.uses_engine_timer, stateless.calls_per_sample) == (True, 4)
    stateful = choose_method(3e-5, is_stateful=True)
    assert (stateful.uses_engine_timer, stateful.calls_per_sample, stateful.warms_up) == (False, 1, False)
    assert stateless.clock is stateful.clock is TimingClock.WALL


def test_a_call_on_a_device_is_never_sliced_or_timed_by_the_cpu_clock():
    method = choose_method(1.0, uses_device=True)
    assert (method.uses_engine_timer, method.clock, method.is_sliced) == (True, TimingClock.WALL, False)


@pytest.mark.parametrize(
    ("call_s", "conditions", "clock", "warms_up", "is_sliced"),
    [
        (0.002, {}, TimingClock.CPU, True, False),
        (0.002, {"is_stateful": True}, TimingClock.CPU, False, False),
        (0.1, {}, TimingClock.CPU, False, True),
        (0.1, {"blocks": True}, TimingClock.WALL, False, False),
        (0.1, {"blocks": True, "thread_count": 2}, TimingClock.WALL, False, True),
        (0.1, {"registers_functions": True, "thread_count": 2}, TimingClock.WALL, False, False),
    ],
)
def test_a_longer_call_is_timed_singly(call_s, conditions, clock, warms_up, is_sliced):
    method = choose_method(call_s, **conditions)
    assert not method.uses_engine_timer
    assert (method.clock, method.warms_up, method.is_sliced) == (clock, warms_up, is_sliced)


def test_both_sides_combine_their_probes_alike():
    base = CallProbe(call_s=1, reset_s=4, blocks=True, uses_device=False)
    head = CallProbe(call_s=2, reset_s=3, blocks=False, uses_device=True)
    assert base.combine_with(head) == head.combine_with(base) == CallProbe(2, 4, True, True)


@pytest.mark.parametrize(
    ("call_s", "is_stateful", "expected_plan"),
    [
        (3e-5, False, SamplingPlan(calls_per_sample=34, sample_count=30)),
        (3e-5, True, SamplingPlan(calls_per_sample=1, sample_count=30)),
        (0.125, False, SamplingPlan(calls_per_sample=1, sample_count=8)),
        (2.0, False, SamplingPlan(calls_per_sample=1, sample_count=3)),
        (10.0, False, SamplingPlan(calls_per_sample=1, sample_count=2)),
        (90.0, False, SamplingPlan(calls_per_sample=1, sample_count=1)),
    ],
)
def test_latency_samples_fit_the_budget_and_the_timeout(call_s, is_stateful, expected_plan):
    assert plan_sampling(call_s, is_stateful=is_stateful, job_timeout_s=100) == expected_plan


def test_a_fast_program_is_probed_before_sampling():
    program = FakeProgram(call_s=3e-5)
    latency = measure_latency(program, TimingMetadata(threads=1), run_s=0.01, job_timeout_s=100)
    assert program.timer_calls == [(1, 2), (34, 30)]
    assert latency.metadata.calls_per_sample == 34
    assert latency.metadata.cpu_share is not None


def test_a_slow_program_on_a_board_is_not_probed_and_has_no_cpu_share():
    program = FakeProgram(call_s=2.0)
    latency = measure_latency(program, TimingMetadata(threads=1, board="b:1"), run_s=2.5, job_timeout_s=100)
    assert program.timer_calls == [(1, 3)]
    assert latency.metadata.cpu_share is None


def test_the_sides_act_once_in_each_step_in_random_order_and_see_both_results():
    acting_sides = []

    def run_steps(barrier, side_index):
        def run_action():
            acting_sides.append(side_index)
            return f"side {side_index}"

        return [barrier.run_step(run_action) for _ in range(20)]

    base, head = run_on_both_sides(run_steps)
    assert base.result() == head.result() == [SideValues(base="side 0", head="side 1")] * 20
    assert set(itertools.batched(acting_sides, 2, strict=True)) == {(0, 1), (1, 0)}


@pytest.mark.parametrize("remaining_side", [BASE_INDEX, HEAD_INDEX])
def test_a_side_notices_that_its_peer_has_exited(remaining_side):
    def run_side(barrier, side_index):
        if side_index == remaining_side:
            barrier.run_step(lambda: 1)

    futures = run_on_both_sides(run_side)
    assert isinstance(futures[remaining_side].exception(), PeerExitedError)
