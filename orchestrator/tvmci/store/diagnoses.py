"""Stores what has been found out about a result, as JSON whose keys are a format."""

from datetime import UTC, datetime

import sqlalchemy as sa

from tvmci.model.diagnosis import (
    Bisection,
    BisectionStep,
    Diagnosis,
    Explanation,
    IrDiff,
    KernelTiming,
    Reduction,
    Reproducer,
    StepVerdict,
)
from tvmci.model.result import ResultId
from tvmci.store.database import Database
from tvmci.store.schema import alerts, diagnoses, findings
from tvmci.store.statements import upsert_rows
from tvmci_worker.protocol.json_codec import JsonObject


def read_diagnosis(database: Database, result_id: ResultId) -> Diagnosis:
    """Return the diagnosis of `result_id`, which is empty if none is stored."""
    query = sa.select(diagnoses.c.found).where(
        diagnoses.c.run_id == result_id.run_id, diagnoses.c.job == result_id.job_number
    )
    with database.transaction() as connection:
        stored = connection.scalar(query)
    return decode_diagnosis(stored) if stored else Diagnosis(result_id)


def save_diagnosis(database: Database, diagnosis: Diagnosis, headline: str) -> None:
    """Store or replace `diagnosis`. The alerts that cite its result get `headline`, unless it is empty."""
    row = {
        "run_id": diagnosis.result_id.run_id,
        "job": diagnosis.result_id.job_number,
        "made_at": datetime.now(UTC),
        "found": encode_diagnosis(diagnosis),
    }
    with database.transaction(write=True) as connection:
        upsert_rows(connection, diagnoses, [row])
        if headline:
            alert_ids = sa.select(findings.c.alert_id).where(findings.c.result == str(diagnosis.result_id))
            connection.execute(sa.update(alerts).where(alerts.c.id.in_(alert_ids)).values(diagnosis=headline))


def encode_diagnosis(diagnosis: Diagnosis) -> JsonObject:
    """Return the value of `diagnoses.found`."""
    return {
        "result": str(diagnosis.result_id),
        "bisection": _encode_bisection(diagnosis.bisection) if diagnosis.bisection else None,
        "explanation": _encode_explanation(diagnosis.explanation) if diagnosis.explanation else None,
        "reduction": _encode_reduction(diagnosis.reduction) if diagnosis.reduction else None,
        "reproducer": _encode_reproducer(diagnosis.reproducer) if diagnosis.reproducer else None,
    }


def decode_diagnosis(stored: JsonObject) -> Diagnosis:
    return Diagnosis(
        result_id=ResultId.parse(stored["result"]),
        bisection=_decode_bisection(stored["bisection"]) if stored["bisection"] else None,
        explanation=_decode_explanation(stored["explanation"]) if stored["explanation"] else None,
        reduction=_decode_reduction(stored["reduction"]) if stored["reduction"] else None,
        reproducer=_decode_reproducer(stored["reproducer"]) if stored["reproducer"] else None,
    )


def _encode_bisection(bisection: Bisection) -> JsonObject:
    steps = [
        {"revision": step.revision, "verdict": step.verdict, "why": step.reason} for step in bisection.steps
    ]
    return {
        "last_good": bisection.last_good,
        "first_bad": bisection.first_bad,
        "subject": bisection.subject,
        "remaining": bisection.remaining,
        "steps": steps,
        "problem": bisection.problem,
        "is_finished": bisection.is_finished,
    }


def _decode_bisection(stored: JsonObject) -> Bisection:
    steps = [
        BisectionStep(revision=step["revision"], verdict=StepVerdict(step["verdict"]), reason=step["why"])
        for step in stored["steps"]
    ]
    return Bisection(
        last_good=stored["last_good"],
        first_bad=stored["first_bad"],
        subject=stored["subject"],
        remaining=stored["remaining"],
        steps=steps,
        problem=stored["problem"],
        is_finished=stored.get("is_finished", True),  # migration 0006 adds it only where it is false
    )


def _encode_explanation(explanation: Explanation) -> JsonObject:
    diffs = [
        {"function": diff.function, "after": diff.after_pass, "text": diff.text} for diff in explanation.diffs
    ]
    return {
        "toolchains": explanation.toolchains,
        "summary": explanation.summary,
        "operator": explanation.operator,
        "stage": explanation.stage,
        "kernel": explanation.kernel,
        "kernels": [_encode_kernel_timing(timing) for timing in explanation.kernels],
        "passes": explanation.pass_times_s,
        "diffs": diffs,
    }


def _decode_explanation(stored: JsonObject) -> Explanation:
    diffs = [
        IrDiff(function=diff["function"], after_pass=diff["after"], text=diff["text"])
        for diff in stored["diffs"]
    ]
    return Explanation(
        toolchains=stored["toolchains"],
        summary=stored["summary"],
        operator=stored["operator"],
        stage=stored["stage"],
        kernel=stored["kernel"],
        kernels=[_decode_kernel_timing(timing) for timing in stored["kernels"]],
        pass_times_s=stored["passes"],
        diffs=diffs,
    )


def _encode_kernel_timing(timing: KernelTiming) -> JsonObject:
    return {
        "name": timing.name,
        "calls": timing.call_count,
        "seconds": timing.head_s,
        "base_seconds": timing.base_s,
        "interval": timing.interval,
        "is_suspect": timing.is_suspect,
    }


def _decode_kernel_timing(stored: JsonObject) -> KernelTiming:
    return KernelTiming(
        name=stored["name"],
        call_count=stored["calls"],
        head_s=stored["seconds"],
        base_s=stored["base_seconds"],
        interval=tuple(stored["interval"]) if stored["interval"] else None,
        is_suspect=stored["is_suspect"],
    )


def _encode_reduction(reduction: Reduction) -> JsonObject:
    return {
        "nodes_before": reduction.original_node_count,
        "nodes": reduction.nodes,
        "compilations": reduction.compilation_count,
        "status": reduction.status,
        "message": reduction.message,
    }


def _decode_reduction(stored: JsonObject) -> Reduction:
    return Reduction(
        original_node_count=stored["nodes_before"],
        nodes=stored["nodes"],
        compilation_count=stored["compilations"],
        status=stored["status"],
        message=stored["message"],
    )


def _encode_reproducer(reproducer: Reproducer) -> JsonObject:
    return {
        "outcomes": reproducer.outcomes,
        "is_faithful": reproducer.is_faithful,
        "variables": reproducer.variables,
    }


def _decode_reproducer(stored: JsonObject) -> Reproducer:
    return Reproducer(
        outcomes=stored["outcomes"], is_faithful=stored["is_faithful"], variables=stored["variables"]
    )
