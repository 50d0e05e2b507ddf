"""One result in full."""

import statistics
from dataclasses import dataclass
from typing import Annotated

from fastapi import HTTPException, Path

from tvmci.common.text import escape_unprintable
from tvmci.dashboard.parameters import TEMPLATE_ONLY, DatabaseParameter
from tvmci.dashboard.views.runs import RunRow, create_run_row, resolve_run
from tvmci.model.comparison import Comparison
from tvmci.model.diagnosis import Diagnosis
from tvmci.model.result import Result, ResultId
from tvmci.model.side import Side
from tvmci.reports.changes import get_build_changes
from tvmci.reports.commands import format_repeat_command, format_repro_command
from tvmci.reports.diagnosis_documents import DiagnosisDocument, create_diagnosis_document
from tvmci.reports.document_builder import create_change_document
from tvmci.reports.documents import ChangeDocument
from tvmci.reports.facts import list_result_facts
from tvmci.store.diagnoses import read_diagnosis
from tvmci.store.job_histories import find_tracked_job_id
from tvmci.store.results import read_result
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.status import Phase, Status


@dataclass(frozen=True, kw_only=True)
class LatencyDetails:
    """The seconds that one call took in each sample, and the conditions of the timing."""

    samples_s: list[float]
    circumstances: JsonObject

    @property
    def median_s(self) -> float:
        return statistics.median(self.samples_s)


@dataclass(frozen=True, kw_only=True)
class ComparisonDetails:
    """`change` is about correctness, or latency. `builds` has `compile_time`, `peak_memory` and `tuning`."""

    change: ChangeDocument
    same_code: bool
    builds: dict[str, ChangeDocument]


@dataclass(frozen=True, kw_only=True)
class ResultDetails:
    """All that is stored of a result. Only the head side has a `comparison`."""

    run: int
    job: int
    workload: str
    target: str
    pipeline: str
    toolchain: str
    status: Status
    known: Status | None
    worker: str | None
    phase: Phase | None
    message: str
    cause: str | None
    signal: str | None
    attempts: int
    build_cached: bool
    reference: str | None
    max_abs_error: float | None
    max_rel_error: float | None
    phases_s: dict[str, float]
    peak_bytes: int | None
    artifact: str | None
    artifact_bytes: int | None
    latency: LatencyDetails | None
    passes: list[str]
    kernels: dict[str, list[str]]
    operators: list[str]
    mismatches: list[JsonObject]
    traceback: str
    log: str
    side: Side | None
    comparison: ComparisonDetails | None
    is_test: Annotated[bool, TEMPLATE_ONLY]


@dataclass(frozen=True, kw_only=True)
class ResultResponse:
    """A result, with the `command` that repeats it and the command, `repro`, that writes a reproducer."""

    id: str
    run: RunRow
    result: ResultDetails
    facts: dict[str, str]
    command: str
    other_side: str | None
    series: int | None
    repro: str | None
    diagnosis: DiagnosisDocument
    stored_diagnosis: Annotated[Diagnosis, TEMPLATE_ONLY]


def get_result(
    database: DatabaseParameter,
    result_name: Annotated[str, Path(alias="result", pattern=r"^\d{1,9}-\d{1,9}$")],
) -> ResultResponse:
    """One result in full, by its id, such as 12-3."""
    result_id = ResultId.parse(result_name)
    counted = resolve_run(database, str(result_id.run_id))
    run = counted.run
    result = read_result(database, run, result_id.job_number)
    if result is None:
        if 1 <= result_id.job_number <= run.job_count:
            raise HTTPException(404, f"{result_name} has not finished yet.")
        raise HTTPException(404, f"There is no result {result_name}.")
    diagnosis = read_diagnosis(database, result.id)
    return ResultResponse(
        id=str(result.id),
        run=create_run_row(counted),
        result=_create_result_details(result),
        facts=list_result_facts(run, result),
        command=escape_unprintable(format_repeat_command(run, result)),
        other_side=str(result.peer_id) if result.peer_id else None,
        series=find_tracked_job_id(database, run.id, result.key),
        repro=f"tvmci repro {result.id}" if format_repro_command(run, result) else None,
        diagnosis=create_diagnosis_document(diagnosis),
        stored_diagnosis=diagnosis,
    )


def _create_result_details(result: Result) -> ResultDetails:
    latency = None
    if result.latency:
        latency = LatencyDetails(samples_s=result.latency.samples_s, circumstances=result.latency.metadata)
    return ResultDetails(
        run=result.run_id,
        job=result.job_number,
        workload=result.workload,
        target=result.target,
        pipeline=result.pipeline,
        toolchain=result.toolchain,
        status=result.status,
        known=result.known_status,
        worker=result.worker,
        phase=result.phase,
        message=result.message,
        cause=result.cause,
        signal=result.signal,
        attempts=result.attempt_count,
        build_cached=result.is_build_cached,
        reference=result.reference,
        max_abs_error=result.max_abs_error,
        max_rel_error=result.max_rel_error,
        phases_s=result.phases_s,
        peak_bytes=result.peak_bytes,
        artifact=result.artifact,
        artifact_bytes=result.artifact_bytes,
        latency=latency,
        passes=result.passes,
        kernels=result.kernels,
        operators=result.operators,
        mismatches=result.mismatches,
        traceback=result.traceback,
        log=result.log,
        side=result.side,
        comparison=_create_comparison_details(result.comparison) if result.comparison else None,
        is_test=result.is_test,
    )


def _create_comparison_details(comparison: Comparison) -> ComparisonDetails:
    return ComparisonDetails(
        change=create_change_document(comparison.change),
        same_code=comparison.has_same_code,
        builds={
            name: create_change_document(change) for name, change in get_build_changes(comparison).items()
        },
    )
