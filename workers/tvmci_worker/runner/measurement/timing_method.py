"""Chooses how to time the calls of a pair on a worker, from a probe of each side."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tvmci_worker.protocol.timing import TimingClock

SHORT_CALL_S = 0.000_5  # a shorter call is timed in a loop
LONG_CALL_S = 0.01  # a longer call needs no warm-up, and is divided into time slices
MIN_SAMPLE_S = 0.000_1
_MIN_CALL_S = 1e-8
_RESET_COST_WEIGHT = 0.25  # the share of a state reset's time that counts toward a pair's time limit


@dataclass(frozen=True)
class CallProbe:
    """What the first calls of a program showed.

    Attributes:
        reset_s: The duration of `Program.reset_state`; 0 for a stateless program.
        blocks: Whether the calling thread slept or waited during the call.
        uses_device: Whether the program runs on a device other than the CPU.
    """

    call_s: float
    reset_s: float
    blocks: bool
    uses_device: bool

    def combine_with(self, other: CallProbe) -> CallProbe:
        """Return the maximum of each field. Both sides choose their method from it, so they agree."""
        return CallProbe(
            call_s=max(self.call_s, other.call_s),
            reset_s=max(self.reset_s, other.reset_s),
            blocks=self.blocks or other.blocks,
            uses_device=self.uses_device or other.uses_device,
        )


@dataclass(frozen=True)
class TimingMethod:
    """How each round of a pair is timed.

    Attributes:
        calls_per_round: The cost of a round for the stopping rule, including state resets.
        uses_engine_timer: The engine's own timer loops over `calls_per_sample` calls. Otherwise Python times
            one call.
        warms_up: An untimed call precedes the timed one, to refill the caches that the other side evicted.
        is_sliced: The sides alternate within a call, so that both meet the same background load.
    """

    clock: TimingClock
    calls_per_sample: int
    calls_per_round: float
    uses_engine_timer: bool = False
    warms_up: bool = False
    is_sliced: bool = False


def choose_timing_method(
    probe: CallProbe, *, thread_count: int, is_stateful: bool, registers_functions: bool
) -> TimingMethod:
    """Return the method for a pair whose combined probe is `probe`."""
    call_s = max(probe.call_s, _MIN_CALL_S)
    calls_per_sample = 1 if is_stateful else math.ceil(MIN_SAMPLE_S / call_s)
    calls_per_round = calls_per_sample + probe.reset_s * _RESET_COST_WEIGHT / call_s
    if call_s < SHORT_CALL_S or probe.uses_device:
        return TimingMethod(
            clock=TimingClock.WALL,
            calls_per_sample=calls_per_sample,
            calls_per_round=calls_per_round,
            uses_engine_timer=not is_stateful,
        )
    # A single thread that never blocks takes as long as its CPU time, which excludes other programs' load.
    clock = TimingClock.WALL if probe.blocks or thread_count > 1 else TimingClock.CPU
    # A sleep continues while its process is stopped, so slicing would shorten it. With several threads the
    # thread pool blocks too, so there only the workload's own Python functions are suspected of sleeping.
    may_sleep = probe.blocks if thread_count == 1 else registers_functions
    return TimingMethod(
        clock=clock,
        calls_per_sample=calls_per_sample,
        calls_per_round=calls_per_round,
        warms_up=call_s < LONG_CALL_S and not is_stateful,
        is_sliced=call_s >= LONG_CALL_S and not may_sleep,
    )
