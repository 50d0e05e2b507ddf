"""The stored forms lose nothing, and the ids that are derived from them never change."""

import json
from dataclasses import fields, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.old_databases import read_schema_0005_rows
from tests.support.records import TOOLCHAIN_INFO
from tests.support.stored_runs import COMPARISON_SPEC, PROJECT, WORKER, create_job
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
from tvmci.model.job import JobKey, JobKind, JobSettings, Pipeline, TargetMap, Workload
from tvmci.model.result import ResultId
from tvmci.model.toolchain import ToolchainSpec
from tvmci.store import schema, stored_forms
from tvmci.store.diagnoses import decode_diagnosis, encode_diagnosis
from tvmci.store.job_parts import PartRows
from tvmci.store.row_ids import compute_track_id, compute_tracked_job_id
from tvmci_worker.protocol.resources import Board, Limits, ResourceRequest
from tvmci_worker.protocol.status import TIMED_PHASES
from tvmci_worker.protocol.toolchain import InstallSpec
from tvmci_worker.protocol.workload import DataSetFiles

# No field of these has its default, so that a field which is not stored shows.
WORKLOAD = Workload(
    name="name",
    kind="python",
    main_path="m.py",
    digests={"a": "digest"},
    paths={"a": "/a"},
    data_sets=[DataSetFiles(name="set", inputs=["input"], outputs=["output"])],
    dims={"N": 4},
    is_symbolic=True,
    params={"size": 2},
    seed=3,
    read_error="error",
    call_names=["first", "second"],
    call_name="second",
)
PIPELINE = Pipeline(
    name="name",
    passes=[{"name": "FuseOps"}],
    skip=["FuseTIR"],
    then_default=False,
    exec_mode="compiled",
    imports=["module"],
    function="file.py:function",
    args={"tile": 1},
    opt_level=0,
    config={"option": True},
    database="logs",
    dlight=[{"name": "gpu.Matmul"}],
    files=["file"],
    directory="directory",
    digests={"a": "digest"},
    paths={"a": "/a"},
)
SETTINGS = JobSettings(
    limits=Limits(timeout_s=1.5, memory_bytes=2),
    thread_count=3,
    should_measure=False,
    use_cache=False,
    rtol=0.1,
    atol=0.2,
    worker_memory_bytes=4,
    worker_labels=("label",),
)
TARGET = TargetMap(
    text="text",
    definition={"host": {"kind": "llvm"}},
    is_build_only=True,
    resources=ResourceRequest(
        arch="aarch64", cpu_features=["sve"], devices={"cuda": "sm_90"}, cpu_model="model"
    ),
    board=Board(tracker="tracker:1", key="key", linker=["cc"], deploy=["deploy"]),
)
INSTALL_SPEC = InstallSpec(
    name="name",
    kind="git",
    source="https://example.org/tvm",
    revision="main",
    packages=["package"],
    indexes=["https://example.org/simple"],
    build="build.sh",
    build_image="builder",
    build_env={"CC": "cc"},
    isolation="docker",
    base_image="base",
    cuda=True,
)
DIAGNOSIS = Diagnosis(
    ResultId(12, 3),
    Bisection(
        last_good="a",
        first_bad="b",
        subject="subject",
        remaining=["b"],
        steps=[BisectionStep("b", StepVerdict.BAD, "reason")],
        problem="problem",
        is_finished=False,
    ),
    Explanation(
        toolchains=["a", "b"],
        summary="summary",
        operator="Add",
        stage="stage",
        kernel="add",
        kernels=[
            KernelTiming(name="add", call_count=2, head_s=3.0, base_s=1.0, interval=(2, 4), is_suspect=True)
        ],
        pass_times_s={"FuseOps": 0.5},
        diffs=[IrDiff(function="main", after_pass="FuseOps", text="+x")],
    ),
    Reduction(original_node_count=9, nodes=["Add"], compilation_count=4, status="crash", message="message"),
    Reproducer(outcomes={"b": "fails"}, is_faithful=True, variables=["NAME"]),
)
ROUND_TRIPS = [
    (WORKLOAD, stored_forms.encode_workload, stored_forms.decode_workload),
    (PIPELINE, stored_forms.encode_pipeline, stored_forms.decode_pipeline),
    (SETTINGS, stored_forms.encode_settings, stored_forms.decode_settings),
    (TARGET, stored_forms.encode_target, stored_forms.decode_target),
    (
        replace(PROJECT, snapshot_digest="digest", baseline_run_id=7),
        stored_forms.encode_project,
        stored_forms.decode_project,
    ),
    (
        replace(COMPARISON_SPEC, budget_s=2.5, measures_builds=True),
        stored_forms.encode_comparison_spec,
        stored_forms.decode_comparison_spec,
    ),
    (
        replace(TOOLCHAIN_INFO, commit="commit", image="image"),
        stored_forms.encode_toolchain_info,
        stored_forms.decode_toolchain_info,
    ),
    (
        ToolchainSpec(INSTALL_SPEC, env={"A": "1"}, pass_env=["B"], is_for_cluster=True),
        lambda spec: stored_forms.encode_toolchain_spec(spec, None),
        stored_forms.decode_toolchain_spec,
    ),
    (DIAGNOSIS, encode_diagnosis, decode_diagnosis),
]


