"""Pairs the base and head results of a comparison, and aggregates the pairs."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tvmci.analysis import verdicts
from tvmci.model.comparison import Change, Comparison, Verdict
from tvmci.model.result import Result
from tvmci.model.side import Side
from tvmci_worker.protocol.status import Status


@dataclass(frozen=True)
class ResultPair:
    """The two sides of one job."""

    base: Result
    head: Result

    @property
    def comparison(self) -> Comparison:
        """The stored comparison. A job that was lost or cancelled has none, and is inconclusive."""
        return self.head.comparison or Comparison(Change(Verdict.INCONCLUSIVE))

    @property
    def change(self) -> Change:
        return self.comparison.change

    @property
    def size_ratio(self) -> float | None:
        """The head's artifact size over the base's, if both were built."""
        if self.base.artifact_bytes and self.head.artifact_bytes:
            return self.head.artifact_bytes / self.base.artifact_bytes
        return None

    @property
    def dropped_kernels(self) -> list[str]:
        return verdicts.list_dropped_kernels(self.base, self.head)

    @property
    def has_error_grown(self) -> bool:
        return verdicts.has_error_grown(self.base, self.head)


@dataclass(frozen=True)
class MeanRatio:
    """The geometric mean of the latency ratios of the jobs that passed, and were timed, on both sides."""

    ratio: float | None
    included_count: int
    excluded_count: int


def pair_results(results: Iterable[Result]) -> Iterator[ResultPair]:
    """Yield each pair as soon as both of its sides have appeared in `results`."""
    unpaired: dict[int | None, Result] = {}  # by job number
    for result in results:
        peer = unpaired.pop(result.peer_number, None)
        if peer is None:
            unpaired[result.job_number] = result
        elif result.side is Side.HEAD:
            yield ResultPair(base=peer, head=result)
        else:
            yield ResultPair(base=result, head=peer)


def count_verdicts(pairs: Iterable[ResultPair]) -> dict[Verdict, int]:
    """Count the pairs by verdict, in the order of `Verdict`, leaving out zeros."""
    counts = Counter(pair.change.verdict for pair in pairs)
    return {verdict: counts[verdict] for verdict in Verdict if counts[verdict]}


def compute_mean_ratio(pairs: list[ResultPair]) -> MeanRatio:
    ratios = [
        pair.change.ratio
        for pair in pairs
        if pair.base.status is Status.PASS and pair.head.status is Status.PASS and pair.change.ratio
    ]
    return MeanRatio(
        ratio=statistics.geometric_mean(ratios) if ratios else None,
        included_count=len(ratios),
        excluded_count=len(pairs) - len(ratios),
    )
