"""Creates or reopens a run, and writes its jobs and results. One driver at a time may do that."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Self

import sqlalchemy as sa

from tvmci.common.clock import Stopwatch
from tvmci.model.job import Job
from tvmci.model.pytest_project import PytestProject
from tvmci.model.result import NOT_RUN_STATUSES
from tvmci.model.run import Plan, RunKind
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainInfo, ToolchainSpec
from tvmci.store import schema, stored_forms
from tvmci.store.database import Database
from tvmci.store.driver_identity import DriverIdentity, find_live_driver, set_abandoned
from tvmci.store.plans import insert_planned_jobs, insert_planned_toolchains, read_planned_jobs
from tvmci.store.result_rows import (
    ResultBatch,
    RowsByTable,
    ToolchainsByWorker,
    create_result_rows,
    insert_result_rows,
)
from tvmci.store.runs import compute_toolchain_id, select_result_counts
from tvmci.store.schema import results, runs
from tvmci.store.spool import Spool
from tvmci.store.statements import count_rows, has_rows, insert_missing_rows
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.resources import Inventory

_MAX_TITLE_LENGTH = 1_000
_FULL_DISK_RETRY_INTERVAL_S = 0.1
_log = logging.getLogger(__name__)


class RunWriter:
    """This process's hold on a run. It can write only while the run's row names it as the driver.

    Leaving the `with` block releases the run, which is then finished if every job has a result.

    Attributes:
        job_count: The number of planned jobs, which `add_jobs` raises.
        outage: Why the database is unavailable, while results wait in the spool.
        full_disk_timeout_s: How long results wait for disk space, which a job that filled the disk gives
            back as it ends.
    """

    def __init__(
        self,
        database: Database,
        stopwatch: Stopwatch,
        *,
        run_id: int,
        started_at: datetime,
        job_count: int,
        is_comparison: bool,
        earlier_duration_s: float = 0,
    ) -> None:
        self.run_id = run_id
        self.job_count = job_count
        self.outage: InfrastructureError | None = None
        self.full_disk_timeout_s: float = 20
        self._database = database
        self._stopwatch = stopwatch
        self._clock = stopwatch.clock
        self._started_at = started_at
        self._is_comparison = is_comparison
        self._earlier_duration_s = earlier_duration_s
        self._spool = Spool(run_id, started_at)
        self._is_disk_full = False
        self._is_held = (runs.c.id == run_id) & (runs.c.driver == DriverIdentity.get_current().encode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        """Release the run. Raises `InfrastructureError` if results are still in the spool."""
        is_released = False
        try:
            if self._is_disk_full:  # `save_results` has raised an error that says so
                return
            if self.outage:
                advice = (
                    f"The results wait in {self._spool.path}. When it is back: tvmci resume {self.run_id}"
                )
                raise InfrastructureError(f"{self.outage}\n{advice}")
            self._release_run()
            is_released = True
        finally:
            set_abandoned(self.run_id, self._started_at, is_abandoned=not is_released)

    def add_jobs(self, jobs: Sequence[BySide[Job]], target_names: Mapping[str, str] | None = None) -> None:
        """Append `jobs` to the plan, with the `target_names` of any targets that are new to the run.

        Raises `ValueError` unless the numbers of `jobs` continue from `job_count`, and `InfrastructureError`
        if the database is unavailable or another driver holds the run. Nothing is added in either case.
        """
        new_job_count = _count_consecutive_jobs(jobs, after_number=self.job_count)
        with self._database.transaction(write=True) as connection:
            update = self._build_heartbeat().values(jobs=new_job_count)
            stored_names = connection.scalar(update.returning(runs.c.target_names))
            if stored_names is None:
                raise self._create_takeover_error()
            if target_names:
                all_names = dict(target_names) | stored_names
                connection.execute(sa.update(runs).where(self._is_held).values(target_names=all_names))
            insert_planned_jobs(connection, self.run_id, jobs)
        self.job_count = new_job_count

    def save_results(
        self, batch: ResultBatch, toolchains: ToolchainsByWorker, workers: Mapping[str, Inventory]
    ) -> bool:
        """Store `batch` with a heartbeat, or spool it while the database is unavailable.

        Returns False if the run has been asked to stop. Raises `InfrastructureError` if another driver holds
        the run, or if the spool has had no room for `full_disk_timeout_s`.
        """
        rows = create_result_rows(batch, toolchains, workers, finished_at=self._clock.read_utc_time())
        deadline_s = self._clock.read_monotonic_s() + self.full_disk_timeout_s
        while True:
            try:
                return self._store_or_spool(rows)
            except OSError as error:
                if self._clock.read_monotonic_s() > deadline_s:
                    self._is_disk_full = True
                    raise InfrastructureError(
                        f"cannot keep results in the database, or in {self._spool.path.parent}: "
                        f"{error.strerror}\nWhen there is room: tvmci resume {self.run_id}"
                    ) from error
                self._clock.block_thread(_FULL_DISK_RETRY_INTERVAL_S)

    def _store_or_spool(self, rows: RowsByTable) -> bool:
        if self.outage:
            self._spool.append_batch(rows)  # first, since connecting can take long
        try:
            is_cancelled = self._insert_batches(self._spool.read_batches() if self.outage else [rows])
        except InfrastructureError as error:
            if not self.outage:
                self._spool.append_batch(rows)
                _log.warning("Results wait on disk, because of %s", error)
            self.outage = error
            return True
        if self.outage:
            self.outage = None
            self._spool.delete_file()
            _log.warning("The database is back")
        if is_cancelled is None:
            raise self._create_takeover_error()
        return not is_cancelled

    def _insert_batches(self, batches: Iterable[RowsByTable]) -> bool | None:
        """Return whether the run is asked to stop; or None, writing nothing, if it is no longer held."""
        with self._database.transaction(write=True) as connection:
            is_cancelled: bool | None = connection.scalar(
                self._build_heartbeat().returning(runs.c.cancel_requested)
            )
            if is_cancelled is not None:
                for rows in batches:
                    insert_result_rows(connection, rows)
        return is_cancelled

    def _release_run(self) -> None:
        with self._database.transaction(write=True) as connection:
            result_count = count_rows(connection, results, results.c.run_id == self.run_id)
            counts = select_result_counts(connection, self.run_id, is_comparison=self._is_comparison)
            is_finished = runs.c.jobs == result_count
            connection.execute(
                self._build_heartbeat().values(driver=None, finished=is_finished, counts=counts)
            )

    def _build_heartbeat(self) -> sa.Update:
        """Build an update of the run's times, which matches no row once another driver holds the run."""
        duration_s = self._earlier_duration_s + self._stopwatch.elapsed_s
        update = sa.update(runs).where(self._is_held)
        return update.values(heartbeat_at=self._clock.read_utc_time(), seconds=duration_s)

    def _create_takeover_error(self) -> InfrastructureError:
        return InfrastructureError(f"another driver has taken run {self.run_id} over")


