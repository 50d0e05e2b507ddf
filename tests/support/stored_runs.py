"""Small jobs and runs, for tests of the store."""

from dataclasses import replace

import sqlalchemy as sa

from tests.support.records import TOOLCHAIN_INFO, create_result
from tvmci.common.clock import Stopwatch
from tvmci.model.comparison import ComparisonKind, ComparisonSpec
from tvmci.model.job import DeviceClass, JobSettings, Pipeline, TargetMap, TestJob, Workload, WorkloadJob
from tvmci.model.pytest_project import PytestProject
from tvmci.model.run import Plan
from tvmci.model.side import BySide, Side
from tvmci.model.toolchain import ToolchainSpec
from tvmci.store.results import read_results
from tvmci.store.run_writer import create_run
from tvmci.store.runs import get_run
from tvmci_worker.protocol.resources import Inventory, Limits, ResourceRequest
from tvmci_worker.protocol.toolchain import InstallSpec

WORKER = Inventory(
    name="w", arch="x86_64", cpu_model="cpu", cpu_features=[], cores=[[0]], memory_bytes=1, gpus=[]
)
TOOLCHAIN_SPEC = ToolchainSpec(InstallSpec(name="current", kind="python", source="python3"))
COMPARISON_SPEC = ComparisonSpec(
    kind=ComparisonKind.PIPELINE, base="default", head="default", threshold=0.015
)
PROJECT = PytestProject(
    name="project",
    root="/project",
    cwd="/project/tests",
    args=["-x"],
    snapshot_digest=None,
    targets={},
    retry_count=1,
    timeout_s=2.5,
    memory_bytes=3,
    thread_count=4,
    worker_labels=["label"],
    selection_digest="selection",
    baseline_run_id=None,
    path_prefix="../",
    repeat_args=["--retries=1"],
)
_TARGET = TargetMap(text="llvm", definition={}, is_build_only=False, resources=ResourceRequest())
_PIPELINE = Pipeline("default")


def create_job(number, name="w", digest="d", thread_count=1):
    workload = Workload(
        name=name,
        kind="onnx",
        main_path="m.onnx",
        digests={"workload/m.onnx": digest},
        paths={"workload/m.onnx": "/m.onnx"},
    )
    settings = JobSettings(limits=Limits(timeout_s=1.0, memory_bytes=1), thread_count=thread_count)
    return WorkloadJob(
        number=number, workload=workload, target=_TARGET, pipeline=_PIPELINE, settings=settings
    )


def create_test_job(number, node_id="test_a.py::test_a"):
    return TestJob(number=number, project_name=PROJECT.name, node_id=node_id, device_class=DeviceClass.CPU)


def create_pair(job):
    """Return `job` as a comparison's base, and a copy with the next number as its head."""
    base = replace(job, side=Side.BASE, peer_number=job.number + 1)
    head = replace(job, number=job.number + 1, side=Side.HEAD, peer_number=job.number)
    return BySide(base=base, head=head)


def wrap_jobs(jobs):
    """Give `jobs` the shape of `Plan.jobs`."""
    return [job if isinstance(job, BySide) else BySide(head=job) for job in jobs]


def start_run(database, jobs, stopwatch=None, **plan_fields):
    """Store a run of `jobs`, or a comparison if they are pairs, and return its writer."""
    jobs = wrap_jobs(jobs)
    side_count = len(jobs[0]) if jobs else 1
    plan = Plan(
        title="title",
        jobs=jobs,
        target_names={"llvm": "llvm"},
        known_failures_path="known.toml",
        comparison=COMPARISON_SPEC if side_count == 2 else None,
        **plan_fields,
    )
    specs = BySide.from_sequence([TOOLCHAIN_SPEC] * side_count)
    toolchains = BySide.from_sequence([TOOLCHAIN_INFO] * side_count)
    return create_run(database, plan, specs, toolchains, stopwatch or Stopwatch.start())


def finish_job(writer, job, **fields):
    """Return `job` with a result that has `fields`, as an item of a batch."""
    result = create_result(
        job.number, run_id=writer.run_id, key=job.key, side=job.side, peer_number=job.peer_number
    )
    return job, replace(result, **fields)


def save_batch(writer, *batch):
    """Return whether the run is to continue."""
    toolchains = {(TOOLCHAIN_INFO.name, worker): TOOLCHAIN_INFO for worker in (None, WORKER.name)}
    return writer.save_results(batch, toolchains, {WORKER.name: WORKER})


def read_all_results(database, run_id):
    return list(read_results(database, get_run(database, run_id), with_details=True))


def count_table_rows(database, table):
    with database.transaction() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def update_all_rows(database, table, **columns):
    with database.transaction(write=True) as connection:
        connection.execute(sa.update(table).values(columns))
