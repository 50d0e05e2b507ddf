"""Runs the nights that are due on one track, in the order of their revisions, and stores their analysis."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass

from tvmci.analysis.alert_candidates import get_alert_metric
from tvmci.analysis.alert_closing import close_resolved_findings
from tvmci.analysis.alert_set import AlertSet
from tvmci.analysis.night_context import BASELINE_NIGHT_COUNT, ComparisonRequest, NightContext, is_check_due
from tvmci.analysis.pairs import ResultPair
from tvmci.analysis.regression_detector import RegressionDetector
from tvmci.common.clock import Clock
from tvmci.common.errors import ExitCode
from tvmci.model.alert import AlertRecord
from tvmci.model.job import JobKey
from tvmci.model.nightly import NightlyOptions, NightRun
from tvmci.model.result import NOT_RUN_STATUSES, Result
from tvmci.model.side import Side
from tvmci.model.track import Night, Revision, TrackedJob, abbreviate_revision
from tvmci.nightly.night_runner import ComparisonRun, NightRunner
from tvmci.nightly.retention import RECENT_NIGHT_COUNT
from tvmci.reports.alerts import format_alert_title, format_alert_workloads
from tvmci.store.alerts import read_alert_groups, save_alert_records
from tvmci.store.database import Database
from tvmci.store.results import read_results
from tvmci.store.runs import get_run
from tvmci.store.tracks import read_nights, read_tracked_jobs, save_night
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.status import Status

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    """Something that a call could not do, and that did not stop it."""

    message: str
    exit_code: ExitCode = ExitCode.INFRASTRUCTURE

    @staticmethod
    def from_error(message: str, error: Exception) -> Problem:
        return Problem(message, ExitCode.USAGE if isinstance(error, UsageError) else ExitCode.INFRASTRUCTURE)


class TrackUpdater:
    """Brings the track `options.track` up to date. The caller holds the track's lock.

    `night_runs` and `problems` record what this call has done, and what it could not do.
    """

    def __init__(
        self, database: Database, clock: Clock, options: NightlyOptions, runner: NightRunner
    ) -> None:
        self._database = database
        self._clock = clock
        self._options = options
        self._runner = runner
        self._nights = {night.revision.position: night for night in read_nights(database, options.track)}
        self.night_runs: list[NightRun] = []
        self.problems: list[Problem] = []

    @property
    def nights(self) -> list[Night]:
        """All of the track's nights, oldest first."""
        return [self._nights[position] for position in sorted(self._nights)]

    async def run_due_nights(self, requested: list[Revision]) -> Problem | None:
        """Run the nights that are due, and return why the newest revision did not run, if it did not.

        A night is due if it is `requested` and new or incomplete, or if a backfill has changed its base.
        """
        requested_positions = {revision.position for revision in requested}
        revisions = {revision.position: revision for revision in requested}
        revisions.update((position, night.revision) for position, night in self._nights.items())
        newest_stored = max(self._nights, default=0)
        if max(requested_positions) < newest_stored and not self._options.revisions:
            name = abbreviate_revision(revisions[max(requested_positions)].name)
            _logger.warning("The track already has a later night than %s", name)

        newest_problem = None
        backfilled_positions = []
        earlier: list[Night] = []
        for position, revision in sorted(revisions.items()):
            if self._is_due(position, earlier, is_requested=position in requested_positions):
                is_newest = position >= newest_stored
                try:
                    self._nights[position] = await self._run_night(revision, earlier, is_newest=is_newest)
                except (UsageError, InfrastructureError) as error:
                    message = f"{abbreviate_revision(revision.name)} did not run: {error}"
                    self.problems.append(Problem.from_error(message, error))
                    if position == max(revisions):
                        newest_problem = self.problems[-1]
                else:
                    if not is_newest:
                        backfilled_positions.append(position)
            if position in self._nights:
                earlier.append(self._nights[position])

        if backfilled_positions:
            await self._close_backfilled_alerts(backfilled_positions[0], backfilled_positions[-1])
        return newest_problem

    def _is_due(self, position: int, earlier: list[Night], *, is_requested: bool) -> bool:
        night = self._nights.get(position)
        if night is None or night.base_position != _get_last_position(earlier):
            return True
        return is_requested and not night.is_complete

    async def _run_night(self, revision: Revision, earlier: list[Night], *, is_newest: bool) -> Night:
        """Run and analyze one revision, then store the night and its alerts in one transaction."""
        track = self._options.track
        problem_count = len(self.problems)
        await self._runner.verify_revision(revision)
        compared_position = _get_last_position(earlier)
        suite_run = None
        if compared_position is not None:
            suite_run = await self._try_comparison(ComparisonRequest(compared_position), revision)
        if suite_run is None:
            compared_position = None
            suite_run = await self._run_comparison(ComparisonRequest(None), None, revision)
        results = [pair.head for pair in suite_run.pairs]

        last_checked = next((night.revision for night in reversed(earlier) if night.is_check), None)
        context = NightContext(
            position=revision.position,
            earlier_positions=[night.revision.position for night in earlier[-BASELINE_NIGHT_COUNT:]],
            threshold=self._options.threshold,
            is_check=is_newest and is_check_due(revision, last_checked),
            is_newest=is_newest,
            measures_all_builds=self._options.measures_all_builds,
        )
        tracked_jobs = await asyncio.to_thread(read_tracked_jobs, self._database, track)
        oldest_position = _get_oldest_compared_position(context, tracked_jobs, results)
        alerts = AlertSet(await asyncio.to_thread(read_alert_groups, self._database, track, oldest_position))
        detector = self._create_detector(revision, context, tracked_jobs, alerts)
        await detector.analyze_night(compared_position, suite_run.pairs)

        counts = Counter(result.status for result in results)
        night = Night(
            revision=revision,
            base_position=_get_last_position(earlier),
            run_id=suite_run.run_id,
            is_check=context.is_check,
            is_complete=len(self.problems) == problem_count,
            status_counts={status.value: counts[status] for status in Status if counts[status]},
            finished_at=self._clock.read_utc_time(),
        )
        records = _create_alert_records(alerts)
        await asyncio.to_thread(save_night, self._database, track, night, results, tracked_jobs, records)
        self.night_runs.append(NightRun(revision.name, suite_run.run_id))
        return night

    async def _close_backfilled_alerts(self, first_position: int, last_position: int) -> None:
        """Close what a backfill between two positions has raised, and later nights have since resolved."""
        nights = self.nights
        newest = nights[-1]
        groups = read_alert_groups(self._database, self._options.track, newest.revision.position)
        groups = [group for group in groups if group.since <= last_position]
        alerts = AlertSet(groups)
        for night in nights[:-1]:
            # A measurement is resolved only by a comparison, which the recheck below makes.
            can_close_any = any(
                group.closed_position is None and get_alert_metric(group.kind) is None for group in groups
            )
            if can_close_any and night.revision.position > first_position:
                close_resolved_findings(alerts, {}, await self._read_results(night), night.revision.position)

        newest_results = await self._read_results(newest)
        close_resolved_findings(alerts, {}, newest_results, newest.revision.position)
        context = NightContext(
            position=newest.revision.position,
            earlier_positions=[],
            threshold=self._options.threshold,
            is_check=True,
        )
        await self._create_detector(newest.revision, context, {}, alerts).recheck_open_alerts(newest_results)
        save_alert_records(self._database, self._options.track, _create_alert_records(alerts))

    async def _read_results(self, night: Night) -> list[Result]:
        """Return the results of the night's own revision."""
        run = get_run(self._database, night.run_id)
        results = await asyncio.to_thread(list, read_results(self._database, run, with_details=False))
        return [result for result in results if result.side is not Side.BASE]

    def _create_detector(
        self,
        revision: Revision,
        context: NightContext,
        tracked_jobs: dict[JobKey, TrackedJob],
        alerts: AlertSet,
    ) -> RegressionDetector:
        async def run_comparison(request: ComparisonRequest) -> list[ResultPair]:
            comparison_run = await self._try_comparison(request, revision)
            return comparison_run.pairs if comparison_run else []

        return RegressionDetector(context, tracked_jobs, alerts, run_comparison)

    async def _try_comparison(self, request: ComparisonRequest, head: Revision) -> ComparisonRun | None:
        """Return None on failure, so that a base which refuses the suite or won't install stops nothing."""
        base = None
        if request.base_position is not None:
            if request.base_position not in self._nights:
                return None
            base = self._nights[request.base_position].revision
        try:
            return await self._run_comparison(request, base, head)
        except (UsageError, InfrastructureError) as error:
            names = f"{abbreviate_revision(head.name)} with {abbreviate_revision((base or head).name)}"
            message = f"cannot compare {names}: {error}"
            if isinstance(error, UsageError):  # another try would be refused too, so the night is complete
                _logger.warning("%s", message)
            else:
                self.problems.append(Problem(message))
            return None

    async def _run_comparison(
        self, request: ComparisonRequest, base: Revision | None, head: Revision
    ) -> ComparisonRun:
        comparison_run = await self._runner.run_comparison(request, base, head)
        if any(
            pair.base.status in NOT_RUN_STATUSES or pair.head.status in NOT_RUN_STATUSES
            for pair in comparison_run.pairs
        ):
            name = abbreviate_revision(head.name)
            self.problems.append(
                Problem(f"some jobs of {name} did not run: tvmci show {comparison_run.run_id}")
            )
        return comparison_run


def _get_last_position(nights: list[Night]) -> int | None:
    return nights[-1].revision.position if nights else None


def _get_oldest_compared_position(
    context: NightContext, tracked_jobs: dict[JobKey, TrackedJob], results: list[Result]
) -> int:
    """Return the oldest night that tonight may compare with. Alerts that closed before it are irrelevant."""
    positions = context.earlier_positions[-RECENT_NIGHT_COUNT:]
    for result in results:
        tracked_job = tracked_jobs.get(result.key)
        if tracked_job and tracked_job.baseline_position:
            positions.append(tracked_job.baseline_position)
    return min(positions, default=0)


def _create_alert_records(alerts: AlertSet) -> list[AlertRecord]:
    return [
        AlertRecord(group, title=format_alert_title(group), workloads=format_alert_workloads(group))
        for group in alerts.changed_groups
    ]