def create_run(
    database: Database,
    plan: Plan,
    specs: BySide[ToolchainSpec],
    toolchains: BySide[ToolchainInfo],
    stopwatch: Stopwatch,
) -> RunWriter:
    """Store `plan` as a new run that this process holds. `stopwatch` was started when the run was requested.

    Of the manual runs with one label, only the one that was requested last continues.
    """
    job_count = _count_consecutive_jobs(plan.jobs, after_number=0)
    with database.transaction(write=True) as connection:
        started_at = stopwatch.clock.read_utc_time()
        requested_at = stopwatch.started_at
        is_superseded = False
        if plan.label and plan.kind is RunKind.MANUAL:
            is_superseded = _supersede_labelled_runs(connection, plan.label, requested_at)
        project = plan.project
        selection_digest = None
        if project and not plan.comparison and not plan.is_partial:
            selection_digest = project.selection_digest
            project = _choose_baseline_run(connection, project)
        toolchain_ids = toolchains.map_values(lambda toolchain: _insert_toolchain(connection, toolchain))
        row = {
            "command": "compare" if plan.comparison else "run",
            "kind": plan.kind,
            "title": plan.title[:_MAX_TITLE_LENGTH],
            "label": plan.label,
            "request_key": plan.request_key,
            "repeat": plan.repeat_command,
            "contrast": stored_forms.encode_comparison_spec(plan.comparison) if plan.comparison else None,
            "project": stored_forms.encode_project(project) if project else None,
            "selection": selection_digest,
            "base_toolchain_id": toolchain_ids.base,
            "toolchain_id": toolchain_ids.head,
            "jobs": job_count,
            "target_names": plan.target_names,
            "known_failures": plan.known_failures_path,
            "asked_at": requested_at,
            "started_at": started_at,
            "heartbeat_at": started_at,
            "seconds": 0,
            "finished": False,
            "cancel_requested": is_superseded,
            "driver": DriverIdentity.get_current().encode(),
        }
        run_id = connection.execute(sa.insert(runs).returning(runs.c.id), row).scalar_one()
        insert_planned_toolchains(connection, run_id, specs, toolchains)
        insert_planned_jobs(connection, run_id, plan.jobs)
    return RunWriter(
        database,
        stopwatch,
        run_id=run_id,
        started_at=started_at,
        job_count=job_count,
        is_comparison=plan.comparison is not None,
    )


