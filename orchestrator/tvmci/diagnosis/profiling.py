"""`explain` for a job that passes: where its time goes, and which kernels make the head slower."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tvmci.analysis.ir_diff import FunctionNames, create_diffs, find_first_difference
from tvmci.analysis.kernel_timings import KernelComparison, compare_kernel_timings
from tvmci.common.units import format_ratio, format_seconds
from tvmci.diagnosis.rerunner import JobRerunner
from tvmci.diagnosis.tracing import IrComparison, compare_ir, trace_build
from tvmci.execution.job_record import CheckOutput, JobRecord
from tvmci.execution.sampling import PairSampler, SideFailedError
from tvmci.model.diagnosis import Explanation, IrDiff, KernelTiming
from tvmci_worker.protocol.pair_tasks import PairSubject
from tvmci_worker.protocol.program_tasks import ProfileRequest

_MIN_PAIR_COUNT = 3
_MAX_PAIR_COUNT = 20
_SAMPLING_BUDGET_S = 20
_MAX_LISTED_KERNELS = 30
_MAX_DIFFED_SUSPECTS = 4


async def explain_costs(rerunner: JobRerunner, record: JobRecord) -> Explanation:
    """Time each pass of the job's build and, unless it only builds, each kernel."""
    pass_times_s = await _time_passes(rerunner, record)
    longest_pass = next(iter(pass_times_s), "no pass")
    summary = f"Building takes {format_seconds(sum(pass_times_s.values()))}, and longest in {longest_pass}."
    kernels = await _time_kernels(rerunner, record.check) if record.check else []
    if kernels:
        total_s = sum(kernel.added_s for kernel in kernels)
        longest = kernels[0]
        summary += (
            f" Its kernels take {format_seconds(total_s)}, "
            f"{longest.added_s / total_s:.0%} of it in {longest.name}."
        )
    return Explanation(
        toolchains=rerunner.toolchain_names, summary=summary, kernels=kernels, pass_times_s=pass_times_s
    )


async def explain_slowdown(rerunner: JobRerunner, base: JobRecord, head: JobRecord) -> Explanation:
    """Time both sides' kernels in pairs, and diff the IR of the slower ones. Both sides must have run."""
    if base.check is None or head.check is None:
        raise ValueError("`base` and `head` must both have a check stage")
    ir = await compare_ir(rerunner, base, head)
    explanation = Explanation(toolchains=rerunner.toolchain_names, stage=ir.stage, diffs=ir.diffs)
    sampler = PairSampler(
        rerunner.context.executor, PairSubject.KERNELS, base=base.check, head=head.check, threshold=1
    )
    try:
        while _needs_more_pairs(sampler):
            await sampler.measure_pairs(_MAX_PAIR_COUNT - len(sampler.pairs), _SAMPLING_BUDGET_S)
    except SideFailedError:
        message = next((side.failure.message for side in sampler.last_outcome.sides if side.failure), "")
        return replace(explanation, summary=f"Its kernels could not be timed: {message}. {ir.summary}")

    def has_code_changed(names: FunctionNames) -> bool:
        if base.artifact_blobs == head.artifact_blobs:
            return False
        return find_first_difference(ir.base_steps, ir.head_steps, names) is not None

    pairs = [(pair.base.kernels, pair.head.kernels) for pair in sampler.pairs]
    comparisons = await asyncio.to_thread(compare_kernel_timings, pairs, has_code_changed)
    timings = [comparison.timing for comparison in comparisons]
    suspect = timings[0] if timings and timings[0].is_suspect else None
    conclusion = _describe_suspect(suspect, timings) if suspect else "No kernel is clearly slower."
    return replace(
        explanation,
        summary=f"{conclusion} {ir.summary}",
        kernel=suspect.name if suspect else None,
        kernels=timings[:_MAX_LISTED_KERNELS],
        diffs=_select_diffs(ir, comparisons),
    )


async def _time_passes(rerunner: JobRerunner, record: JobRecord) -> dict[str, float]:
    """Return the total CPU time of each pass that took any, the longest first."""
    times_s: dict[str, float] = defaultdict(float)
    for step in await trace_build(rerunner, record, record_ir=False):
        times_s[step.name] += step.duration_s
    names = sorted(times_s, key=lambda name: -times_s[name])
    return {name: times_s[name] for name in names if times_s[name]}


async def _time_kernels(rerunner: JobRerunner, check: CheckOutput) -> list[KernelTiming]:
    """Return the time of each kernel, the longest first; or an empty list if profiling fails."""
    task = check.task.with_request(ProfileRequest(program=check.program))
    outcome = await rerunner.run_task(replace(task, resources=replace(task.resources, exclusive=True)))
    profiles = outcome.response.kernels if outcome.response else []
    timings = [
        KernelTiming(name=kernel.name, call_count=kernel.call_count, head_s=kernel.call_count * kernel.call_s)
        for kernel in profiles
    ]
    return sorted(timings, key=lambda timing: -timing.added_s)


def _needs_more_pairs(sampler: PairSampler) -> bool:
    pair_count = len(sampler.pairs)
    if pair_count < _MIN_PAIR_COUNT:
        return True
    return pair_count < _MAX_PAIR_COUNT and sampler.spent_s < _SAMPLING_BUDGET_S


def _describe_suspect(suspect: KernelTiming, timings: Sequence[KernelTiming]) -> str:
    change = format_ratio((suspect.head_s or 0) / suspect.base_s) if suspect.base_s else "new"
    sentence = f"The kernel {suspect.name} is {change}, which adds {format_seconds(suspect.added_s)}"
    total_base_s = sum(timing.base_s or 0 for timing in timings)
    if total_base_s:
        sentence += f", or {suspect.added_s / total_base_s:.1%} of all the kernels' time"
    return f"{sentence}."


def _select_diffs(ir: IrComparison, comparisons: Sequence[KernelComparison]) -> list[IrDiff]:
    """Return the diffs of the first suspects, followed by one more from the module's first difference."""
    suspect_diffs = []
    for comparison in comparisons[:_MAX_DIFFED_SUSPECTS]:
        if not comparison.timing.is_suspect:
            continue
        if difference := find_first_difference(ir.base_steps, ir.head_steps, comparison.names):
            suspect_diffs.extend(create_diffs(difference))
    other_diffs = [diff for diff in ir.diffs if diff not in suspect_diffs]
    return suspect_diffs + other_diffs[:1]
