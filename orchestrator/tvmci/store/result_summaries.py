"""Reads a whole run quickly, as one light row for each job."""

import json
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import sqlalchemy as sa

from tvmci.model.comparison import Verdict
from tvmci.model.job import JobKind
from tvmci.model.run import Run, RunState
from tvmci.model.side import Side
from tvmci.store.database import Database
from tvmci.store.schema import comparisons, jobs, operators, pipelines, results, targets, workloads
from tvmci.store.statements import Condition
from tvmci_worker.protocol.status import Status

PENDING_STATUS = "pending"  # of a job that has no result while its run is going


class ResultSummary(NamedTuple):
    """One job's result in brief.

    A page reads tens of thousands of these, so each is a database row as it comes: `_select_columns` goes by
    these fields, and enums stay text. The verdict and ratios are those of the job's own run.
    """

    run_id: int
    job_number: int
    peer_number: int | None
    kind: str
    workload: str
    target: str
    pipeline: str
    status: str  # may be `PENDING_STATUS`
    known_status: str | None
    phase: str | None
    cause: str | None
    median_s: float | None
    run_s: float | None
    series_id: int | None
    verdict: str | None
    ratio: float | None
    ratio_low: float | None
    ratio_high: float | None

    @property
    def names(self) -> tuple[str, str, str]:
        return self.workload, self.target, self.pipeline

    @property
    def is_test(self) -> bool:
        return self.kind == JobKind.TEST

    @property
    def is_known(self) -> bool:
        """Whether the known-failures file expects this status."""
        return self.known_status == self.status


class OperatorTarget(NamedTuple):
    """An ONNX operator, and a target's canonical text."""

    operator: str
    target: str


def read_result_summaries(database: Database, run: Run, side: Side = Side.HEAD) -> list[ResultSummary]:
    """Return a summary for each job of `run`, in order. Of a comparison, it reads only `side`."""
    source = jobs.join(workloads).join(targets).join(pipelines).outerjoin(results)
    has_verdicts = run.comparison is not None and side is Side.HEAD
    if has_verdicts:
        source = source.outerjoin(
            comparisons, (comparisons.c.run_id == run.id) & (comparisons.c.job == jobs.c.job)
        )
    query = _select_columns(run, has_verdicts).select_from(source).where(_match_side(run, side))
    with database.transaction() as connection:
        rows = connection.execute(query.order_by(jobs.c.job)).all()
    return list(map(ResultSummary._make, rows))


def count_operator_statuses(database: Database, run: Run) -> dict[OperatorTarget, Counter[str]]:
    """Count the statuses of the ONNX workloads that use each operator, on each target, on the head side."""
    source = jobs.join(results).join(targets).join(operators, operators.c.id == jobs.c.workload_id)
    # As text, because PostgreSQL cannot group by JSON.
    columns = (sa.cast(operators.c.operators, sa.Text), targets.c.name, results.c.status)
    query = sa.select(*columns, sa.func.count()).select_from(source).where(_match_side(run, Side.HEAD))
    counts: dict[OperatorTarget, Counter[str]] = defaultdict(Counter)
    with database.transaction() as connection:
        for operators_json, target, status, job_count in connection.execute(query.group_by(*columns)):
            for operator in json.loads(operators_json):
                counts[OperatorTarget(operator, target)][status] += job_count
    return counts


def _select_columns(run: Run, has_verdicts: bool) -> sa.Select[*tuple[Any, ...]]:
    """Select a column for each field of `ResultSummary`, in order."""
    missing_status = PENDING_STATUS if run.state is RunState.RUNNING else Status.CANCELLED.value
    columns: dict[str, sa.ColumnElement[Any]] = {
        "run_id": jobs.c.run_id,
        "job_number": jobs.c.job,
        "peer_number": jobs.c.peer_job,
        "kind": jobs.c.kind,
        "workload": workloads.c.name,
        "target": targets.c.name,
        "pipeline": pipelines.c.name,
        "status": sa.func.coalesce(results.c.status, missing_status),
        "known_status": jobs.c.known,
        "phase": results.c.phase,
        "cause": results.c.cause,
        "median_s": results.c.median_s,
        "run_s": results.c.run_s,
        "series_id": results.c.series_id,
    }
    if has_verdicts:
        shows_detuned = comparisons.c.is_detuned & (comparisons.c.verdict != Verdict.SLOWER)
        columns["verdict"] = sa.case((shows_detuned, Verdict.DETUNED.value), else_=comparisons.c.verdict)
        columns["ratio"] = comparisons.c.ratio
        columns["ratio_low"] = comparisons.c.ratio_low
        columns["ratio_high"] = comparisons.c.ratio_high
    return sa.select(*(columns.get(name, sa.null()).label(name) for name in ResultSummary._fields))


def _match_side(run: Run, side: Side) -> Condition:
    is_in_run = jobs.c.run_id == run.id
    return is_in_run & (jobs.c.side == side) if run.comparison else is_in_run
