"""Has the toolchains check a run's targets and pipelines, before any job is planned."""

import asyncio

from tvmci.execution.context import ExecutionContext
from tvmci.execution.job_tasks import describe_pipeline, register_files
from tvmci.model.job import Pipeline
from tvmci.model.side import BySide
from tvmci.planning.plan_builder import Resolution, check_resolution
from tvmci.planning.run_spec import RunSpec
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.resources import TOOL_LIMITS, ResourceRequest
from tvmci_worker.protocol.task import Task, TaskOutcome
from tvmci_worker.protocol.toolchain import Toolchain
from tvmci_worker.protocol.toolchain_tasks import ResolveRequest, ResolveResponse, TargetResolution


async def resolve_spec(
    context: ExecutionContext, toolchains: BySide[Toolchain], spec: RunSpec
) -> Resolution | None:
    """Check `spec` against each distinct toolchain, and return the head's resolution.

    Returns None if `spec` has only tests. Raises `UsageError` for a rejected target or pipeline.
    """
    if not spec.job_count:
        return None
    toolchains_by_name = {toolchain.name: toolchain for toolchain in toolchains}
    resolution = None
    for name, toolchain in toolchains_by_name.items():
        resolution = await _resolve_with_toolchain(context, toolchain, spec)
        check_resolution(spec, resolution.response, name if len(toolchains_by_name) > 1 else None)
    return resolution


async def _resolve_with_toolchain(
    context: ExecutionContext, toolchain: Toolchain, spec: RunSpec
) -> Resolution:
    groups = _group_pipelines(list(spec.pipelines.values()))
    outcomes = await asyncio.gather(*(_run_resolve_task(context, toolchain, spec, group) for group in groups))
    responses = [outcome.get_response() for outcome in outcomes]

    pipelines_by_name = {}
    for group, response in zip(groups, responses, strict=True):
        for pipeline, pipeline_resolution in zip(group, response.pipelines, strict=True):
            pipelines_by_name[pipeline.name] = pipeline_resolution
    resolutions_by_target = zip(*(response.targets for response in responses), strict=True)
    merged = ResolveResponse(
        targets=[_choose_target_resolution(resolutions) for resolutions in resolutions_by_target],
        pipelines=[pipelines_by_name[name] for name in spec.pipelines],
    )
    return Resolution(response=merged, worker=context.executor.workers[outcomes[0].worker])


def _group_pipelines(pipelines: list[Pipeline]) -> list[list[Pipeline]]:
    """Group `pipelines` by task. One that runs Python gets a process, where it may add a target kind."""
    declarative = [pipeline for pipeline in pipelines if not pipeline.runs_python]
    groups = [declarative] if declarative else []
    groups.extend([pipeline] for pipeline in pipelines if pipeline.runs_python)
    return groups


def _choose_target_resolution(resolutions: tuple[TargetResolution, ...]) -> TargetResolution:
    """Return the first of one target's `resolutions` that accepts it, or else the first error."""
    return next((resolution for resolution in resolutions if resolution.error is None), resolutions[0])


async def _run_resolve_task(
    context: ExecutionContext, toolchain: Toolchain, spec: RunSpec, pipelines: list[Pipeline]
) -> TaskOutcome[ResolveResponse]:
    runs_python = pipelines[0].runs_python
    if runs_python:
        register_files(context.executor, pipelines[0])
    request = ResolveRequest(
        targets=[target.tree for target in spec.targets.values()],
        pipelines=[describe_pipeline(pipeline) for pipeline in pipelines],
    )
    task = Task(
        request=request,
        toolchain=toolchain,
        limits=TOOL_LIMITS,
        blobs=pipelines[0].digests if runs_python else {},
        resources=ResourceRequest(is_lightweight=True),
        shares_process=not runs_python,
    )
    outcome = await context.retry_policy.run_task(context.executor, task)
    if outcome.failure:
        raise UsageError(f"TVM failed on one of the targets or pipelines: {outcome.failure.message}")
    return outcome
