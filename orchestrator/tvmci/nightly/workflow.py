"""One call of the nightly: runs the due nights, diagnoses and announces new alerts, and frees toolchains."""

import asyncio
import logging

from tvmci.common.errors import ExitCode
from tvmci.execution.context import ExecutionContext
from tvmci.model.alert import Alert, AlertState
from tvmci.model.nightly import NightlyOptions, NightlyReport
from tvmci.model.toolchain import ToolchainSource
from tvmci.model.track import Night
from tvmci.nightly.alert_diagnosis import diagnose_alerts
from tvmci.nightly.night_runner import NightRunner, SuiteNightRunner
from tvmci.nightly.retention import list_unneeded_commits
from tvmci.nightly.track_updater import Problem, TrackUpdater
from tvmci.nightly.webhook import announce_alerts
from tvmci.planning.revisions import list_nightly_revisions
from tvmci.planning.run_spec import RunSpec
from tvmci.store import alerts as alert_store
from tvmci.store import tracks as track_store
from tvmci.store.database import Database
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.toolchain import InstallSpec

_RELEASES_SOURCE = "releases"  # what a track stores in place of a repository's URL

_logger = logging.getLogger(__name__)


async def run_nightly(
    context: ExecutionContext, options: NightlyOptions, source: ToolchainSource, spec: RunSpec
) -> NightlyReport:
    """Run the suite `spec` on the revisions of the toolchain `source` that are due."""
    runner = SuiteNightRunner(context, options, source, spec)
    return await run_track(context, options, source.spec.install, runner)


async def run_track(
    context: ExecutionContext, options: NightlyOptions, install_spec: InstallSpec, runner: NightRunner
) -> NightlyReport:
    """Update the track that follows `install_spec`, with `runner` doing the work, unless another call is.

    Raises `UsageError` if the track follows another kind of source. It also raises if a revision that
    `options` names cannot be found. Other problems go into the report.
    """
    database = context.open_database()
    track = options.track
    with track_store.try_lock_track(database, track) as is_locked:
        if not is_locked:
            return NightlyReport(track=track, is_busy=True)
        _open_track(database, options, install_spec)
        last_old_alert_id = alert_store.get_newest_alert_id(database)
        track_store.raise_missed_night_alerts(database)

        updater = TrackUpdater(database, context.clock, options, runner)
        newest_problem = await _run_due_nights(updater, options, install_spec)
        track_store.record_nightly_call(database, track, newest_problem.message if newest_problem else None)
        nights = updater.nights
        newest_revision = nights[-1].revision.name if nights else None

        undiagnosed_alerts = alert_store.list_active_alerts(database, track)
        bisected_revisions = await diagnose_alerts(
            database, context.clock, runner, undiagnosed_alerts, options.diagnosis_budget_s
        )
        raised_alerts = alert_store.list_raised_alerts(database, track, last_old_alert_id)
        announcement_problems = await _announce_new_alerts(database, options, raised_alerts, newest_revision)
        problems = updater.problems + announcement_problems
        await _remove_unneeded_toolchains(context, track, nights, bisected_revisions)

        tracked_jobs = track_store.read_tracked_jobs(database, track).values()
        return NightlyReport(
            track=track,
            nights=updater.night_runs,
            newest_revision=newest_revision,
            raised_alerts=raised_alerts,
            active_alerts=alert_store.list_active_alerts(database, track),
            undecided_count=sum(tracked_job.undecided_since is not None for tracked_job in tracked_jobs),
            problems=[problem.message for problem in problems],
            exit_code=_get_exit_code(problems, raised_alerts),
        )


def _open_track(database: Database, options: NightlyOptions, install_spec: InstallSpec) -> None:
    """Create the track if it is new. A repository may move, but commits and releases must not mix."""
    follows_releases = install_spec.kind != "git"
    source = _RELEASES_SOURCE if follows_releases else strip_credentials(install_spec.source)
    stored_source = track_store.open_track(database, options.track, source, options.interval_s)
    if (stored_source == _RELEASES_SOURCE) != follows_releases:
        raise UsageError(
            f"the track {options.track!r} follows {stored_source}; give this one another --track"
        )


async def _run_due_nights(
    updater: TrackUpdater, options: NightlyOptions, install_spec: InstallSpec
) -> Problem | None:
    """Return why the newest revision did not run, if it did not."""
    known_revisions = [night.revision for night in updater.nights]
    if not known_revisions:
        _logger.warning("Starting the track %s", options.track)
    try:
        revisions = await list_nightly_revisions(
            install_spec,
            names=options.revisions,
            backfill_count=options.backfill_count,
            known=known_revisions,
        )
        return await updater.run_due_nights(revisions)
    except (UsageError, InfrastructureError) as error:
        if options.revisions:  # a person typed them, and needs the error and no alert
            raise
        problem = Problem.from_error(str(error), error)
        updater.problems.append(problem)
        return problem


async def _announce_new_alerts(
    database: Database, options: NightlyOptions, raised_alerts: list[Alert], newest_revision: str | None
) -> list[Problem]:
    """Post to the webhook, leaving out what a backfill has found in the past and is no longer open."""
    past_alert_ids = [
        alert.id
        for alert in raised_alerts
        if alert.state is not AlertState.OPEN and alert.revision != newest_revision
    ]
    alert_store.mark_announced(database, past_alert_ids)
    if options.webhook:
        try:
            await asyncio.to_thread(announce_alerts, database, options.webhook, options.track)
        except InfrastructureError as error:
            return [Problem(f"{error}; the next call announces these alerts")]
    return []


async def _remove_unneeded_toolchains(
    context: ExecutionContext, track: str, nights: list[Night], bisected_revisions: list[str]
) -> None:
    if not nights:
        return
    database = context.open_database()
    tracked_jobs = track_store.read_tracked_jobs(database, track).values()
    open_groups = alert_store.read_alert_groups(database, track, nights[-1].revision.position)
    commits = set(list_unneeded_commits(nights, tracked_jobs, open_groups))
    commits |= set(bisected_revisions) - {night.revision.name for night in nights}
    await context.executor.remove_toolchains(commits)


def _get_exit_code(problems: list[Problem], raised_alerts: list[Alert]) -> ExitCode:
    if problems:
        return max(problem.exit_code for problem in problems)
    if any(alert.state is AlertState.OPEN for alert in raised_alerts):
        return ExitCode.FINDINGS
    return ExitCode.SUCCESS
