"""The `profile` task: times each kernel of a program, and identifies the kernel in which it fails."""

from __future__ import annotations

import math
import statistics
import time

from tvmci_worker.protocol.failure import TaskProgress
from tvmci_worker.protocol.program_tasks import KernelProfile, ProfileRequest, ProfileResponse
from tvmci_worker.protocol.status import Phase
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.engines.engine import KernelSet
from tvmci_worker.runner.engines.loading import load_data_set, load_program

_MIN_CALL_S = 1e-7
_MIN_SAMPLE_S = 0.000_2
_KERNEL_BUDGET_S = 0.02
_MAX_SAMPLE_COUNT = 9


def run_task(request: ProfileRequest, context: TaskContext) -> ProfileResponse:
    """Call the program once while reporting each function as progress, then time its kernels one by one."""
    context.reporter.enter_phase(Phase.RUN)
    program = load_program(request.program, context)
    program.set_inputs(load_data_set(context, request.data_set_index))
    kernels = program.capture_kernels(
        lambda name: context.reporter.report_progress(TaskProgress(kernel=name))
    )
    profiles = [
        KernelProfile(summary.name, summary.call_count, _measure_kernel(kernels, key))
        for key, summary in kernels.list_kernels().items()
    ]
    return ProfileResponse(profiles)


def _measure_kernel(kernels: KernelSet, key: str) -> float:
    """Return the median seconds of one call. A kernel that exceeds the budget is called only once."""
    first_call_s = max(kernels.time_kernel(key, 1, time.perf_counter), _MIN_CALL_S)
    calls_per_sample = math.ceil(_MIN_SAMPLE_S / first_call_s)
    sample_count = min(int(_KERNEL_BUDGET_S / first_call_s), _MAX_SAMPLE_COUNT)
    samples_s = [kernels.time_kernel(key, calls_per_sample, time.perf_counter) for _ in range(sample_count)]
    return statistics.median(samples_s or [first_call_s])