def store_and_load(stored):
    return json.loads(json.dumps(stored))


@pytest.mark.parametrize(
    ("value", "encode", "decode"), ROUND_TRIPS, ids=[type(case[0]).__name__ for case in ROUND_TRIPS]
)
def test_every_field_is_stored(value, encode, decode):
    assert [field.name for field in fields(value) if getattr(value, field.name) == field.default] == []
    assert decode(store_and_load(encode(value))) == value


@given(
    args=st.sampled_from([None, {}, {"a": 0}]),
    config=st.sampled_from([None, {}, {"a": False}]),
    imports=st.sampled_from([None, [], ["a"]]),
    opt_level=st.sampled_from([None, 0, 3]),
    directory=st.sampled_from([None, "", "."]),
)
def test_a_pipeline_tells_empty_values_from_missing_ones(**pipeline_fields):
    pipeline = Pipeline("name", **pipeline_fields)
    assert stored_forms.decode_pipeline(store_and_load(stored_forms.encode_pipeline(pipeline))) == pipeline


def test_an_inventory_is_stored_with_all_its_fields():
    assert list(stored_forms.encode_inventory(WORKER)) == [field.name for field in fields(WORKER)]


def test_a_toolchain_is_stored_at_its_commit_and_without_passwords():
    install = replace(
        INSTALL_SPEC, source="https://user:secret@example.org/tvm", indexes=["https://secret@example.org"]
    )
    stored = stored_forms.encode_toolchain_spec(ToolchainSpec(install), "commit")
    assert "secret" not in json.dumps(stored)
    assert stored_forms.decode_toolchain_spec(stored).install.revision == "commit"


def test_a_parts_id_depends_on_its_content_and_not_on_its_paths():
    job = replace(create_job(1), workload=WORKLOAD, pipeline=PIPELINE)
    moved_job = replace(
        job, workload=replace(WORKLOAD, paths={}), pipeline=replace(PIPELINE, paths={}, files=None)
    )
    changed_job = replace(job, workload=replace(WORKLOAD, seed=0), pipeline=replace(PIPELINE, opt_level=None))
    parts = PartRows()
    part_ids = parts.add_job(job)
    changed_ids = parts.add_job(changed_job)
    assert parts.add_job(moved_job) == part_ids
    assert changed_ids.workload_id != part_ids.workload_id
    assert changed_ids.pipeline_id != part_ids.pipeline_id


def test_the_ids_of_tracks_and_tracked_jobs_are_those_of_schema_0005():
    track_names = {row["id"]: row["name"] for row in read_schema_0005_rows("tracks")}
    assert [compute_track_id(name) for name in track_names.values()] == list(track_names)
    for row in read_schema_0005_rows("watches"):
        for kind in JobKind:
            key = JobKey(row["workload"], row["target"], row["pipeline"], kind)
            assert compute_tracked_job_id(track_names[row["track_id"]], key) == row["id"]


def test_workloads_and_settings_are_encoded_as_in_schema_0005():
    """A night's request key is a hash of them."""
    jobs = [job for row in read_schema_0005_rows("plans") for job in row["jobs"]]
    for job in jobs:
        assert stored_forms.encode_workload(stored_forms.decode_workload(job["workload"])) == job["workload"]
        assert stored_forms.encode_settings(stored_forms.decode_settings(job["settings"])) == job["settings"]


def test_each_timed_phase_has_a_column():
    assert tuple(schema.PHASE_COLUMNS) == TIMED_PHASES
