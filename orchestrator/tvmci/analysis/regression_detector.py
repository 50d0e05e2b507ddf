"""One night's analysis: which comparisons to request, and which alerts their results raise and close.

docs/nightly.md describes the steps. This module does no I/O of its own: it runs jobs through a callback.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from tvmci.analysis.alert_candidates import (
    ALERT_KINDS_BY_METRIC,
    Candidates,
    Evidence,
    find_correctness_candidates,
    find_metric_candidates,
    get_alert_metric,
    get_standalone_status,
)
from tvmci.analysis.alert_closing import close_resolved_findings, is_resolved_by_comparison
from tvmci.analysis.alert_set import AlertSet
from tvmci.analysis.build_selection import select_builds
from tvmci.analysis.causes import describe_failure
from tvmci.analysis.missing_jobs import is_result_missing, update_missing_jobs
from tvmci.analysis.night_context import (
    BASELINE_NIGHT_COUNT,
    BUILD_THRESHOLD,
    ComparisonPurpose,
    ComparisonRequest,
    ComparisonRunner,
    NightContext,
)
from tvmci.analysis.pairs import ResultPair
from tvmci.model.alert import AlertGroup, AlertKind, AlertMark, Finding
from tvmci.model.comparison import Verdict
from tvmci.model.job import JobKey
from tvmci.model.result import COMPLETED_STATUSES, NOT_RUN_STATUSES, Result
from tvmci.model.track import TrackedJob
from tvmci_worker.protocol.metrics import BUILD_METRICS, Metric

type _CandidateFinder = Callable[[ResultPair], Candidates]

_MAX_CARRY_OVER_NIGHTS = 3
_MAX_MESSAGE_LENGTH = 2_000
_VERDICT_BY_STATUS_KIND = {AlertKind.BROKE: Verdict.BROKE, AlertKind.FIXED: Verdict.FIXED}
_CARRIED_OVER_KINDS = (AlertKind.CHANGED, AlertKind.LESS_ACCURATE, AlertKind.DETUNED)
_UNSETTLED_VERDICTS = {Verdict.INCONCLUSIVE, Verdict.SLOWER, Verdict.FASTER}


class RegressionDetector:
    """Analyzes one night, updating `tracked_jobs` and `alerts` in place.

    A backfilled night leaves `tracked_jobs` alone, since they describe a later one.
    """

    def __init__(
        self,
        context: NightContext,
        tracked_jobs: dict[JobKey, TrackedJob],
        alerts: AlertSet,
        run_comparison: ComparisonRunner,
    ) -> None:
        self._context = context
        self._tracked_jobs = tracked_jobs if context.is_newest else {}
        self._alerts = alerts
        self._run_comparison = run_comparison
        self._raised_kinds: dict[JobKey, set[AlertKind]] = defaultdict(set)

    async def analyze_night(self, base_position: int | None, pairs: list[ResultPair]) -> None:
        """Analyze `pairs`, which have the whole suite against the night at `base_position`.

        If that is None, the revision ran alone, and each result is its own base.
        """
        results = {pair.head.key: pair.head for pair in pairs}
        for key in results:
            self._tracked_jobs.setdefault(key, TrackedJob())
        await self._analyze_suite(base_position, pairs)
        close_resolved_findings(self._alerts, self._tracked_jobs, results.values(), self._context.position)
        if base_position is not None:
            await self._measure_builds(base_position, pairs)
        if self._context.is_newest:
            update_missing_jobs(self._alerts, self._tracked_jobs, results, self._context.position)
            await self._carry_over_undecided(base_position, _list_completed_workloads(results.values()))
            if self._context.is_check:
                timed_keys = [key for key, result in results.items() if result.latency]
                await self._detect_drift(base_position, timed_keys)
        await self.recheck_open_alerts(results.values())

    async def recheck_open_alerts(self, results: Iterable[Result]) -> None:
        """Compare jobs with the night before their open findings, and close those that are resolved."""
        findings_by_request: dict[tuple[int, bool], list[tuple[AlertGroup, JobKey]]] = defaultdict(list)
        for key in _list_completed_workloads(results):
            for group, finding in self._alerts.iterate_open_findings(key):
                if finding.until < self._context.position and self._is_recheck_due(group, key):
                    measures_builds = get_alert_metric(group.kind) in BUILD_METRICS
                    findings_by_request[finding.since, measures_builds].append((group, key))

        for base_position, measures_builds in sorted(findings_by_request):
            findings = findings_by_request[base_position, measures_builds]
            request = ComparisonRequest(
                base_position,
                keys=frozenset(key for _, key in findings),
                measures_builds=measures_builds,
                purpose=ComparisonPurpose.RECHECK,
            )
            pairs = {pair.head.key: pair for pair in await self._run_comparison(request)}
            for group, key in findings:
                if key in pairs and is_resolved_by_comparison(group.kind, pairs[key]):
                    self._alerts.close_finding(group, key, self._context.position)

    def _is_recheck_due(self, group: AlertGroup, key: JobKey) -> bool:
        """A finding is rechecked on a check night, and when tonight's alerts suggest that it is reverted."""
        if group.mark in (AlertMark.EXPECTED, AlertMark.INVALID):
            return False
        if group.kind is AlertKind.DETUNED:
            return True  # a new tuning database resolves it, and no comparison of revisions shows that
        metric = get_alert_metric(group.kind)
        if metric is not None:
            reverting_kind = ALERT_KINDS_BY_METRIC[metric].decrease
        elif group.kind is AlertKind.CHANGED:
            reverting_kind = AlertKind.CHANGED
        else:
            return False
        return self._context.is_check or reverting_kind in self._raised_kinds[key]

    async def _analyze_suite(self, base_position: int | None, pairs: list[ResultPair]) -> None:
        """Confirm the main comparison's candidates, and update each job's tracked status."""

        def find_candidates(pair: ResultPair) -> Candidates:
            previous_status = self._tracked_jobs[pair.head.key].status
            return find_correctness_candidates(pair, previous_status) | self._find_latency_candidates(pair)

        keys_with_new_status = {
            pair.head.key for pair in pairs if _includes_status_change(find_candidates(pair))
        }
        for key in await self._confirm_candidates(ComparisonRequest(base_position), pairs, find_candidates):
            tracked_job = self._tracked_jobs[key]
            tracked_job.undecided_since = tracked_job.undecided_since or base_position

        for pair in pairs:
            key = pair.head.key
            tracked_job = self._tracked_jobs[key]
            is_confirmed = key not in keys_with_new_status or _includes_status_change(self._raised_kinds[key])
            if is_confirmed and not is_result_missing(pair.head, tracked_job):
                tracked_job.status = get_standalone_status(pair.head)
                tracked_job.status_position = self._context.position

    async def _measure_builds(self, base_position: int, pairs: list[ResultPair]) -> None:
        selected = [
            pair
            for pair in pairs
            if pair.base.status in COMPLETED_STATUSES
            and pair.head.status in COMPLETED_STATUSES
            and not pair.head.is_test
        ]
        if not self._context.measures_all_builds:
            selected = select_builds(selected, seed=self._context.position)
        if not selected:
            return
        request = ComparisonRequest(
            base_position,
            keys=frozenset(pair.head.key for pair in selected),
            measures_builds=True,
            purpose=ComparisonPurpose.BUILDS,
        )
        build_pairs = await self._run_comparison(request)
        await self._confirm_candidates(
            request, build_pairs, lambda pair: find_metric_candidates(pair, BUILD_METRICS, BUILD_THRESHOLD)
        )

    async def _carry_over_undecided(self, base_position: int | None, keys: list[JobKey]) -> None:
        """Compare each job that recent nights left undecided, or missed, with its last decided night."""

        def find_candidates(pair: ResultPair) -> Candidates:
            correctness = find_correctness_candidates(pair, previous_status=None)
            carried_over = {kind: correctness[kind] for kind in correctness if kind in _CARRIED_OVER_KINDS}
            return carried_over | self._find_latency_candidates(pair)

        recent_positions = self._context.earlier_positions[-1 - _MAX_CARRY_OVER_NIGHTS :]
        keys_by_position = defaultdict(list)
        for key in keys:
            tracked_job = self._tracked_jobs[key]
            position = tracked_job.undecided_since
            if position is None or position == base_position:
                continue
            if position in recent_positions and not self._alerts.has_alert_after(key, position):
                keys_by_position[position].append(key)
            else:
                tracked_job.undecided_since = None  # a change this small is left to drift detection

        for position, undecided_keys in sorted(keys_by_position.items()):
            request = ComparisonRequest(
                position, keys=frozenset(undecided_keys), purpose=ComparisonPurpose.CARRY_OVER
            )
            pairs = await self._run_comparison(request)
            still_undecided = await self._confirm_candidates(request, pairs, find_candidates)
            for pair in pairs:
                if pair.head.key not in still_undecided:
                    self._tracked_jobs[pair.head.key].undecided_since = None

    async def _detect_drift(self, base_position: int | None, keys: list[JobKey]) -> None:
        """Compare jobs with their baselines. Tonight becomes the baseline of those that need a new one."""
        position = self._context.position
        oldest_position = min(self._context.earlier_positions[-BASELINE_NIGHT_COUNT:], default=0)
        keys_by_baseline = defaultdict(list)
        for key in keys:
            keys_by_baseline[self._tracked_jobs[key].baseline_position or position].append(key)

        for baseline, baseline_keys in sorted(keys_by_baseline.items()):
            if baseline in (base_position, position):
                compared_keys = set(baseline_keys)
            else:
                compared_keys = await self._compare_with_baseline(baseline, baseline_keys)
            for key in baseline_keys:
                keeps_baseline = (
                    key in compared_keys
                    and baseline >= oldest_position
                    and not self._alerts.has_alert_after(key, baseline)
                )
                self._tracked_jobs[key].baseline_position = baseline if keeps_baseline else position

    async def _compare_with_baseline(self, baseline: int, keys: list[JobKey]) -> set[JobKey]:
        """Return the jobs that could be compared. A change that already has an alert must not get another."""

        def find_candidates(pair: ResultPair) -> Candidates:
            candidates = self._find_latency_candidates(pair)
            if AlertKind.SLOWER in candidates:
                return {AlertKind.DRIFT: candidates[AlertKind.SLOWER]}
            if self._alerts.has_alert_after(pair.head.key, baseline):
                return {}
            return candidates

        slowdown_kinds = (AlertKind.SLOWER, AlertKind.DRIFT)
        due_keys = [key for key in keys if not self._alerts.has_alert_after(key, baseline, slowdown_kinds)]
        if not due_keys:
            return set()
        request = ComparisonRequest(baseline, keys=frozenset(due_keys), purpose=ComparisonPurpose.DRIFT)
        pairs = await self._run_comparison(request)
        await self._confirm_candidates(request, pairs, find_candidates)
        return {pair.head.key for pair in pairs}

    def _find_latency_candidates(self, pair: ResultPair) -> Candidates:
        return find_metric_candidates(pair, [Metric.LATENCY], self._context.threshold)

    async def _confirm_candidates(
        self, request: ComparisonRequest, pairs: list[ResultPair], find_candidates: _CandidateFinder
    ) -> set[JobKey]:
        """Repeat `request` for the `pairs` with candidates, and return the jobs that stay undecided.

        A candidate is raised if both runs have it, and it is decisive in at least one.
        """
        candidates_by_key = {pair.head.key: find_candidates(pair) for pair in pairs}
        candidate_keys = frozenset(key for key, candidates in candidates_by_key.items() if candidates)
        repeated_pairs = {}
        if candidate_keys:
            confirmation = replace(request, keys=candidate_keys, is_confirmation=True)
            repeated_pairs = {pair.head.key: pair for pair in await self._run_comparison(confirmation)}

        undecided_keys = set()
        for first in pairs:
            key = first.head.key
            second = repeated_pairs.get(key)
            verdicts = {first.change.verdict}
            if second:
                verdicts.add(second.change.verdict)
                for kind, second_evidence in find_candidates(second).items():
                    first_evidence = candidates_by_key[key].get(kind)
                    if first_evidence and second_evidence is Evidence.DECISIVE:
                        self._raise_alert(kind, request.base_position, second)
                    elif first_evidence is Evidence.DECISIVE:
                        self._raise_alert(kind, request.base_position, first)

            was_repeated = second is not None and second.head.status not in NOT_RUN_STATUSES
            is_unsettled = verdicts <= _UNSETTLED_VERDICTS or (key in candidate_keys and not was_repeated)
            if not is_unsettled or request.base_position is None:
                continue
            if not self._alerts.has_alert_after(key, request.base_position):
                undecided_keys.add(key)
        return undecided_keys

    def _raise_alert(self, kind: AlertKind, base_position: int | None, pair: ResultPair) -> None:
        key = pair.head.key
        position = self._context.position
        self._raised_kinds[key].add(kind)
        since = base_position
        if kind in _VERDICT_BY_STATUS_KIND and pair.change.verdict is not _VERDICT_BY_STATUS_KIND[kind]:
            since = self._tracked_jobs[key].status_position  # only the tracked status shows the change
        finding = _create_finding(kind, pair, since=min(since or position, position - 1), until=position)
        cause = _get_alert_cause(kind, pair)
        has_been_broken = kind is AlertKind.BROKE and any(
            group.cause == cause and earlier.until <= finding.since
            for group, earlier in self._alerts.iterate_open_findings(key)
        )
        if not has_been_broken:
            self._alerts.add_finding(kind, cause, key, finding)


