"""Expands a `RunSpec` into numbered jobs, once a toolchain has resolved its targets and pipelines."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tvmci.model.job import DeviceClass, Job, JobKey, JobSettings, TargetMap, TestJob, Workload, WorkloadJob
from tvmci.model.run import Plan
from tvmci.model.side import BySide, Side
from tvmci.planning.limits import get_default_limits
from tvmci.planning.run_spec import RunSpec, WorkloadEntry
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.resources import Inventory, ResourceRequest
from tvmci_worker.protocol.target_parser import format_target_map
from tvmci_worker.protocol.toolchain_tasks import ResolveResponse


@dataclass(frozen=True)
class Resolution:
    """A toolchain's `response` about the targets and pipelines of a spec, in their order, and who gave it."""

    response: ResolveResponse
    worker: Inventory


@dataclass(frozen=True, slots=True)
class _JobPosition:
    """Where a job stands in its run."""

    number: int
    side: Side | None = None
    peer_number: int | None = None


def check_resolution(spec: RunSpec, response: ResolveResponse, toolchain_name: str | None = None) -> None:
    """Raise `UsageError`, with one line for each pipeline and target of `spec` that `response` rejects.

    Pass `toolchain_name` if the run has two toolchains, so that the lines say which one rejected it.
    """
    problems = []
    for name, pipeline_resolution in zip(spec.pipelines, response.pipelines, strict=True):
        if pipeline_resolution.error is not None:
            problems.append(f"pipeline {name!r}: {pipeline_resolution.error}")
    for target, target_resolution in zip(spec.targets.values(), response.targets, strict=True):
        if target_resolution.error is not None:
            reason = spec.target_hints.get(target.label, target_resolution.error)
            problems.append(f"target {target.label!r}: {reason}")
    if problems:
        prefix = f"with {toolchain_name}, " if toolchain_name else ""
        raise UsageError("\n".join(prefix + problem for problem in problems))


def build_plan(
    spec: RunSpec,
    resolution: Resolution | None,
    workers: Mapping[str, Inventory],
    tests: Mapping[str, DeviceClass],
) -> Plan:
    """Return the plan of the workloads of `spec`, followed by the collected `tests`, given by node id.

    `resolution` must have passed `check_resolution`; it is None if `spec` has no workloads. The smallest of
    `workers` decides the default memory limit. Raises `UsageError` if two workloads have the same name, or if
    the known-failures file calls a target by its name in the suite.
    """
    targets = _create_target_maps(spec, resolution) if resolution else {}
    target_names = _choose_target_names(spec, targets)
    _check_known_failure_headings(spec, targets, target_names)
    _check_unique_names(spec.entries)

    min_memory_bytes = min(worker.memory_bytes for worker in workers.values())
    jobs = _create_workload_jobs(spec, targets, get_default_limits(min_memory_bytes).memory_bytes)
    for node_id, device_class in tests.items():
        jobs.append(_create_test_jobs(spec, node_id, device_class, index=len(jobs)))
    for device_class in sorted(set(tests.values())):
        target_names[device_class.value] = device_class.value

    return Plan(
        title=spec.title,
        jobs=jobs,
        target_names=target_names,
        known_failures_path=spec.known_failures_path,
        kind=spec.kind,
        request_key=spec.request_key,
        label=spec.label,
        comparison=spec.comparison,
        repeat_command=spec.repeat_command,
        project=spec.project if tests else None,
        is_partial=spec.selected_keys is not None,
    )


def _create_target_maps(spec: RunSpec, resolution: Resolution) -> dict[str, TargetMap]:
    """Return the resolved targets, by their keys in `spec.targets`."""
    target_maps = {}
    for (key, target), resolved in zip(spec.targets.items(), resolution.response.targets, strict=True):
        assert resolved.target_map is not None, "check_resolution rejects this"
        definition = resolved.target_map.to_json()
        requirements = resolved.requirements
        target_maps[key] = TargetMap(
            text=format_target_map(definition, target.is_build_only, target.board_name),
            definition=definition,
            is_build_only=target.is_build_only,
            resources=ResourceRequest(
                arch=requirements.arch,
                cpu_features=requirements.cpu_features,
                devices=requirements.devices,
                cpu_model=resolution.worker.cpu_model if requirements.requires_same_cpu_model else None,
            ),
            board=spec.boards[target.board_name] if target.board_name and not target.is_build_only else None,
        )
    return target_maps


