"""Compares two sides' kernels, timed in process pairs, to find those that account for a slowdown."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvmci.analysis.intervals import estimate_change, estimate_ratio
from tvmci.analysis.ir_diff import FunctionNames
from tvmci.model.comparison import Verdict
from tvmci.model.diagnosis import KernelTiming
from tvmci_worker.protocol.pair_tasks import KernelSamples

_THRESHOLD = 0.02
_MIN_SLOWER_FRACTION = 0.75  # of the pairs, for a kernel whose code or call count has changed
_MIN_ROUND_S = 1e-9  # keeps a ratio finite


# One process's kernels, by a key that both sides share even where the names differ.
type KernelsByKey = Mapping[str, KernelSamples]


@dataclass(frozen=True)
class KernelComparison:
    timing: KernelTiming
    names: FunctionNames


def compare_kernel_timings(
    pairs: Sequence[tuple[KernelsByKey, KernelsByKey]],
    has_code_changed: Callable[[FunctionNames], bool],
) -> list[KernelComparison]:
    """Compare each kernel of the (base, head) `pairs`. Suspects come first, then the largest differences."""
    first_base, first_head = pairs[0]
    keys = list(dict.fromkeys([*first_head, *first_base]))
    comparisons = []
    for key in keys:
        base_samples = [base[key] for base, _ in pairs if key in base]
        head_samples = [head[key] for _, head in pairs if key in head]
        comparisons.append(_compare_kernel(base_samples, head_samples, len(keys), has_code_changed))
    return sorted(comparisons, key=_get_sort_key)


def _compare_kernel(
    base_samples: list[KernelSamples],
    head_samples: list[KernelSamples],
    kernel_count: int,
    has_code_changed: Callable[[FunctionNames], bool],
) -> KernelComparison:
    names = FunctionNames(
        base=base_samples[0].name if base_samples else None,
        head=head_samples[0].name if head_samples else None,
    )
    base_s = _estimate_total_s(base_samples)
    head_s = _estimate_total_s(head_samples)
    interval = None
    is_suspect = not base_samples  # a new kernel
    if base_s and head_s:
        ratios = list(map(_compute_pair_ratio, base_samples, head_samples, strict=False))
        change = estimate_change(ratios, _THRESHOLD, kernel_count)
        head_s = base_s * estimate_ratio(ratios)  # the paired ratio is steadier than the head's own time
        interval = change.interval
        if head_s > base_s * (1 + _THRESHOLD):
            is_mostly_slower = sum(ratio > 1 for ratio in ratios) >= _MIN_SLOWER_FRACTION * len(ratios)
            has_more_calls = head_samples[0].call_count > base_samples[0].call_count
            is_suspect = change.verdict is Verdict.SLOWER or (
                is_mostly_slower and (has_more_calls or has_code_changed(names))
            )
    newest = (head_samples or base_samples)[0]
    timing = KernelTiming(
        name=newest.name,
        call_count=newest.call_count,
        head_s=head_s,
        base_s=base_s,
        interval=interval,
        is_suspect=is_suspect,
    )
    return KernelComparison(timing, names)


def _estimate_total_s(samples: list[KernelSamples]) -> float | None:
    """Return the time of all the kernel's calls in one call of the workload."""
    if not samples:
        return None
    call_s = statistics.median(statistics.median(process.samples_s) for process in samples)
    return samples[0].call_count * call_s


def _compute_pair_ratio(base: KernelSamples, head: KernelSamples) -> float:
    round_ratios = [
        max(head_s, _MIN_ROUND_S) / max(base_s, _MIN_ROUND_S)
        for base_s, head_s in zip(base.samples_s, head.samples_s, strict=True)
    ]
    return estimate_ratio(round_ratios) * head.call_count / base.call_count


def _get_sort_key(comparison: KernelComparison) -> tuple[bool, float]:
    timing = comparison.timing
    return not timing.is_suspect, -abs(timing.added_s)
