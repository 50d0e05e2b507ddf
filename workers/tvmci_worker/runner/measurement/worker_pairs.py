"""Measures one side of a comparison on a worker, alternating with the sandbox of the other side."""

from __future__ import annotations

import contextlib
import functools
import math
import shutil
import time
from dataclasses import replace

from tvmci_worker.protocol.pair_tasks import (
    BARRIER_PIPE_NAMES,
    KernelSamples,
    MeasurePairsRequest,
    MeasurePairsResponse,
    PairSubject,
    ProcessSamples,
)
from tvmci_worker.protocol.timing import TimingClock
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.measurement.barrier import PairBarrier, PeerExitedError
from tvmci_worker.runner.measurement.latency import read_timing_metadata
from tvmci_worker.runner.measurement.measured_process import MeasuredProcess
from tvmci_worker.runner.measurement.rounds import MIN_ROUND_COUNT, Round, get_latency_samples, measure_rounds
from tvmci_worker.runner.measurement.side_service import SideService
from tvmci_worker.runner.measurement.timing_method import LONG_CALL_S, MIN_SAMPLE_S, choose_timing_method

_MIN_KERNEL_CALL_S = 1e-7


class WorkerPairMeasurement:
    """One side's `measure_pairs` task. Each step here has the same step in the peer's sandbox."""

    def __init__(self, request: MeasurePairsRequest, context: TaskContext) -> None:
        self._request = request
        self._context = context
        self._side_index = request.side_index
        self._metadata = read_timing_metadata()
        pipe_paths = [context.blobs[name] for name in BARRIER_PIPE_NAMES]
        self._barrier = PairBarrier(pipe_paths, request.side_index, request.options.seed)

    def measure_pairs(self) -> MeasurePairsResponse:
        """Measure pairs until there are enough, the budget is spent on either side, or the peer fails."""
        options = self._request.options
        deadline = time.monotonic() + options.budget_s
        pairs = []
        with contextlib.closing(self._barrier), contextlib.suppress(PeerExitedError):
            for _ in range(options.max_pair_count):
                pairs.append(self._measure_pair())
                is_late = self._barrier.run_step(lambda: time.monotonic() > deadline)
                if is_late.base or is_late.head:
                    break
        return MeasurePairsResponse(pairs, self._metadata)

    def _measure_pair(self) -> ProcessSamples:
        pair_directory = self._context.scratch_directory / "pair"
        pair_directory.mkdir()
        context = TaskContext(blobs=self._context.blobs, scratch_directory=pair_directory)
        create_service = functools.partial(SideService, self._request, context, self._barrier.draw_seed())
        process = MeasuredProcess(create_service, self._barrier, self._request.job_timeout_s)
        with contextlib.closing(process):
            subject = self._request.options.subject
            if subject is PairSubject.BUILD:
                samples = self._measure_build(process)
            elif subject is PairSubject.KERNELS:
                samples = self._measure_kernels(process)
            else:
                samples = self._measure_calls(process)
        shutil.rmtree(pair_directory)
        return samples

    def _measure_build(self, process: MeasuredProcess[SideService]) -> ProcessSamples:
        measure_build = process.bind_method(SideService.measure_build, is_sliced=True)
        return measure_build().get_side(self._side_index)

    def _measure_calls(self, process: MeasuredProcess[SideService]) -> ProcessSamples:
        program = self._request.program
        assert program
        probes = process.bind_method(SideService.load_and_probe)()
        method = choose_timing_method(
            probes.base.combine_with(probes.head),
            thread_count=self._metadata.threads,
            is_stateful=program.is_stateful,
            registers_functions=program.registers_functions,
        )
        self._metadata = replace(
            self._metadata,
            calls_per_sample=method.calls_per_sample,
            clock=method.clock,
            is_sliced=method.is_sliced,
        )
        time_loop = process.bind_method(SideService.time_loop)
        time_call = process.bind_method(SideService.time_call, is_sliced=method.is_sliced)

        def measure_round() -> Round:
            if method.uses_engine_timer:
                return time_loop(method.calls_per_sample)
            return time_call(method.clock, method.warms_up)

        rounds = measure_rounds(measure_round, method.calls_per_round, self._request.options)
        return get_latency_samples(rounds, self._side_index)

    def _measure_kernels(self, process: MeasuredProcess[SideService]) -> ProcessSamples:
        """Time every kernel of either side. A side that lacks one still takes its turns."""
        listings = process.bind_method(SideService.load_kernels)()
        local_listing = listings.get_side(self._side_index)
        clock = self._agree_on_kernel_clock()
        kernels = {}
        for key in sorted({*listings.base, *listings.head}):
            rounds = _measure_kernel_rounds(process, key, clock)
            if summary := local_listing.get(key):
                samples_s = [sample.get_side(self._side_index) for sample in rounds]
                kernels[key] = KernelSamples(summary.name, summary.call_count, samples_s)
        return ProcessSamples(kernels=kernels)

    def _agree_on_kernel_clock(self) -> TimingClock:
        """Return the CPU clock if both sides run one thread on the CPU."""
        assert self._request.program
        is_single_cpu = self._metadata.threads == 1 and self._request.program.placement.is_cpu_only
        answers = self._barrier.run_step(lambda: is_single_cpu)
        return TimingClock.CPU if answers.base and answers.head else TimingClock.WALL


def _measure_kernel_rounds(
    process: MeasuredProcess[SideService], key: str, clock: TimingClock
) -> list[Round]:
    """Time one call of a kernel; if that was short, use it only to size the rounds that follow."""
    time_first_call = process.bind_method(SideService.time_kernel, is_sliced=clock is TimingClock.CPU)
    first_round = time_first_call(key, 1, clock)
    call_s = max(first_round.base, first_round.head, _MIN_KERNEL_CALL_S)
    calls_per_sample = math.ceil(MIN_SAMPLE_S / call_s)
    round_count = min(int(LONG_CALL_S / call_s), MIN_ROUND_COUNT)
    time_kernel = process.bind_method(SideService.time_kernel)
    return [time_kernel(key, calls_per_sample, clock) for _ in range(round_count)] or [first_round]
