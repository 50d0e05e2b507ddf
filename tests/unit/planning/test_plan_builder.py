"""How a run's spec and a toolchain's resolution become numbered jobs."""

import json
from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from tests.support.planning import WORKER, create_resolve_response, plan_jobs, plan_spec, read_spec
from tests.support.samples import save_model, write_file
from tvmci.model.comparison import ComparisonKind, ComparisonSpec
from tvmci.model.job import DeviceClass, JobKey, JobKind
from tvmci.model.run import RunKind
from tvmci.model.side import Side
from tvmci.planning.plan_builder import Resolution, build_plan, check_resolution
from tvmci.planning.request import WorkloadOverrides
from tvmci.planning.run_spec import RunSpec
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.toolchain_tasks import (
    PipelineResolution,
    ResolveResponse,
    TargetRequirements,
    TargetResolution,
)

KNOWN_FAILURES_PATH = "tvmci-known-failures.toml"


@pytest.fixture(autouse=True)
def models(private_home):
    save_model("a.onnx")
    save_model("b.onnx")


def create_comparison(kind, base, head):
    return ComparisonSpec(kind=kind, base=base, head=head, threshold=0.02)


def test_jobs_are_numbered_by_workload_then_target_then_pipeline():
    jobs = plan_jobs("a.onnx", targets=["llvm", "c"], pipelines=["default", "fused"])

    assert [(job.number, job.target.text, job.pipeline.name) for job in jobs] == [
        (1, "llvm", "default"),
        (2, "llvm", "fused"),
        (3, "c", "default"),
        (4, "c", "fused"),
    ]
    assert {(job.side, job.peer_number) for job in jobs} == {(None, None)}


def test_compared_jobs_name_their_side_and_peer_and_have_their_own_known_status():
    write_file(KNOWN_FAILURES_PATH, '[llvm.fused]\nb = "crash"')

    jobs = plan_jobs(".", comparison=create_comparison(ComparisonKind.PIPELINE, "default", "fused"))

    assert [(job.number, job.side, job.peer_number, job.key.names, job.known_status) for job in jobs] == [
        (1, Side.BASE, 2, ("a", "llvm", "default"), None),
        (2, Side.HEAD, 1, ("a", "llvm", "fused"), None),
        (3, Side.BASE, 4, ("b", "llvm", "default"), None),
        (4, Side.HEAD, 3, ("b", "llvm", "fused"), Status.CRASH),
    ]


def test_compared_targets_replace_those_of_the_suite():
    write_file("tvmci.toml", 'targets = { cpu = "llvm", source = "c", other = "opencl" }')
    jobs = plan_jobs("a.onnx", comparison=create_comparison(ComparisonKind.TARGET, "source", "cpu"))
    assert [job.target.text for job in jobs] == ["c", "llvm"]


def test_a_compared_toolchain_is_stored_without_its_password():
    comparison = create_comparison(ComparisonKind.TOOLCHAIN, "git:https://me:pw@host.test/tvm@v1", "current")
    assert read_spec(".", comparison=comparison).comparison.base == "git:https://host.test/tvm@v1"


def test_a_later_entry_replaces_the_same_job_at_its_position():
    write_file("tvmci.toml", 'workloads = [{ path = "*.onnx" }, { path = "a.onnx", timeout = 9 }]')
    jobs = plan_jobs()
    assert [(job.number, job.workload.name, job.settings.limits.timeout_s) for job in jobs] == [
        (1, "a", 9),
        (2, "b", 300),
    ]


def test_two_workloads_with_the_same_name_are_rejected():
    write_file("tvmci.toml", 'workloads = [{ path = "*.onnx", name = "same" }]')
    write_file("b.onnx", "another model")
    with pytest.raises(UsageError, match="two workloads are called 'same'"):
        plan_jobs()