def _includes_status_change(kinds: Iterable[AlertKind]) -> bool:
    return any(kind in _VERDICT_BY_STATUS_KIND for kind in kinds)


def _list_completed_workloads(results: Iterable[Result]) -> list[JobKey]:
    return [
        result.key
        for result in results
        if get_standalone_status(result) in COMPLETED_STATUSES and not result.is_test
    ]


def _get_alert_cause(kind: AlertKind, pair: ResultPair) -> str:
    """Return what findings must share to be one alert. Measurements have none, so a night's are one."""
    if kind in (AlertKind.BROKE, AlertKind.CHANGED):
        return describe_failure(pair.head)
    if kind is AlertKind.FIXED and pair.base.cause:
        return f"was {describe_failure(pair.base)}"
    return ""


def _create_finding(kind: AlertKind, pair: ResultPair, *, since: int, until: int) -> Finding:
    finding = Finding(since=since, until=until, result_id=pair.head.id)
    metric = get_alert_metric(kind)
    if metric is not None:
        change = pair.comparison.get_change(metric)
        finding.ratio = change.ratio
        if change.interval:
            finding.ratio_low, finding.ratio_high = change.interval
    elif kind is AlertKind.LESS_ACCURATE:
        finding.error_before = pair.base.max_rel_error or 0
        errors = f"from {finding.error_before:.2g} to {pair.head.max_rel_error:.2g}"
        finding.message = f"the relative error grew {errors}"
    elif kind is AlertKind.DETUNED:
        kernels = ", ".join(pair.dropped_kernels)
        finding.message = f"no longer tuned or offloaded: {kernels}"[:_MAX_MESSAGE_LENGTH]
    elif kind is AlertKind.FIXED:
        finding.message = pair.base.message if pair.base.cause else ""
    else:
        finding.message = pair.head.message
    return finding
