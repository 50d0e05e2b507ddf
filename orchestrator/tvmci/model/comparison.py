"""What a comparison compares, and what it concludes about one job."""

from dataclasses import dataclass, field
from enum import StrEnum

from tvmci_worker.protocol.metrics import Metric


class Verdict(StrEnum):
    """The outcome of comparing a job's two sides, in the order in which reports list them."""

    BROKE = "broke"
    SLOWER = "slower"
    DETUNED = "detuned"  # never a `Change`'s; see `Comparison.is_detuned`
    FIXED = "fixed"
    FASTER = "faster"
    INCONCLUSIVE = "inconclusive"
    STILL_FAILING = "still_failing"
    SAME = "same"


class ComparisonKind(StrEnum):
    """What differs between the sides."""

    TOOLCHAIN = "toolchain"
    PIPELINE = "pipeline"
    TARGET = "target"


@dataclass(frozen=True, kw_only=True)
class ComparisonSpec:
    """The names of a comparison's sides, and how it judges their measurements."""

    kind: ComparisonKind
    base: str
    head: str
    threshold: float  # the relative change that is too small to matter, such as 0.015
    budget_s: float | None = None  # for timing one job; None chooses a default
    measures_builds: bool = False  # whether `BUILD_METRICS` are compared too


@dataclass(frozen=True)
class Change:
    """How one metric differs between the sides. Every ratio is head over base."""

    verdict: Verdict
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    confidence: float | None = None
    ratios: list[float] = field(default_factory=list)  # one for each fresh pair of processes


@dataclass(frozen=True)
class Comparison:
    """The verdicts on one job. `change` is about its statuses or, if both sides ran, about its latency."""

    change: Change
    has_same_code: bool = False  # the two artifacts are identical
    build_changes: dict[Metric, Change] = field(default_factory=dict)
    is_detuned: bool = False  # the head lost tuned or offloaded kernels; reports call this `tuning`

    @property
    def verdicts(self) -> list[Verdict]:
        verdicts = [self.change.verdict]
        verdicts.extend(change.verdict for change in self.build_changes.values())
        if self.is_detuned:
            verdicts.append(Verdict.DETUNED)
        return verdicts

    def get_change(self, metric: Metric) -> Change:
        """Return the change in `metric`, which is inconclusive if it was not measured."""
        if metric is Metric.LATENCY:
            return self.change
        return self.build_changes.get(metric) or Change(Verdict.INCONCLUSIVE)
