"""Repeats a build while recording each pass, and compares the IR of a comparison's two sides."""

import asyncio
import gzip
import json
from dataclasses import dataclass, replace

from tvmci.analysis.ir_diff import create_diffs, find_first_difference
from tvmci.diagnosis.rerunner import JobRerunner, get_build_task
from tvmci.execution.job_record import JobRecord
from tvmci.model.diagnosis import IrDiff
from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.build_tasks import BuildRequest, BuildResponse, TraceRequest, TraceStep
from tvmci_worker.protocol.failure import CODE_GENERATION_STAGE, IMPORTER_STAGE
from tvmci_worker.protocol.json_codec import decode
from tvmci_worker.protocol.task import EmptyResponse, Task

RUNTIME_STAGE = "the runtime"

_MAX_DIFF_COUNT = 4
_TRACE_TIMEOUT_FACTOR = 4  # printing the IR is slow
_SENTENCES_BY_STAGE = {
    RUNTIME_STAGE: "Both sides build the same code, so any difference is in the runtime.",
    CODE_GENERATION_STAGE: "No pass's IR differs, so the difference is in constants or code generation.",
    IMPORTER_STAGE: "The IR differs as soon as it is imported.",
}


@dataclass(frozen=True, kw_only=True)
class IrComparison:
    """Both sides' traces, and the first stage after which they differ; None if a trace failed."""

    base_steps: list[TraceStep]
    head_steps: list[TraceStep]
    stage: str | None
    diffs: list[IrDiff]

    @property
    def summary(self) -> str:
        """One sentence that says where the sides differ, or "" if that is unknown."""
        if self.stage is None:
            return ""
        return _SENTENCES_BY_STAGE.get(self.stage, f"The IR first differs after {self.stage}.")


def create_trace_task(build_task: Task[BuildResponse], *, record_ir: bool) -> Task[EmptyResponse]:
    """Return a task that repeats `build_task` and reports each stage, with the same limits."""
    return build_task.with_request(
        TraceRequest(build=build_task.get_request(BuildRequest), record_ir=record_ir)
    )


async def trace_build(rerunner: JobRerunner, record: JobRecord, *, record_ir: bool = True) -> list[TraceStep]:
    """Return the steps of the job's build, or an empty list if it fails this time."""
    build_task = get_build_task(record)
    if build_task is None:
        return []
    limits = replace(build_task.limits, timeout_s=_TRACE_TIMEOUT_FACTOR * build_task.limits.timeout_s)
    outcome = await rerunner.run_task(
        replace(create_trace_task(build_task, record_ir=record_ir), limits=limits)
    )
    if outcome.failure:
        return []
    path = await rerunner.context.executor.fetch_blob(outcome.blobs[blob_names.TRACE_STEPS])
    return await asyncio.to_thread(_read_steps, path)


async def compare_ir(rerunner: JobRerunner, base: JobRecord, head: JobRecord) -> IrComparison:
    """Trace both sides' builds, and find the first stage after which they differ."""
    base_steps, head_steps = await asyncio.gather(trace_build(rerunner, base), trace_build(rerunner, head))
    stage = None
    diffs = []
    if base.artifact_blobs == head.artifact_blobs:
        stage = RUNTIME_STAGE
    elif difference := await asyncio.to_thread(find_first_difference, base_steps, head_steps):
        stage = difference.pass_name
        diffs = create_diffs(difference)[:_MAX_DIFF_COUNT]
    elif base_steps and head_steps:
        stage = CODE_GENERATION_STAGE
    return IrComparison(base_steps=base_steps, head_steps=head_steps, stage=stage, diffs=diffs)


def _read_steps(path: str) -> list[TraceStep]:
    with gzip.open(path) as file:
        return decode(list[TraceStep], json.load(file))
