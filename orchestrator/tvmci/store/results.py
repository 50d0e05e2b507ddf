"""Reads a run's results."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from tvmci.model.comparison import Change, Comparison, Verdict
from tvmci.model.job import JobKey, JobKind
from tvmci.model.result import FailureReason, Latency, Result
from tvmci.model.run import Run, RunState
from tvmci.model.side import Side
from tvmci.store import schema
from tvmci.store.database import Database
from tvmci.store.schema import build_changes, comparisons, jobs, logs, results, samples
from tvmci.store.statements import Row
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.status import Phase, Status

# Each page is one short transaction, so a slow reader holds neither a snapshot nor a whole run's logs.
_PAGE_SIZE = 500
_CANCELLED_MESSAGE = "the run was stopped"


def read_results(
    database: Database, run: Run, *, with_details: bool, job_numbers: range | None = None
) -> Iterator[Result]:
    """Yield the result of each job in `job_numbers`, by default all, in order.

    A job without a stored result is left out while `run` is running, and is `cancelled` afterwards. Logs,
    tracebacks, mismatches, passes and operators are read only if `with_details` is set.
    """
    job_numbers = job_numbers or range(1, run.job_count + 1)
    query = _build_query(with_details).where(jobs.c.run_id == run.id).order_by(jobs.c.job)
    for first_number in job_numbers[::_PAGE_SIZE]:
        last_number = min(first_number + _PAGE_SIZE - 1, job_numbers[-1])
        with database.transaction() as connection:
            rows = connection.execute(query.where(jobs.c.job.between(first_number, last_number))).all()
            comparisons_by_job = {}
            if run.comparison:
                comparisons_by_job = _select_comparisons(connection, run.id, first_number, last_number)
        for row in rows:
            if row.status:
                yield _decode_result(run, row, comparisons_by_job.get(row.job))
            elif run.state is not RunState.RUNNING:
                yield _create_cancelled_result(run, row)


def read_result(database: Database, run: Run, job_number: int) -> Result | None:
    """Return one result with its details, or None if the job does not exist or has yet to finish."""
    job_numbers = range(job_number, job_number + 1)
    return next(read_results(database, run, with_details=True, job_numbers=job_numbers), None)


def _build_query(with_details: bool) -> sa.Select[*tuple[Any, ...]]:
    source = (
        jobs.join(schema.workloads)
        .join(schema.targets)
        .join(schema.pipelines)
        .outerjoin(results)
        .outerjoin(schema.toolchains)
        .outerjoin(schema.workers)
        .outerjoin(samples)
    )
    details: list[sa.ColumnElement[Any]] = [
        logs.c.mismatches,
        logs.c.traceback,
        logs.c.log,
        schema.pass_lists.c.passes,
        schema.operators.c.operators,
    ]
    if with_details:
        source = (
            source.outerjoin(logs, (logs.c.run_id == jobs.c.run_id) & (logs.c.job == jobs.c.job))
            .outerjoin(schema.pass_lists)
            .outerjoin(schema.operators, schema.operators.c.id == jobs.c.workload_id)
        )
    else:
        details = [sa.null().label(column.name) for column in details]
    return sa.select(
        *jobs.c["job", "kind", "known", "side", "peer_job"],
        schema.workloads.c.name.label("workload"),
        schema.targets.c.name.label("target"),
        schema.pipelines.c.name.label("pipeline"),
        schema.toolchains.c.name.label("toolchain"),
        schema.workers.c.name.label("worker"),
        *results.c["status", "attempts", "phase", "message", "cause", "reason", "signal"],
        *results.c["build_cached", "artifact", "artifact_bytes", "kernels", "peak_bytes"],
        *results.c["reference", "max_abs_error", "max_rel_error", "data_set_index", "median_s"],
        *(results.c[name] for name in schema.PHASE_COLUMNS.values()),
        *samples.c["samples_s", "circumstances"],
        *details,
    ).select_from(source)


def _decode_result(run: Run, row: Row, comparison: Comparison | None) -> Result:
    durations_s = {phase: row._mapping[name] for phase, name in schema.PHASE_COLUMNS.items()}
    return Result(
        run_id=run.id,
        job_number=row.job,
        key=decode_job_key(row),
        toolchain=row.toolchain,
        status=Status(row.status),
        known_status=Status(row.known) if row.known else None,
        side=Side(row.side) if row.side else None,
        peer_number=row.peer_job,
        worker=row.worker,
        attempt_count=row.attempts,
        phase=Phase(row.phase) if row.phase else None,
        message=row.message,
        cause=row.cause,
        reason=FailureReason(row.reason) if row.reason else None,
        signal=row.signal,
        traceback=row.traceback or "",
        log=row.log or "",
        is_build_cached=row.build_cached,
        artifact=row.artifact,
        artifact_bytes=row.artifact_bytes,
        passes=row.passes or [],
        kernels=row.kernels or {},
        operators=row.operators or [],
        reference=row.reference,
        max_abs_error=row.max_abs_error,
        max_rel_error=row.max_rel_error,
        mismatches=row.mismatches or [],
        data_set_index=row.data_set_index,
        phases_s={phase: duration_s for phase, duration_s in durations_s.items() if duration_s is not None},
        peak_bytes=row.peak_bytes,
        latency=_decode_latency(row),
        comparison=comparison,
    )


def _create_cancelled_result(run: Run, row: Row) -> Result:
    side = Side(row.side) if row.side else None
    return Result(
        run_id=run.id,
        job_number=row.job,
        key=decode_job_key(row),
        toolchain=run.toolchains[side].name,
        status=Status.CANCELLED,
        known_status=Status(row.known) if row.known else None,
        side=side,
        peer_number=row.peer_job,
        message=_CANCELLED_MESSAGE,
        cause=_CANCELLED_MESSAGE,
    )


def decode_job_key(row: Row) -> JobKey:
    """Read the key from a `row` with the columns `workload`, `target`, `pipeline` and `kind`."""
    return JobKey(row.workload, row.target, row.pipeline, JobKind(row.kind))


def _decode_latency(row: Row) -> Latency | None:
    if row.median_s is None:
        return None
    if not row.samples_s:  # `prune_database` has left only the median
        return Latency(samples_s=[row.median_s], metadata={"pruned": True})
    return Latency(samples_s=row.samples_s, metadata=row.circumstances)


def _select_comparisons(
    connection: sa.Connection, run_id: int, first_number: int, last_number: int
) -> dict[int, Comparison]:
    """Return the comparisons by the number of their head job, from `first_number` to `last_number`."""

    def select_page(table: sa.Table) -> Iterator[Row]:
        is_on_page = (table.c.run_id == run_id) & table.c.job.between(first_number, last_number)
        return iter(connection.execute(table.select().where(is_on_page)).all())

    changes_by_job: dict[int, dict[Metric, Change]] = defaultdict(dict)
    for row in select_page(build_changes):
        changes_by_job[row.job][Metric(row.metric)] = _decode_change(row)
    comparisons_by_job = {}
    for row in select_page(comparisons):
        changes = changes_by_job.get(row.job, {})
        comparisons_by_job[row.job] = Comparison(
            change=_decode_change(row),
            has_same_code=row.same_code,
            build_changes={metric: changes[metric] for metric in Metric if metric in changes},
            is_detuned=row.is_detuned,
        )
    return comparisons_by_job


def _decode_change(row: Row) -> Change:
    return Change(
        verdict=Verdict(row.verdict),
        ratio=row.ratio,
        interval=None if row.ratio_low is None else (row.ratio_low, row.ratio_high),
        confidence=row.confidence,
        ratios=row.ratios,
    )
