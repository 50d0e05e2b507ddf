"""Plans runs without a toolchain: the answer of the `resolve` task is faked."""

from tvmci.planning.plan_builder import Resolution, build_plan
from tvmci.planning.planner import Planner
from tvmci.planning.request import PlanRequest
from tvmci_worker.protocol.resources import Inventory
from tvmci_worker.protocol.toolchain_tasks import PipelineResolution, ResolveResponse, TargetResolution
from tvmci_worker.protocol.workload import ResolvedTargetMap

WORKER = Inventory(
    name="worker",
    arch="x86_64",
    cpu_model="Test CPU",
    cpu_features=[],
    cores=[[0]],
    memory_bytes=8 << 30,
    gpus=[],
)


def read_spec(*paths, **request_fields):
    return Planner(PlanRequest(paths=list(paths), **request_fields)).read_spec()


def create_resolve_response(spec):
    """Accept every pipeline, and resolve each target to its `kind` without attributes."""
    targets = []
    for target in spec.targets.values():
        config = {"kind": target.tree["kind"]}
        targets.append(TargetResolution(ResolvedTargetMap(devices={"cpu": config}, host=config)))
    return ResolveResponse(targets=targets, pipelines=[PipelineResolution() for _ in spec.pipelines])


def plan_spec(spec, tests=None):
    resolution = Resolution(create_resolve_response(spec), WORKER)
    return build_plan(spec, resolution, {WORKER.name: WORKER}, tests or {})


def plan_jobs(*paths, **request_fields):
    """Return the jobs of a request as one list, with both sides of a comparison."""
    plan = plan_spec(read_spec(*paths, **request_fields))
    return [job for sides in plan.jobs for job in sides]


def plan_workload_names(*paths, **request_fields):
    return [job.workload.name for job in plan_jobs(*paths, **request_fields)]
