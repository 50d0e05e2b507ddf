"""Summarizes a run's results: counts, failures grouped by cause, stopped tests, and the exit code."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from tvmci.analysis.causes import describe_status
from tvmci.common.errors import ExitCode
from tvmci.model.job import is_collector_id
from tvmci.model.result import NOT_RUN_STATUSES, SUCCESS_STATUSES, FailureReason, Result
from tvmci.model.side import Side
from tvmci_worker.protocol.status import Status

# What did not run, then what died, then what gave a wrong answer. Other statuses come last.
_SEVERITY_TIERS = (
    NOT_RUN_STATUSES,
    (Status.CRASH, Status.TIMEOUT, Status.OUT_OF_MEMORY, Status.INVALID),
    (Status.FAIL, Status.MISMATCH, Status.ERROR),
)
_CAUSE_PLACEHOLDER = "_"  # what a cause has where the message has a name or a number


@dataclass(frozen=True)
class FailureGroup:
    """The failures that share a status, a phase and a cause."""

    results: list[Result]

    @property
    def title(self) -> str:
        """The status and the cause. If the messages are all equal, they fill in the cause's placeholders."""
        first = self.results[0]
        text = str(first.cause)
        if _CAUSE_PLACEHOLDER in text and all(result.message == first.message for result in self.results):
            text = first.message
        return f"{describe_status(first)}: {text}"


@dataclass(frozen=True)
class StoppedTests:
    """The node ids of the tests that an earlier run had, and that no longer run."""

    newly_skipped: list[str]
    gone: list[str]


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """What every report says about a run."""

    results: list[Result]
    status_counts: dict[Status, int]
    failure_groups: list[FailureGroup]  # of the unexpected failures, the most severe first
    known_failure_count: int
    unexpected_passes: list[Result]
    exit_code: ExitCode
    newly_skipped: list[Result]
    gone: list[Result]  # the baseline run's results

    @property
    def flaky(self) -> list[Result]:
        return [
            result
            for result in self.results
            if result.status is Status.FLAKY and result.side is not Side.BASE
        ]


def summarize_results(results: Iterable[Result], baseline_results: Iterable[Result] = ()) -> RunSummary:
    """Summarize `results`. Tests that ran in `baseline_results` are expected to run here too."""
    results = list(results)
    tests = {result.workload: result for result in results if result.is_test}
    baseline_tests = {result.workload: result for result in baseline_results if result.is_test}
    stopped_tests = find_stopped_tests(
        {node_id: result.status for node_id, result in baseline_tests.items()},
        {node_id: result.status for node_id, result in tests.items()},
    )
    counts = Counter(result.status for result in results)
    return RunSummary(
        results=results,
        status_counts={status: counts[status] for status in Status if counts[status]},
        failure_groups=_group_failures(results),
        known_failure_count=sum(result.status is result.known_status for result in results),
        unexpected_passes=[result for result in results if _is_unexpected_pass(result)],
        exit_code=_get_exit_code(results, counts),
        newly_skipped=[tests[node_id] for node_id in stopped_tests.newly_skipped],
        gone=[baseline_tests[node_id] for node_id in stopped_tests.gone],
    )


def find_stopped_tests(statuses_before: Mapping[str, str], statuses_now: Mapping[str, str]) -> StoppedTests:
    """Compare each test's status, by node id, in an earlier run and in this one."""
    stopped_tests = StoppedTests(newly_skipped=[], gone=[])
    for node_id, status_before in statuses_before.items():
        if node_id not in statuses_now:
            if not is_collector_id(node_id):
                stopped_tests.gone.append(node_id)
        elif statuses_now[node_id] == Status.SKIPPED:
            did_run = status_before != Status.SKIPPED and status_before not in NOT_RUN_STATUSES
            if did_run:
                stopped_tests.newly_skipped.append(node_id)
    return stopped_tests


def _is_unexpected_pass(result: Result) -> bool:
    return bool(result.known_status) and result.status in SUCCESS_STATUSES and result.side is not Side.BASE


def _group_failures(results: list[Result]) -> list[FailureGroup]:
    """Group the unexpected failures. Within a tier of severity, the largest group comes first."""
    results_by_cause: dict[Hashable, list[Result]] = defaultdict(list)
    for result in results:
        is_unexpected_failure = result.status not in SUCCESS_STATUSES and result.is_finding
        if is_unexpected_failure or result.status in NOT_RUN_STATUSES:
            results_by_cause[result.status, result.phase, result.cause].append(result)
    groups = [FailureGroup(members) for members in results_by_cause.values()]
    return sorted(
        groups, key=lambda group: (_get_severity_tier(group.results[0].status), -len(group.results))
    )


def _get_severity_tier(status: Status) -> int:
    for tier, statuses in enumerate(_SEVERITY_TIERS):
        if status in statuses:
            return tier
    return len(_SEVERITY_TIERS)


def _get_exit_code(results: list[Result], counts: Counter[Status]) -> ExitCode:
    was_interrupted = any(
        result.status is Status.CANCELLED and result.reason is not FailureReason.MAXFAIL_REACHED
        for result in results
    )
    if was_interrupted:
        return ExitCode.INTERRUPTED
    if counts[Status.UNSCHEDULABLE] or counts[Status.LOST]:
        return ExitCode.INFRASTRUCTURE
    if counts[Status.CANCELLED] or any(result.is_finding for result in results):
        return ExitCode.FINDINGS
    return ExitCode.SUCCESS