def _choose_target_names(spec: RunSpec, targets: dict[str, TargetMap]) -> dict[str, str]:
    """Return the display name of each canonical text: its first label, if that is shorter than the text."""
    names: dict[str, str] = {}
    for key, target in targets.items():
        names.setdefault(target.text, min(target.text, spec.targets[key].label, key=len))
    return names


def _check_known_failure_headings(
    spec: RunSpec, targets: dict[str, TargetMap], target_names: dict[str, str]
) -> None:
    """Reject a heading that has a target's name for its text, since it would silently match no job."""
    problems = []
    for key, target in targets.items():
        label = spec.targets[key].label
        if label in spec.suspect_headings and label not in target_names:
            problems.append(
                f"{spec.known_failures_path} goes by a target's text: write {target.text!r} for {label!r}"
            )
    if problems:
        raise UsageError("\n".join(problems))


def _check_unique_names(entries: Iterable[WorkloadEntry]) -> None:
    workloads_by_name: dict[str, Workload] = {}
    for entry in entries:
        workload = entry.workload
        if workloads_by_name.setdefault(workload.name, workload) != workload:
            raise UsageError(f"two workloads are called {workload.name!r}; give one a `name` in the suite")


def _get_positions(spec: RunSpec, index: int) -> list[_JobPosition]:
    """Return the position of each side, the base first, for item `index` of `Plan.jobs`."""
    if spec.comparison is None:
        return [_JobPosition(number=index + 1)]
    base_number = 2 * index + 1
    head_number = base_number + 1
    return [
        _JobPosition(number=base_number, side=Side.BASE, peer_number=head_number),
        _JobPosition(number=head_number, side=Side.HEAD, peer_number=base_number),
    ]


def _create_workload_jobs(
    spec: RunSpec, targets: dict[str, TargetMap], default_memory_bytes: int
) -> list[BySide[Job]]:
    """Create the selected jobs. If two entries give the same job, the later one replaces it in place."""

    @functools.cache  # so that jobs with equal settings share one object
    def apply_default_memory(settings: JobSettings) -> JobSettings:
        memory_bytes = settings.limits.memory_bytes or max(default_memory_bytes, settings.worker_memory_bytes)
        return replace(settings, limits=replace(settings.limits, memory_bytes=memory_bytes))

    indices_by_key: dict[JobKey, int] = {}
    jobs_by_key: dict[JobKey, BySide[Job]] = {}
    for entry in spec.entries:
        settings = apply_default_memory(entry.settings)
        known_statuses = {(known.target, known.pipeline): known.status for known in entry.known_failures}
        for target_key, pipeline_name in itertools.product(entry.target_keys, entry.pipeline_names):
            key = JobKey(entry.workload.name, targets[target_key].text, pipeline_name)
            if spec.selected_keys is not None and key not in spec.selected_keys:
                continue
            index = indices_by_key.setdefault(key, len(indices_by_key))
            side_jobs: list[Job] = []
            for position in _get_positions(spec, index):
                target = targets[target_key]
                pipeline = spec.pipelines[pipeline_name]
                if position.side is Side.HEAD:
                    target = targets[spec.head_target_key or target_key]
                    pipeline = spec.pipelines[spec.head_pipeline_name or pipeline_name]
                side_jobs.append(
                    WorkloadJob(
                        number=position.number,
                        side=position.side,
                        peer_number=position.peer_number,
                        known_status=known_statuses.get((target.text, pipeline.name)),
                        workload=entry.workload,
                        target=target,
                        pipeline=pipeline,
                        settings=settings,
                    )
                )
            jobs_by_key[key] = BySide.from_sequence(side_jobs)
    return list(jobs_by_key.values())


def _create_test_jobs(spec: RunSpec, node_id: str, device_class: DeviceClass, index: int) -> BySide[Job]:
    side_jobs: list[Job] = [
        TestJob(
            number=position.number,
            side=position.side,
            peer_number=position.peer_number,
            known_status=spec.known_test_statuses.get(node_id),
            project_name=spec.project.name if spec.project else "",
            node_id=node_id,
            device_class=device_class,
        )
        for position in _get_positions(spec, index)
    ]
    return BySide.from_sequence(side_jobs)
