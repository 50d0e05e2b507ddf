"""Compares the two sides of a workload job, and measures only what can differ between them."""

import contextlib
import statistics
from dataclasses import dataclass, replace

from tvmci.analysis.verdicts import (
    combine_changes,
    get_status_verdict,
    list_dropped_kernels,
    needs_confirmation,
)
from tvmci.execution.executor import Executor
from tvmci.execution.job_record import CheckOutput, JobRecord, MeasureOutput
from tvmci.execution.result_assembly import assemble_result, get_status
from tvmci.execution.sampling import (
    DecisionRule,
    PairSampler,
    SamplingBudget,
    SideFailedError,
    sample_until_decided,
)
from tvmci.execution.stages import measure_job
from tvmci.model.comparison import Change, Comparison, ComparisonSpec, Verdict
from tvmci.model.result import Latency
from tvmci.model.side import BySide
from tvmci_worker.protocol.metrics import BUILD_METRICS, Metric
from tvmci_worker.protocol.pair_tasks import BASE_INDEX, HEAD_INDEX, PairSubject
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import TaskOutcome

DEFAULT_BUDGET = SamplingBudget(duration_s=15, min_pair_count=30, extension_factor=3)
SAME_CODE_BUDGET = SamplingBudget(duration_s=8, min_pair_count=15, extension_factor=3)

_SAME_CODE_ROUND_LIMIT_DIVISOR = 2
_IDENTICAL = Change(Verdict.SAME, ratio=1.0, interval=(1.0, 1.0), confidence=1.0)


def count_measurements(spec: ComparisonSpec, workload_pair_count: int) -> int:
    """Return how many measurements share the risk of a run with `workload_pair_count` compared workloads."""
    metric_count = 1 + len(BUILD_METRICS) if spec.measures_builds else 1
    return workload_pair_count * metric_count


@dataclass(frozen=True)
class _Measured[T]:
    """What a paired measurement found, and the two records with its stages added."""

    value: T
    base: JobRecord
    head: JobRecord


