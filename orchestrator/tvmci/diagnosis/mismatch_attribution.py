"""Finds the stage that causes a mismatch when there is no good toolchain to compare with.

It looks for a change that makes the job pass: skipping one pass, or compiling for plain LLVM. Failing that,
it evaluates the importer's output with NumPy.
"""

import asyncio
from dataclasses import dataclass, replace

from tvmci.diagnosis.rerunner import JobRerunner
from tvmci.diagnosis.tracing import trace_build
from tvmci.execution.job_record import JobRecord
from tvmci.execution.workload_runner import FinishedJob
from tvmci.model.job import TargetMap
from tvmci_worker.protocol.build_tasks import BuildRequest
from tvmci_worker.protocol.diagnosis_tasks import InterpretRequest, InterpretResponse
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.failure import CODE_GENERATION_STAGE, IMPORTER_STAGE
from tvmci_worker.protocol.resources import ResourceRequest
from tvmci_worker.protocol.status import Status

_LEGALIZATION_STAGE = "LegalizeOps or later"
_PLAIN_LLVM = TargetMap(
    text="llvm",
    definition={"devices": {"cpu": {"kind": "llvm"}}, "host": {"kind": "llvm"}},
    is_build_only=False,
    resources=ResourceRequest(),
)


@dataclass(frozen=True)
class Attribution:
    """The stage that is at fault, if it could be told, and the evidence in sentences."""

    stage: str | None
    summary: str


async def attribute_mismatch(rerunner: JobRerunner, finished: FinishedJob) -> Attribution:
    """Find the stage that causes the mismatch of `finished`, which is `rerunner`'s only side."""
    if faulty_passes := await _find_faulty_passes(rerunner, finished.record):
        summary = f"The importer is not at fault: the answer is right without {' or '.join(faulty_passes)}."
        return Attribution(faulty_passes[-1], summary)
    is_plain_llvm = rerunner.jobs.head.target.definition == _PLAIN_LLVM.definition
    if not is_plain_llvm and await _is_passing(
        rerunner.with_jobs(lambda job: replace(job, target=_PLAIN_LLVM))
    ):
        return Attribution(
            CODE_GENERATION_STAGE, "The importer is not at fault: the answer is right for plain llvm."
        )
    if not finished.record.tasks.is_onnx:
        return Attribution(
            None, "No optional pass is at fault. It is the program, or a step that cannot be left out."
        )
    return _attribute_by_interpretation(await _interpret_imported_model(rerunner, finished))


async def _find_faulty_passes(rerunner: JobRerunner, record: JobRecord) -> list[str]:
    """Return each pass that changes the IR and without which the job passes, in the pipeline's order."""
    pass_steps = (await trace_build(rerunner, record))[1:]  # the first step is the importer
    names = list(dict.fromkeys(step.name for step in pass_steps if step.functions))
    are_passing = await asyncio.gather(*(_is_passing(_skip_pass(rerunner, name)) for name in names))
    return [name for name, is_passing in zip(names, are_passing, strict=True) if is_passing]


def _skip_pass(rerunner: JobRerunner, name: str) -> JobRerunner:
    pipeline = rerunner.jobs.head.pipeline
    skipping_pipeline = replace(pipeline, skip=[*pipeline.skip, name])
    return rerunner.with_jobs(lambda job: replace(job, pipeline=skipping_pipeline))


async def _is_passing(rerunner: JobRerunner) -> bool:
    try:
        finished = await rerunner.run_jobs()
    except InfrastructureError:  # the variation cannot run here, such as a target that lacks its linker
        return False
    return finished.head.result.status is Status.PASS


async def _interpret_imported_model(rerunner: JobRerunner, finished: FinishedJob) -> InterpretResponse | None:
    """Return None if the interpreter fails."""
    record = finished.record
    if record.build is None:
        return None
    build_task = record.build.task
    request = InterpretRequest(
        workload=build_task.get_request(BuildRequest).workload,
        data_set_index=finished.result.data_set_index or 0,
        tolerances=record.tasks.tolerances,
    )
    values = await rerunner.find_values(record)
    task = replace(build_task.with_request(request), blobs=build_task.blobs | values.value_blobs)
    return (await rerunner.run_task(task)).response


def _attribute_by_interpretation(response: InterpretResponse | None) -> Attribution:
    if response and response.matches_expected:
        return Attribution(
            _LEGALIZATION_STAGE,
            "The importer is not at fault: what it made is right when NumPy evaluates it. "
            "It is LegalizeOps, or a later step that cannot be left out.",
        )
    if response and not response.compiled_operators:
        summary = "The importer is at fault: what it made is already wrong when NumPy evaluates it."
        return Attribution(IMPORTER_STAGE, summary)
    operators = ", ".join(response.compiled_operators) if response else "its operators"
    return Attribution(
        None, f"No optional pass is at fault. It is the importer, or how TVM lowers {operators}."
    )
