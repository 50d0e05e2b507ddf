"""Paired sampling: measures pairs of fresh processes until the intervals decide or the budget is spent.

`sample_until_decided` is the stopping rule, and `PairSampler` runs the tasks that supply its pairs.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tvmci.analysis.intervals import decide_verdict, estimate_change, estimate_ratio, get_next_pair_count
from tvmci.execution.executor import Executor
from tvmci.execution.job_record import CheckOutput
from tvmci.model.comparison import Change, Verdict
from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.build_tasks import BuildRequest, BuildResponse
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.pair_tasks import (
    BASE_INDEX,
    HEAD_INDEX,
    MeasurePairsRequest,
    MeasurePairsResponse,
    PairOptions,
    PairOutcome,
    PairSubject,
    PairTask,
    ProcessSamples,
)
from tvmci_worker.protocol.resources import Limits, ResourceRequest
from tvmci_worker.protocol.status import Phase
from tvmci_worker.protocol.task import Task

# What one side repeats in each pair: the program that was checked, or a build.
type SampledWork = CheckOutput | Task[BuildResponse]

_MAX_BATCH_S = 2  # a batch holds its lease throughout, and other tasks wait for it
_SPREAD_PER_THRESHOLD = 1 / 5  # a pair ends once its own ratio is this much more precise than the threshold
# A side enforces the job's limits on each measured process. The task's limits cover both sides, several
# calls, and the process that starts and stops the measured one.
_TASK_TIMEOUT_FACTOR = 6
_TASK_TIMEOUT_MARGIN_S = 60
_SUPERVISOR_MEMORY_BYTES = 512 << 20


class SideFailedError(Exception):
    """The base's or the head's process failed, so a batch has no pairs."""


@dataclass(frozen=True)
class SamplingBudget:
    """Sampling may stop undecided once it has used both `duration_s` and `min_pair_count`.

    `duration_s` is multiplied by `extension_factor` while an estimate lies beyond the threshold.
    """

    duration_s: float
    min_pair_count: int
    extension_factor: int = 1


@dataclass(frozen=True)
class DecisionRule:
    """The relative change that matters, and the number of measurements that share the run's risk."""

    threshold: float
    measurement_count: int


@dataclass(frozen=True)
class SamplePair:
    """The samples of one fresh process for each side."""

    base: ProcessSamples
    head: ProcessSamples

    def compute_ratio(self, metric: Metric) -> float:
        """Return head over base, as estimated from the pair's rounds."""
        rounds = zip(self.base.metrics[metric], self.head.metrics[metric], strict=True)
        ratios = [head_value / base_value for base_value, head_value in rounds]
        return ratios[0] if len(ratios) == 1 else estimate_ratio(ratios)


@dataclass(frozen=True)
class PairBatch:
    """The pairs that were measured on one lease, and how long that took."""

    pairs: list[SamplePair]
    duration_s: float


class PairSource(Protocol):
    """Supplies pairs to the stopping rule."""

    async def measure_pairs(
        self, max_pair_count: int, budget_s: float, *, restart_sandboxes: bool = False
    ) -> PairBatch:
        """Measure between 1 and `max_pair_count` pairs, starting none after `budget_s`.

        Raises `SideFailedError` if the base's or the head's process fails.
        """


async def sample_until_decided(
    source: PairSource,
    metrics: Sequence[Metric],
    rule: DecisionRule,
    budget: SamplingBudget,
    *,
    confirmed_pair_count: int = 0,
) -> dict[Metric, Change]:
    """Take pairs from `source` until each of `metrics` has a verdict or `budget` is spent.

    A metric that has a verdict takes no later pairs into account. If a side fails, all are inconclusive.

    To confirm an earlier sampling, pass its number of pairs as `confirmed_pair_count`. Every batch then
    restarts the sandboxes. That is slow, so batches ask for at least what remains of that number.
    """
    ratios: dict[Metric, list[float]] = {metric: [] for metric in metrics}
    undecided = dict(ratios)
    pair_count = 0
    spent_s = 0.0
    while undecided:
        allowed_s = budget.duration_s
        if any(_is_beyond_threshold(values, rule.threshold) for values in undecided.values()):
            allowed_s *= budget.extension_factor
        if spent_s >= allowed_s and pair_count >= budget.min_pair_count:
            break
        batch_size = max(
            get_next_pair_count(values, rule.threshold, rule.measurement_count)
            for values in undecided.values()
        )
        batch_size = max(batch_size, confirmed_pair_count - pair_count)
        try:
            batch = await source.measure_pairs(
                batch_size, allowed_s - spent_s, restart_sandboxes=confirmed_pair_count > 0
            )
        except SideFailedError:
            return dict.fromkeys(metrics, Change(Verdict.INCONCLUSIVE))
        pair_count += len(batch.pairs)
        spent_s += batch.duration_s
        for metric, values in list(undecided.items()):
            values.extend(pair.compute_ratio(metric) for pair in batch.pairs)
            if decide_verdict(values, rule.threshold, rule.measurement_count) is not Verdict.INCONCLUSIVE:
                del undecided[metric]
    return {
        metric: estimate_change(values, rule.threshold, rule.measurement_count)
        for metric, values in ratios.items()
    }


