"""The rules of a comparison that need no interval: statuses, confirmation, lost tuning and error growth."""

from tvmci.analysis.intervals import estimate_ratio
from tvmci.model.comparison import Change, Verdict
from tvmci.model.result import COMPLETED_STATUSES, NOT_RUN_STATUSES, SUCCESS_STATUSES, Result
from tvmci_worker.protocol.status import Status

# What the memory layout of a sandbox, which all its forks share, can add to one call.
_MAX_LAYOUT_EFFECT_S = 150e-9
_MAX_LAYOUT_EFFECT_FRACTION = 0.15
_FLOAT32_ROUNDING_ERROR = 1e-6


def get_status_verdict(base: Status, head: Status) -> Verdict | None:
    """Return the verdict that two statuses decide, or None if both sides completed and timing decides."""
    if base in NOT_RUN_STATUSES or head in NOT_RUN_STATUSES:
        return Verdict.INCONCLUSIVE
    if head not in COMPLETED_STATUSES:
        return Verdict.BROKE if base in COMPLETED_STATUSES else Verdict.STILL_FAILING
    if base not in COMPLETED_STATUSES:
        return Verdict.FIXED if head in SUCCESS_STATUSES else Verdict.INCONCLUSIVE
    return None


def needs_confirmation(change: Change, base_s: float) -> bool:
    """Return whether `change` to a call of `base_s` is small enough to come from the sandboxes' layout."""
    if change.verdict not in (Verdict.SLOWER, Verdict.FASTER):
        return False
    fraction = abs((change.ratio or 1) - 1)
    return fraction < _MAX_LAYOUT_EFFECT_FRACTION and fraction * base_s < _MAX_LAYOUT_EFFECT_S


def combine_changes(first: Change, second: Change) -> Change:
    """Combine two samplings of one job. The verdict needs both to agree, and the interval spans both."""
    ratios = first.ratios + second.ratios
    bounds = [*(first.interval or first.ratios), *(second.interval or second.ratios)]
    return Change(
        first.verdict if first.verdict is second.verdict else Verdict.INCONCLUSIVE,
        ratio=estimate_ratio(ratios),
        interval=(min(bounds), max(bounds)),
        confidence=first.confidence,
        ratios=ratios,
    )


def list_dropped_kernels(base: Result, head: Result) -> list[str]:
    """Return the kernels that the base tuned or offloaded and the head does not, ignoring renames."""
    if not base.kernels or base.status not in COMPLETED_STATUSES or head.status not in COMPLETED_STATUSES:
        return []
    dropped = _get_kernels(base, "tuned") & _get_kernels(head, "untuned")
    dropped |= _get_removed_kernels(base, head, "offloaded")
    is_fully_tuned = head.kernels.get("untuned") == []  # then fewer tuned kernels mean fusion or offloading
    if not is_fully_tuned:
        dropped |= _get_removed_kernels(base, head, "tuned")
    return sorted(dropped)


def has_error_grown(base: Result, head: Result) -> bool:
    """Return whether `head` still passes, but with a much larger error than `base`."""
    if base.status not in COMPLETED_STATUSES or head.status is not Status.PASS:
        return False
    return is_error_growth(base.max_rel_error or 0, head.max_rel_error or 0)


def is_error_growth(before: float, after: float) -> bool:
    """Return whether a relative error more than doubled beyond float32's rounding, or grew a hundredfold."""
    if after <= 2 * before:
        return False
    return after > _FLOAT32_ROUNDING_ERROR or (before > 0 and after > 100 * before)


def _get_kernels(result: Result, category: str) -> set[str]:
    return set(result.kernels.get(category, ()))


def _get_removed_kernels(base: Result, head: Result, category: str) -> set[str]:
    """Return the kernels that left `category`, if it shrank. If it did not, they were only renamed."""
    before = _get_kernels(base, category)
    after = _get_kernels(head, category)
    return before - after if len(after) < len(before) else set()
