"""Decides whether one revision has a comparison's regression, by running the job on it."""

import math

from tvmci.analysis.pairs import ResultPair
from tvmci.common.text import to_single_line
from tvmci.common.units import format_ratio
from tvmci.diagnosis.guards import get_bisection_source
from tvmci.diagnosis.rerunner import JobRerunner, format_status_line
from tvmci.execution.workload_runner import FinishedJob
from tvmci.model.comparison import Verdict
from tvmci.model.diagnosis import BisectionStep, StepVerdict
from tvmci.model.result import COMPLETED_STATUSES, Result
from tvmci.model.side import BySide, Side
from tvmci.model.track import abbreviate_revision
from tvmci.planning.toolchains import get_source_at_revision
from tvmci.reports.changes import describe_detuning
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.json_codec import compute_fingerprint

_MAX_REASON_LENGTH = 500


class RevisionJudge:
    """Compares revisions with the good end. `regression` has the stored results of the good and bad ends.

    Attributes:
        is_timed: Whether the regression is a slowdown. A failure or a lost kernel needs no timing.
    """

    def __init__(
        self,
        rerunner: JobRerunner,
        regression: ResultPair,
        *,
        good_revision: str,
        bad_revision: str,
        budget_s: float | None,
    ) -> None:
        self._rerunner = rerunner
        self._regression = regression
        self._good_revision = good_revision
        self._bad_revision = bad_revision
        self._budget_s = budget_s
        self._steps_by_code: dict[str, BisectionStep] = {}  # by `_compute_code_fingerprint`
        self.is_timed = regression.change.verdict is Verdict.SLOWER and not regression.dropped_kernels

    async def remember_ends(self) -> None:
        """Let a revision with the artifact and runtime of one of the ends take that end's verdict untimed.

        If both ends have the same, the cause lies elsewhere, and every revision has to be timed.
        """
        good_code = await _compute_code_fingerprint(self._rerunner, Side.BASE, self._regression.base)
        bad_code = await _compute_code_fingerprint(self._rerunner, Side.HEAD, self._regression.head)
        if good_code != bad_code:
            self._steps_by_code[good_code] = BisectionStep(self._good_revision, StepVerdict.GOOD, "")
            self._steps_by_code[bad_code] = BisectionStep(self._bad_revision, StepVerdict.BAD, "")

    async def judge_revision(self, revision: str) -> BisectionStep:
        """Install `revision`, and run the job on it and on the good end."""
        rerunner = self._with_head_at(revision)
        try:
            await rerunner.install_toolchains()
        except (InfrastructureError, UsageError) as error:
            reason = f"it does not install: {to_single_line(str(error), _MAX_REASON_LENGTH)}"
            return BisectionStep(revision, StepVerdict.SKIPPED, reason)

        pair = _get_result_pair(await rerunner.run_jobs())
        status_line = format_status_line(pair.head, _MAX_REASON_LENGTH)
        if pair.base.status not in COMPLETED_STATUSES:
            return BisectionStep(revision, StepVerdict.SKIPPED, f"this time GOOD is {pair.base.status}")
        if pair.head.status not in COMPLETED_STATUSES:
            bad_result = self._regression.head
            is_same_failure = pair.head.status is bad_result.status and pair.head.phase == bad_result.phase
            return BisectionStep(
                revision, StepVerdict.BAD if is_same_failure else StepVerdict.SKIPPED, status_line
            )
        if self._regression.dropped_kernels and pair.dropped_kernels:
            return BisectionStep(revision, StepVerdict.BAD, describe_detuning(pair))
        if not self.is_timed:
            return BisectionStep(revision, StepVerdict.GOOD, status_line)
        return await self._judge_by_latency(revision, rerunner, pair.head)

    def _with_head_at(self, revision: str) -> JobRerunner:
        if revision == self._bad_revision:
            return self._rerunner
        sources = self._rerunner.sources
        head_source = get_source_at_revision(get_bisection_source(sources), revision)
        return self._rerunner.with_sources(base=sources[Side.BASE], head=head_source)

    async def _judge_by_latency(self, revision: str, rerunner: JobRerunner, result: Result) -> BisectionStep:
        code = await _compute_code_fingerprint(rerunner, Side.HEAD, result)
        if equivalent := self._steps_by_code.get(code):
            reason = f"its code and runtime are those of {abbreviate_revision(equivalent.revision)}"
            return BisectionStep(revision, equivalent.verdict, reason)
        step = await self._time_revision(revision, rerunner)
        if self._steps_by_code and step.verdict is not StepVerdict.SKIPPED:
            self._steps_by_code[code] = step
        return step

    async def _time_revision(self, revision: str, rerunner: JobRerunner) -> BisectionStep:
        """A revision is bad if its ratio to the good end exceeds the geometric midpoint between the ends."""
        midpoint = math.sqrt(self._regression.change.ratio or 1)
        finished = await rerunner.run_jobs(threshold=1 - 1 / midpoint, budget_s=self._budget_s)
        change = _get_result_pair(finished).change
        low, high = change.interval or (0, math.inf)
        reason = f"{format_ratio(change.ratio)} against GOOD" if change.ratio else "it could not be timed"
        if change.verdict is Verdict.SLOWER or low > midpoint:
            return BisectionStep(revision, StepVerdict.BAD, reason)
        if change.verdict in (Verdict.SAME, Verdict.FASTER) or high < midpoint:
            return BisectionStep(revision, StepVerdict.GOOD, reason)
        return BisectionStep(revision, StepVerdict.SKIPPED, f"{reason}, which is inconclusive")


def _get_result_pair(finished: BySide[FinishedJob]) -> ResultPair:
    return ResultPair(finished[Side.BASE].result, finished.head.result)


async def _compute_code_fingerprint(rerunner: JobRerunner, side: Side, result: Result) -> str:
    """Return a value that is equal for revisions whose latency must be equal."""
    toolchains = await rerunner.install_toolchains()
    inspection = await rerunner.context.executor.inspect_toolchain(toolchains[side])
    return compute_fingerprint(result.artifact, inspection.runtime_digest, toolchains[side].env)