class PairSampler:
    """A `PairSource` that runs `measure_pairs` tasks, all on the worker that ran the first.

    Attributes:
        pairs: Every pair that has been measured.
        spent_s: The total duration of the successful batches.
        last_success: The outcome of the last batch that had pairs.
    """

    def __init__(
        self,
        executor: Executor,
        subject: PairSubject,
        *,
        base: SampledWork,
        head: SampledWork,
        threshold: float,
        round_limit_divisor: int = 1,
    ) -> None:
        self._executor = executor
        self._subject = subject
        self._base = base
        self._head = head
        self._threshold = threshold
        self._round_limit_divisor = round_limit_divisor
        self._last_outcome: PairOutcome | None = None
        self.pairs: list[SamplePair] = []
        self.spent_s = 0.0
        self.last_success: PairOutcome | None = None

    @property
    def last_outcome(self) -> PairOutcome:
        """The outcome of the last batch. Raises `RuntimeError` before the first."""
        if self._last_outcome is None:
            raise RuntimeError("no batch of pairs has been measured")
        return self._last_outcome

    async def measure_pairs(
        self, max_pair_count: int, budget_s: float, *, restart_sandboxes: bool = False
    ) -> PairBatch:
        """Measure between 1 and `max_pair_count` pairs, starting none after `budget_s`.

        Raises `SideFailedError` if the base's or the head's process fails; `last_outcome` has the details.
        """
        options = PairOptions(
            subject=self._subject,
            max_pair_count=max_pair_count,
            budget_s=min(budget_s, _MAX_BATCH_S),
            seed=random.getrandbits(32),
            max_ratio_spread=self._threshold * _SPREAD_PER_THRESHOLD,
            round_limit_divisor=self._round_limit_divisor,
        )
        resources = self._get_shared_resources()
        task = PairTask(
            base=_create_side_task(self._base, BASE_INDEX, options, resources, restart_sandboxes),
            head=_create_side_task(self._head, HEAD_INDEX, options, resources, restart_sandboxes),
        )
        outcome = await self._executor.run_pair(task)
        self._last_outcome = outcome
        base_response = outcome.base.response
        head_response = outcome.head.response
        if not (base_response and base_response.pairs and head_response and head_response.pairs):
            raise SideFailedError
        pairs = list(map(SamplePair, base_response.pairs, head_response.pairs, strict=False))
        duration_s = outcome.base.phases_s[Phase.MEASURE]
        self.pairs.extend(pairs)
        self.spent_s += duration_s
        self.last_success = outcome
        return PairBatch(pairs, duration_s)

    def _get_shared_resources(self) -> ResourceRequest:
        """Request an exclusive lease on a worker that can run both sides."""
        base = _get_task(self._base).resources
        head = _get_task(self._head).resources
        return replace(
            head,
            exclusive=True,
            arch=head.arch or base.arch,
            cpu_features=sorted({*base.cpu_features, *head.cpu_features}),
            cpu_model=head.cpu_model or base.cpu_model,
            devices=base.devices | head.devices,
            worker=self._last_outcome.base.worker if self._last_outcome else None,
        )


def _is_beyond_threshold(ratios: Sequence[float], threshold: float) -> bool:
    return bool(ratios) and abs(estimate_ratio(ratios) - 1) > threshold


def _get_task(work: SampledWork) -> Task[object]:
    return work.task if isinstance(work, CheckOutput) else work


def _create_side_task(
    work: SampledWork,
    side_index: int,
    options: PairOptions,
    resources: ResourceRequest,
    restart_sandbox: bool,
) -> Task[MeasurePairsResponse]:
    task = _get_task(work)
    job_limits = task.limits
    request = MeasurePairsRequest(options=options, side_index=side_index, job_timeout_s=job_limits.timeout_s)
    if isinstance(work, CheckOutput):
        request = replace(request, program=work.program, run_s=work.run_s)
    else:
        request = replace(request, build=work.get_request(BuildRequest))
    limits = Limits(
        timeout_s=_TASK_TIMEOUT_FACTOR * job_limits.timeout_s + _TASK_TIMEOUT_MARGIN_S,
        memory_bytes=job_limits.memory_bytes + _SUPERVISOR_MEMORY_BYTES,
    )
    return replace(
        task.with_request(request),
        blobs={name: digest for name, digest in task.blobs.items() if name != blob_names.EXPECTED},
        limits=limits,
        resources=resources,
        restart_sandbox=restart_sandbox,
    )