@dataclass(frozen=True, kw_only=True)
class Comparator:
    """Gives a verdict on each pair of checked jobs of one run.

    Attributes:
        budget_s: If set, a plain time limit that replaces the default budgets.
        has_same_runtime: Whether an artifact finds the same libraries and environment on both sides.
    """

    executor: Executor
    rule: DecisionRule
    budget_s: float | None = None
    measures_builds: bool = False
    has_same_runtime: bool = False

    async def compare_jobs(self, base: JobRecord, head: JobRecord) -> BySide[JobRecord]:
        """Measure `base` against `head`. Return both with their measurements, and the head's `comparison`.

        A side can still fail while it is measured, and then the statuses decide the verdict.
        """
        has_same_code = bool(base.artifact_blobs) and base.artifact_blobs == head.artifact_blobs
        latency = await self._compare_latency(base, head, has_same_code)
        builds = await self._compare_builds(latency.base, latency.head)
        base = builds.base
        head = builds.head
        if verdict := _get_status_verdict(base, head):
            comparison = Comparison(Change(verdict), has_same_code)
        else:
            comparison = Comparison(
                change=latency.value,
                has_same_code=has_same_code,
                build_changes=builds.value,
                is_detuned=_is_detuned(base, head),
            )
        return BySide(base=base, head=replace(head, comparison=comparison))

    async def _compare_latency(
        self, base: JobRecord, head: JobRecord, has_same_code: bool
    ) -> _Measured[Change]:
        base_check = base.successful_check
        head_check = head.successful_check
        if not (base_check and head_check and base.job.settings.should_measure):
            return _Measured(Change(Verdict.SAME), base, head)
        sampler = PairSampler(
            self.executor,
            PairSubject.RUN,
            base=base_check,
            head=head_check,
            threshold=self.rule.threshold,
            round_limit_divisor=_SAME_CODE_ROUND_LIMIT_DIVISOR if has_same_code else 1,
        )
        if has_same_code and self.has_same_runtime and _run_only_the_artifact(base_check, head_check):
            with contextlib.suppress(SideFailedError):
                await sampler.measure_pairs(1, budget_s=0)  # only so that the results have a latency
            change = _IDENTICAL
        else:
            budget = self._get_budget(SAME_CODE_BUDGET if has_same_code else DEFAULT_BUDGET)
            uses_board = bool(base_check.task.board or head_check.task.board)
            change = await self._sample_latency(sampler, budget, uses_board=uses_board)

        outcome = sampler.last_outcome
        if outcome.is_failure_shared and outcome.head.status is Status.CRASH:
            # The crash ended both sides at once. Measuring each by itself shows which of them causes it.
            return _Measured(
                change, await measure_job(self.executor, base), await measure_job(self.executor, head)
            )
        return _Measured(
            change,
            await self._add_paired_latency(base, sampler, BASE_INDEX),
            await self._add_paired_latency(head, sampler, HEAD_INDEX),
        )

    async def _sample_latency(
        self, sampler: PairSampler, budget: SamplingBudget, *, uses_board: bool
    ) -> Change:
        """Sample until there is a verdict. Confirm a change so small that the sandboxes could cause it."""
        changes = await sample_until_decided(sampler, [Metric.LATENCY], self.rule, budget)
        change = changes[Metric.LATENCY]
        if uses_board or not sampler.pairs:
            return change
        base_s = statistics.median(sampler.pairs[0].base.metrics[Metric.LATENCY])
        if not needs_confirmation(change, base_s):
            return change
        confirmations = await sample_until_decided(
            sampler, [Metric.LATENCY], self.rule, budget, confirmed_pair_count=len(sampler.pairs)
        )
        return combine_changes(change, confirmations[Metric.LATENCY])

    async def _add_paired_latency(
        self, record: JobRecord, sampler: PairSampler, side_index: int
    ) -> JobRecord:
        """Add one side's share of `sampler`'s work to its `record`."""
        outcomes = sampler.last_outcome.sides
        outcome = replace(outcomes[side_index], phases_s={Phase.MEASURE: sampler.spent_s}, peak_bytes=0)
        if outcome.failure:
            return _add_measurement(record, MeasureOutput(outcome))
        if any(side_outcome.failure for side_outcome in outcomes):
            # The other side failed, and this one may have been one call away from the same failure.
            return await measure_job(self.executor, _add_measurement(record, MeasureOutput(outcome)))
        return _add_measurement(record, MeasureOutput(outcome, _get_paired_latency(sampler, side_index)))

    async def _compare_builds(self, base: JobRecord, head: JobRecord) -> _Measured[dict[Metric, Change]]:
        if not (self.measures_builds and base.build and head.build) or _get_status_verdict(base, head):
            return _Measured({}, base, head)
        sampler = PairSampler(
            self.executor,
            PairSubject.BUILD,
            base=base.build.task,
            head=head.build.task,
            threshold=self.rule.threshold,
        )
        changes = await sample_until_decided(
            sampler, BUILD_METRICS, self.rule, self._get_budget(DEFAULT_BUDGET)
        )
        return _Measured(
            changes,
            _add_build_failure(base, sampler.last_outcome.base),
            _add_build_failure(head, sampler.last_outcome.head),
        )

    def _get_budget(self, default: SamplingBudget) -> SamplingBudget:
        return SamplingBudget(duration_s=self.budget_s, min_pair_count=1) if self.budget_s else default


def _get_status_verdict(base: JobRecord, head: JobRecord) -> Verdict | None:
    return get_status_verdict(get_status(base), get_status(head))


def _is_detuned(base: JobRecord, head: JobRecord) -> bool:
    """Return whether the head has lost tuned or offloaded kernels."""
    base_result = assemble_result(base, run_id=0, attempt_count=0)
    head_result = assemble_result(head, run_id=0, attempt_count=0)
    return bool(list_dropped_kernels(base_result, head_result))


def _run_only_the_artifact(base: CheckOutput, head: CheckOutput) -> bool:
    """Return whether both sides run on the same kind of machine, and neither loads the user's Python."""
    programs = (base.program, head.program)
    loads_python = any(
        program.registers_functions or program.pipeline.imports is not None for program in programs
    )
    return base.task.board == head.task.board and not loads_python


def _get_paired_latency(sampler: PairSampler, side_index: int) -> Latency | None:
    """Return one side's latency, with each pair's median as a sample."""
    if sampler.last_success is None:
        return None
    processes = (pair.base if side_index == BASE_INDEX else pair.head for pair in sampler.pairs)
    samples_s = [statistics.median(process.metrics[Metric.LATENCY]) for process in processes]
    metadata = sampler.last_success.sides[side_index].get_response().metadata
    return Latency(samples_s, metadata.to_json() if metadata else {})


def _add_measurement(record: JobRecord, measurement: MeasureOutput) -> JobRecord:
    return replace(record, measurements=(*record.measurements, measurement))


def _add_build_failure(record: JobRecord, outcome: TaskOutcome[object]) -> JobRecord:
    """If a measured build failed, add that to `record` as a failure of the compile phase."""
    if outcome.failure is None:
        return record
    failure = replace(outcome.failure, phase=Phase.COMPILE)
    return _add_measurement(record, MeasureOutput(replace(outcome, failure=failure, phases_s={})))
