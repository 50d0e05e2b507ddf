"""The `resolve` task: checks a run's targets and pipelines against the toolchain, before any job starts."""

from __future__ import annotations

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.toolchain_tasks import (
    PipelineResolution,
    ResolveRequest,
    ResolveResponse,
    TargetResolution,
)
from tvmci_worker.protocol.workload import PipelineDescription
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import TaskFailedError
from tvmci_worker.runner.pipelines import Lowering, check_skipped_passes
from tvmci_worker.runner.target_requirements import get_target_requirements
from tvmci_worker.runner.targets import TargetError, resolve_target_map


def run_task(request: ResolveRequest, context: TaskContext) -> ResolveResponse:
    """Resolve the pipelines first, because a module that one imports can register a kind of target."""
    pipelines = [_resolve_pipeline(pipeline, context) for pipeline in request.pipelines]
    targets = [_resolve_target(tree) for tree in request.targets]
    return ResolveResponse(targets=targets, pipelines=pipelines)


def _resolve_pipeline(pipeline: PipelineDescription, context: TaskContext) -> PipelineResolution:
    try:
        lowering = Lowering(context, pipeline)
        check_skipped_passes(pipeline.skip)
    except TaskFailedError as error:
        staging_prefix = f"{context.scratch_directory}/{blob_names.PIPELINE_PREFIX}"
        return PipelineResolution(error=str(error).replace(staging_prefix, ""))
    return PipelineResolution(options=lowering.pass_context_options)


def _resolve_target(tree: object) -> TargetResolution:
    try:
        target_map = resolve_target_map(tree)
    except TargetError as error:
        return TargetResolution(error=str(error))
    return TargetResolution(target_map=target_map, requirements=get_target_requirements(target_map))