@pytest.mark.parametrize(
    ("overrides", "expected_bytes"),
    [
        (WorkloadOverrides(), WORKER.memory_bytes // 2),
        (WorkloadOverrides(worker_memory_bytes=7 << 30), 7 << 30),
        (WorkloadOverrides(worker_memory_bytes=7 << 30, memory_bytes=1 << 30), 1 << 30),
    ],
)
def test_the_memory_limit_defaults_to_half_of_the_smallest_worker(overrides, expected_bytes):
    spec = read_spec(".", overrides=overrides)
    workers = {"small": WORKER, "large": replace(WORKER, memory_bytes=1 << 40)}

    first, second = build_plan(spec, Resolution(create_resolve_response(spec), WORKER), workers, {}).jobs

    assert first.head.settings.limits.memory_bytes == expected_bytes
    assert first.head.settings is second.head.settings


def test_a_target_that_needs_the_resolving_cpu_is_pinned_to_its_model():
    spec = read_spec("a.onnx")
    response = create_resolve_response(spec)
    requirements = TargetRequirements(arch="x86_64", cpu_features=["avx2"], requires_same_cpu_model=True)
    response = replace(response, targets=[replace(response.targets[0], requirements=requirements)])

    [sides] = build_plan(spec, Resolution(response, WORKER), {WORKER.name: WORKER}, {}).jobs

    resources = sides.head.target.resources
    assert (resources.arch, resources.cpu_features, resources.cpu_model) == ("x86_64", ["avx2"], "Test CPU")


def test_a_target_is_displayed_by_its_name_if_that_is_shorter():
    write_file("tvmci.toml", 'targets = { cpu = "llvm", source = "c" }')
    assert plan_spec(read_spec()).target_names == {"llvm": "cpu", "c": "c"}


def test_selected_keys_give_a_partial_plan_that_is_numbered_from_one():
    keys = frozenset({JobKey("b", "llvm", "default"), JobKey.for_test("t.py::test", DeviceClass.CPU)})
    spec = replace(read_spec("."), selected_keys=keys, kind=RunKind.FOLLOW_UP, request_key="12")

    plan = plan_spec(spec)

    assert [(sides.head.number, sides.head.workload.name) for sides in plan.jobs] == [(1, "b")]
    assert (plan.is_partial, plan.kind, plan.request_key) == (True, RunKind.FOLLOW_UP, "12")
    assert spec.selected_node_ids == {"t.py::test"}


def test_tests_follow_the_workloads():
    write_file("tvmci.toml", 'tests.name = "project"\nworkloads = [{ path = "a.onnx" }]')
    write_file(KNOWN_FAILURES_PATH, '[cpu.pytest]\n"t.py::test" = "fail"')
    spec = read_spec(comparison=create_comparison(ComparisonKind.TOOLCHAIN, "0.26.0", "current"))

    plan = plan_spec(spec, tests={"t.py::test": DeviceClass.GPU})

    _, test_sides = plan.jobs
    assert [(job.number, job.side, job.peer_number) for job in test_sides] == [
        (3, Side.BASE, 4),
        (4, Side.HEAD, 3),
    ]
    assert test_sides.head.key == JobKey("t.py::test", "gpu", "pytest", JobKind.TEST)
    assert (test_sides.head.project_name, test_sides.head.known_status) == ("project", Status.FAIL)
    assert plan.target_names["gpu"] == "gpu"
    assert plan_spec(spec).project is None


def test_known_failures_under_a_targets_name_are_not_silently_ignored():
    write_file("tvmci.toml", 'targets.cpu = "llvm"')
    write_file(KNOWN_FAILURES_PATH, '[cpu.default]\na = "error"')
    with pytest.raises(UsageError, match="write 'llvm' for 'cpu'"):
        plan_jobs()


def test_known_test_failures_may_share_a_heading_with_a_targets_name():
    write_file("tvmci.toml", 'targets.cpu = "llvm"')
    write_file(KNOWN_FAILURES_PATH, '[cpu.pytest]\na = "fail"')
    assert [job.known_status for job in plan_jobs()] == [None, None]


def test_every_rejection_is_reported_with_its_toolchain():
    write_file("tvmci.toml", 'targets.server = "llvm"')
    spec = read_spec(targets=["servr", "zzz"])
    response = ResolveResponse(
        targets=[TargetResolution(error="no such kind")] * 2, pipelines=[PipelineResolution(error="bad pass")]
    )

    with pytest.raises(UsageError) as raised:
        check_resolution(spec, response, "0.26.0")

    assert str(raised.value).splitlines() == [
        "with 0.26.0, pipeline 'default': bad pass",
        "with 0.26.0, target 'servr': the suite defines no such target; the nearest is 'server'",
        "with 0.26.0, target 'zzz': no such kind",
    ]


def test_a_spec_survives_a_round_trip_through_json():
    write_file(
        "tvmci.toml",
        """
        tests.name = "project"
        workloads = [{ path = "*.onnx", worker_labels = "fast" }]
        targets.pi = "llvm -mcpu=x -board=key@tracker.test:1"
        pipelines.fold = ["FoldConstant"]
        """,
    )
    write_file(KNOWN_FAILURES_PATH, '[llvm.fold]\na = "error"\n[cpu.pytest]\n"t.py::test" = "fail"')
    spec = read_spec(comparison=create_comparison(ComparisonKind.TOOLCHAIN, "0.26.0", "current"))
    spec = replace(spec, selected_keys=frozenset({JobKey.for_test("t.py::test", DeviceClass.CPU)}))
    adapter = TypeAdapter(RunSpec)

    restored = adapter.validate_python(json.loads(adapter.dump_json(spec)))

    assert restored == spec
    assert restored.selected_node_ids == {"t.py::test"}
    assert restored.entries[0].known_failures[0].status is Status.ERROR


def test_a_targets_key_has_the_value_that_released_nights_were_stored_with():
    assert read_spec("a.onnx").entries[0].target_keys == ["5607d96fba3c"]
