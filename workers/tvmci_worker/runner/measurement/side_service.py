"""What runs inside a `MeasuredProcess`: loads and times one side's program, or runs its build."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import random
import resource
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.pair_tasks import MeasurePairsRequest, ProcessSamples
from tvmci_worker.protocol.timing import TimingClock
from tvmci_worker.runner.compilation import build_artifact
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.engines.engine import KernelSummary
from tvmci_worker.runner.engines.loading import load_data_set, load_program
from tvmci_worker.runner.measurement.timing_method import LONG_CALL_S, MIN_SAMPLE_S, SHORT_CALL_S, CallProbe

_MAX_COPIED_ARTIFACT_BYTES = 8 << 20
_MAX_PADDING_PAGES = 64
_MIN_HEAP_PADDING_BYTES = 1_024
_MAX_HEAP_PADDING_BYTES = 66_000
_MAX_COLD_CALL_S = 10 * LONG_CALL_S  # a first call that is shorter consists mostly of warming up
_SHORT_CALL_PROBE_COUNT = 3
_SAMPLES_PER_LOOP = 3
_MIN_PROBED_CALL_S = 1e-6


class SideService:
    """One side of one pair. Its public methods are called through `MeasuredProcess.bind_method`.

    Args:
        padding_seed: Both sides get the same, so that they pad their memory alike.
        read_running_clock: A wall clock that pauses while this process is stopped.
    """

    def __init__(
        self,
        request: MeasurePairsRequest,
        context: TaskContext,
        padding_seed: float,
        read_running_clock: Callable[[], float],
    ) -> None:
        self._request = request
        self._context = context
        self._random = random.Random(padding_seed)
        self._padding: list[object] = []
        self._clocks = {TimingClock.CPU: time.process_time, TimingClock.WALL: read_running_clock}

    def load_and_probe(self) -> CallProbe:
        """Load the program, and call it to estimate its duration."""
        self._load_program()
        probe = self._probe_call()
        if probe.call_s < _MAX_COLD_CALL_S:
            probe_count = 1 if probe.call_s > LONG_CALL_S else _SHORT_CALL_PROBE_COUNT
            warm_probes = [self._probe_call() for _ in range(probe_count)]
            probe = min(warm_probes, key=lambda warm_probe: warm_probe.call_s)
        if probe.call_s < SHORT_CALL_S and not self._program.is_stateful:
            call_count = math.ceil(MIN_SAMPLE_S / max(probe.call_s, _MIN_PROBED_CALL_S))
            probe = replace(probe, call_s=self.time_loop(call_count))
        return probe

    def time_loop(self, calls_per_sample: int) -> float:
        """Return the seconds of one call, according to the engine's timer."""
        return statistics.median(self._program.time_calls(calls_per_sample, _SAMPLES_PER_LOOP))

    def time_call(self, clock: TimingClock, warms_up: bool) -> float:
        """Return the seconds of a single call."""
        read_clock = self._clocks[clock]
        if warms_up:
            self._program.call()
        self._program.reset_state()
        started_at = read_clock()
        self._program.call()
        return read_clock() - started_at

    def load_kernels(self) -> dict[str, KernelSummary]:
        """Load the program, and return the kernels that a call runs."""
        self._load_program()
        self._kernels = self._program.capture_kernels()
        return self._kernels.list_kernels()

    def time_kernel(self, key: str, call_count: int, clock: TimingClock) -> float:
        """Return the mean seconds of a call of one kernel, or 0 if this side lacks it."""
        return self._kernels.time_kernel(key, call_count, self._clocks[clock])

    def measure_build(self) -> ProcessSamples:
        """Run the build, and return this process's CPU time, including the linker's, and its peak memory."""
        assert self._request.build
        self._pad_memory()
        build_artifact(self._request.build, self._context)
        own_usage = resource.getrusage(resource.RUSAGE_SELF)
        children_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_s = sum(usage.ru_utime + usage.ru_stime for usage in (own_usage, children_usage))
        peak_bytes = own_usage.ru_maxrss * 1024
        return ProcessSamples(metrics={Metric.COMPILE_TIME: [cpu_s], Metric.PEAK_MEMORY: [peak_bytes]})

    def _load_program(self) -> None:
        assert self._request.program
        context = self._context
        artifact_path = context.blobs[blob_names.ARTIFACT]
        if os.path.getsize(artifact_path) < _MAX_COPIED_ARTIFACT_BYTES:
            # A copy is in other physical pages, which map to other cache sets.
            context.blobs[blob_names.ARTIFACT] = str(shutil.copy(artifact_path, context.scratch_directory))
        self._pad_memory()
        self._program = load_program(self._request.program, context)
        self._program.set_inputs(load_data_set(context), before_allocation=self._pad_memory)
        self._pad_memory()
        self._uses_device = not self._request.program.placement.is_cpu_only

    def _pad_memory(self) -> None:
        """Move the addresses of later allocations.

        The layout of data can change a duration by several percent, and all forks would have the same one.
        """
        page_count = self._random.randint(1, _MAX_PADDING_PAGES)
        self._padding.append(mmap.mmap(-1, mmap.PAGESIZE * page_count))
        heap_bytes = self._random.randint(_MIN_HEAP_PADDING_BYTES, _MAX_HEAP_PADDING_BYTES)
        self._padding.append(ctypes.create_string_buffer(heap_bytes))

    def _probe_call(self) -> CallProbe:
        reset_started_at = time.monotonic()
        self._program.reset_state()
        usage_before = resource.getrusage(resource.RUSAGE_THREAD)
        call_started_at = time.monotonic()
        self._program.call()
        call_s = time.monotonic() - call_started_at
        usage_after = resource.getrusage(resource.RUSAGE_THREAD)
        return CallProbe(
            call_s=call_s,
            reset_s=call_started_at - reset_started_at if self._program.is_stateful else 0.0,
            blocks=usage_after.ru_nvcsw > usage_before.ru_nvcsw,  # voluntary context switches
            uses_device=self._uses_device,
        )