def reopen_run(database: Database, run_id: int, stopwatch: Stopwatch) -> tuple[RunWriter, list[BySide[Job]]]:
    """Take over the run `run_id`, store what its spool holds, and return the jobs that remain.

    A job remains if it has no result, or if it or its other side has one of `NOT_RUN_STATUSES`. Raises
    `UsageError` if the run's driver is alive.
    """
    with database.transaction(write=True) as connection:
        is_this_run = runs.c.id == run_id
        row = connection.execute(sa.select(runs).where(is_this_run).with_for_update()).one()
        if driver := find_live_driver(row):
            raise UsageError(
                f"run {run_id} is still going, in process {driver.pid} on {driver.host}; "
                f"`tvmci cancel {run_id}` stops it"
            )
        takeover = sa.update(runs).where(is_this_run)
        takeover = takeover.values(
            driver=DriverIdentity.get_current().encode(),
            heartbeat_at=stopwatch.clock.read_utc_time(),
            cancel_requested=False,
            finished=False,
            counts=None,
        )
        connection.execute(takeover)
        spool = Spool(run_id, row.started_at)
        for rows in spool.read_batches():
            insert_result_rows(connection, rows)
        _delete_not_run_results(connection, run_id)
        finished_numbers = set(connection.scalars(sa.select(results.c.job).where(results.c.run_id == run_id)))
    spool.delete_file()
    remaining_jobs = read_planned_jobs(database, run_id, set(range(1, row.jobs + 1)) - finished_numbers)
    set_abandoned(run_id, row.started_at, is_abandoned=False)
    writer = RunWriter(
        database,
        stopwatch,
        run_id=run_id,
        started_at=row.started_at,
        job_count=row.jobs,
        is_comparison=bool(row.contrast),
        earlier_duration_s=row.seconds,
    )
    return writer, remaining_jobs


def _count_consecutive_jobs(jobs: Sequence[BySide[Job]], *, after_number: int) -> int:
    """Return the last job's number. Raises `ValueError` unless `jobs` count up from `after_number` + 1."""
    last_number = after_number
    for sides in jobs:
        for job in sides:
            last_number += 1
            if job.number != last_number:
                raise ValueError(f"expected job number {last_number}, got {job.number}")
    return last_number


def _supersede_labelled_runs(connection: sa.Connection, label: str, requested_at: datetime) -> bool:
    """Cancel the runs with `label` that were requested earlier. Return whether one was requested later."""
    has_label = (runs.c.label == label) & (runs.c.kind == RunKind.MANUAL)
    is_older_and_held = (runs.c.asked_at < requested_at) & runs.c.driver.is_not(None)
    connection.execute(sa.update(runs).where(has_label, is_older_and_held).values(cancel_requested=True))
    return has_rows(connection, has_label, runs.c.asked_at > requested_at)


def _choose_baseline_run(connection: sa.Connection, project: PytestProject) -> PytestProject:
    """Unless `project` names a baseline, give it the newest finished run of the same tests."""
    if project.baseline_run_id:
        return project
    query = sa.select(sa.func.max(runs.c.id)).where(
        runs.c.selection == project.selection_digest, runs.c.finished
    )
    return replace(project, baseline_run_id=connection.scalar(query))


def _insert_toolchain(connection: sa.Connection, toolchain: ToolchainInfo) -> int:
    toolchain_id = compute_toolchain_id(toolchain)
    row = {"id": toolchain_id, **stored_forms.encode_toolchain_info(toolchain)}
    insert_missing_rows(connection, schema.toolchains, [row])
    return toolchain_id


def _delete_not_run_results(connection: sa.Connection, run_id: int) -> None:
    """Delete the results with `NOT_RUN_STATUSES`, and their other sides, since a pair is timed together."""
    jobs = schema.jobs
    is_not_run = (results.c.run_id == run_id) & results.c.status.in_(NOT_RUN_STATUSES)
    numbers = sa.select(results.c.job).where(is_not_run).correlate(None)
    peer_numbers = sa.select(jobs.c.peer_job).join(results).where(is_not_run).correlate(None)
    is_reopened = results.c.job.in_(sa.union(numbers, peer_numbers))
    connection.execute(sa.delete(results).where(results.c.run_id == run_id, is_reopened))
