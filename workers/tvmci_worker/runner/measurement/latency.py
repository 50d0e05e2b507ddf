"""Measures the latency of one program, and records the conditions of a measurement."""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass, replace

from tvmci_worker.protocol.messages import BoardSession
from tvmci_worker.protocol.timing import LatencySamples, TimingMetadata
from tvmci_worker.runner.engines.engine import Program

_MIN_SAMPLE_S = 0.001  # a fast program is called in a loop, so that the clock's own cost is negligible
_MIN_CALL_S = 1e-7
_BUDGET_S = 1.0
_MIN_SAMPLE_COUNT = 3
_MAX_SAMPLE_COUNT = 30
_MAX_TIMEOUT_SHARE = 0.25


@dataclass(frozen=True)
class SamplingPlan:
    """How many samples to take, and how many calls to average in each."""

    calls_per_sample: int
    sample_count: int


def plan_sampling(call_s: float, *, is_stateful: bool, job_timeout_s: float) -> SamplingPlan:
    """Fit the samples of a program whose call takes `call_s` into the budget and the job's timeout."""
    call_s = max(call_s, _MIN_CALL_S)
    calls_per_sample = 1 if is_stateful else math.ceil(_MIN_SAMPLE_S / call_s)
    count_in_budget = int(_BUDGET_S / (calls_per_sample * call_s))
    count_in_timeout = int(job_timeout_s * _MAX_TIMEOUT_SHARE / call_s)
    sample_count = min(max(count_in_budget, _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT, count_in_timeout)
    return SamplingPlan(calls_per_sample, max(sample_count, 1))


def measure_latency(
    program: Program, metadata: TimingMetadata, *, run_s: float, job_timeout_s: float
) -> LatencySamples:
    """Time `program`, whose inputs are set. `run_s` includes loading, so it is an upper bound for a call."""
    call_s = _estimate_call_s(program, run_s)
    plan = plan_sampling(call_s, is_stateful=program.is_stateful, job_timeout_s=job_timeout_s)
    wall_started_at = time.monotonic()
    cpu_started_at = time.process_time()
    samples_s = program.time_calls(plan.calls_per_sample, plan.sample_count)
    if metadata.board is None:
        cpu_share = (time.process_time() - cpu_started_at) / (time.monotonic() - wall_started_at)
        metadata = replace(metadata, cpu_share=round(cpu_share, 3))
    return LatencySamples(samples_s, replace(metadata, calls_per_sample=plan.calls_per_sample))


def _estimate_call_s(program: Program, run_s: float) -> float:
    if program.is_stateful:  # a sample also costs the calls that recreate its state
        started_at = time.monotonic()
        program.time_calls(1, 1)
        return time.monotonic() - started_at
    if run_s < _BUDGET_S / _MIN_SAMPLE_COUNT:
        return min(program.time_calls(1, 2))
    return run_s


def read_timing_metadata(board_session: BoardSession | None = None, board_threads: int = 1) -> TimingMetadata:
    """Return the conditions on the board of `board_session`, or those of this process's lease."""
    if board_session:
        return TimingMetadata(threads=board_threads, board=board_session.address)
    return TimingMetadata(
        threads=int(os.environ["TVM_NUM_THREADS"]),
        cpus=sorted(os.sched_getaffinity(0)),
        gpu=os.environ["CUDA_VISIBLE_DEVICES"] or None,
        load_average=round(os.getloadavg()[0], 2),
    )
