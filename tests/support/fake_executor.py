"""An `Executor` that answers tasks with Python functions, and factories for the jobs that it runs.

By default every task succeeds at once: a job builds, passes its check, and takes `LATENCY_S` on both sides.
"""

import inspect
from dataclasses import dataclass, field, replace

from tvmci.common.clock import Stopwatch
from tvmci.execution.context import ExecutionContext
from tvmci.execution.placement import check_workers
from tvmci.model.job import JobSettings, Pipeline, TargetMap, Workload, WorkloadJob
from tvmci.model.side import BySide, Side
from tvmci.model.toolchain import ToolchainSource, ToolchainSpec
from tvmci_worker.protocol.build_tasks import BuildResponse, LinkResponse
from tvmci_worker.protocol.checking import CheckReport
from tvmci_worker.protocol.errors import BlobMissingError, UnschedulableError
from tvmci_worker.protocol.failure import PassReport, TaskFailure
from tvmci_worker.protocol.input_tasks import PrepareResponse
from tvmci_worker.protocol.json_codec import compute_fingerprint
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.pair_tasks import MeasurePairsResponse, PairOutcome, ProcessSamples
from tvmci_worker.protocol.program_tasks import ExecuteResponse
from tvmci_worker.protocol.resources import Inventory, Limits, ResourceRequest
from tvmci_worker.protocol.status import Phase
from tvmci_worker.protocol.task import EmptyResponse, TaskKind, TaskOutcome
from tvmci_worker.protocol.timing import LatencySamples, TimingMetadata
from tvmci_worker.protocol.toolchain import InstallSpec, Toolchain, ToolchainInspection
from tvmci_worker.protocol.toolchain_tasks import PipelineResolution, ResolveResponse, TargetResolution
from tvmci_worker.protocol.workload import ResolvedTargetMap

LATENCY_S = 0.01
PAIR_DURATION_S = 0.1  # what a batch reports for each of its pairs
LLVM_TARGET = TargetMap(
    text="llvm",
    definition={"devices": {"cpu": {"kind": "llvm"}}, "host": {"kind": "llvm"}},
    is_build_only=False,
    resources=ResourceRequest(arch="x86_64"),
)
_METADATA = TimingMetadata(threads=1)


def create_inventory(name="worker", **fields):
    """Create a worker with two cores. `fields` override any of its fields."""
    inventory = Inventory(
        name=name,
        arch="x86_64",
        cpu_model="fake CPU",
        cpu_features=["avx2"],
        cores=[[0], [1]],
        memory_bytes=8 << 30,
        gpus=[],
    )
    return replace(inventory, **fields)


def create_toolchain(name="current"):
    return Toolchain(name=name, python="/fake/python")


def create_source(name="0.1.0"):
    """Create the source of the release `name`."""
    spec = ToolchainSpec(InstallSpec(name=name, kind="release", source=name))
    return ToolchainSource(spec, create_toolchain(name))


def create_workload(name="model", kind="onnx", **fields):
    main_path = "model.onnx" if kind == "onnx" else "model.py"
    blob_name = f"workload/{main_path}"
    workload = Workload(
        name=name,
        kind=kind,
        main_path=main_path,
        digests={blob_name: f"digest of {name}"},
        paths={blob_name: f"/project/{main_path}"},
    )
    return replace(workload, **fields)


def create_settings(**fields):
    return JobSettings(limits=Limits(timeout_s=10, memory_bytes=1 << 30), **fields)


def create_job(number=1, **fields):
    """Create the job of an ONNX model for LLVM. `fields` override any of its fields."""
    job = WorkloadJob(
        number=number,
        workload=create_workload(),
        target=LLVM_TARGET,
        pipeline=Pipeline("default"),
        settings=create_settings(),
    )
    return replace(job, **fields)


def create_job_pair(base_number=1, **fields):
    """Create both sides of a comparison of toolchains."""
    head_number = base_number + 1
    return BySide(
        base=create_job(base_number, side=Side.BASE, peer_number=head_number, **fields),
        head=create_job(head_number, side=Side.HEAD, peer_number=base_number, **fields),
    )


def create_context(executor, clock, database=None, **fields):
    """Create the context of a workflow. `fields` set its other fields, such as `on_progress`."""
    return ExecutionContext(
        executor=executor,
        open_database=lambda: database,
        clock=clock,
        stopwatch=Stopwatch.start(clock),
        **fields,
    )


def answer_prepare(task, **response_fields):
    """Return the outcome of a `prepare` that finds inputs and no expected values."""
    return TaskOutcome(response=PrepareResponse(**response_fields), blobs={"inputs": "inputs"})


def answer_build(task, artifact=None, **response_fields):
    """Return the outcome of a `build`. By default, the artifact depends on the request, blobs and toolchain."""
    response = BuildResponse(artifact_bytes=100, pass_report=PassReport(passes=["LegalizeOps"]))
    return TaskOutcome(
        response=replace(response, **response_fields),
        blobs={"artifact": artifact or compute_fingerprint(task.request, task.blobs, task.toolchain.name)},
        phases_s={Phase.IMPORT: 1.0, Phase.COMPILE: 2.0},
        peak_bytes=300,
    )


def answer_execute(task):
    """Return the outcome of an `execute` whose outputs are the expected ones."""
    is_checked = "expected" in task.blobs
    report = CheckReport(max_abs_error=0.0, max_rel_error=0.0) if is_checked else None
    blobs = {"expected": "saved outputs"} if task.request.save_outputs and not is_checked else {}
    return TaskOutcome(
        response=ExecuteResponse(check_report=report), blobs=blobs, phases_s={Phase.RUN: 0.5}, peak_bytes=200
    )


def answer_pairs(task, latency_s=LATENCY_S, compile_time_s=1.0):
    """Return one side's outcome of a `measure_pairs` without noise."""
    options = task.request.options
    pair_count = max(1, min(options.max_pair_count, round(options.budget_s / PAIR_DURATION_S)))
    if task.request.build:
        metrics = {Metric.COMPILE_TIME: [compile_time_s], Metric.PEAK_MEMORY: [1e8]}
    else:
        metrics = {Metric.LATENCY: [latency_s] * 4}
    return TaskOutcome(
        response=MeasurePairsResponse(pairs=[ProcessSamples(metrics)] * pair_count, metadata=_METADATA),
        phases_s={Phase.MEASURE: pair_count * PAIR_DURATION_S},
    )


def answer_resolve(task):
    """Accept every pipeline, and resolve every target to plain LLVM."""
    target = TargetResolution(ResolvedTargetMap.from_json(LLVM_TARGET.definition))
    return ResolveResponse(
        targets=[target] * len(task.request.targets),
        pipelines=[PipelineResolution()] * len(task.request.pipelines),
    )


def _answer_reference(task):
    return TaskOutcome(response=EmptyResponse(), blobs={"expected": f"outputs of {task.request.engine}"})


def _answer_link(task):
    return TaskOutcome(
        response=LinkResponse(artifact_bytes=150),
        blobs={"artifact": "linked"},
        phases_s={Phase.COMPILE: 0.25},
    )


def _answer_measure(task):
    return TaskOutcome(response=LatencySamples([LATENCY_S] * 3, _METADATA), phases_s={Phase.MEASURE: 1.0})


_DEFAULT_HANDLERS = {
    TaskKind.RESOLVE: answer_resolve,
    TaskKind.PREPARE: answer_prepare,
    TaskKind.REFERENCE: _answer_reference,
    TaskKind.BUILD: answer_build,
    TaskKind.LINK: _answer_link,
    TaskKind.EXECUTE: answer_execute,
    TaskKind.MEASURE: _answer_measure,
    TaskKind.MEASURE_PAIRS: answer_pairs,
}


@dataclass
class FakeExecutor:
    """Implements `tvmci.execution.executor.Executor`. It caches nothing.

    Attributes:
        tasks: Every task that has started, including each side of a pair.
        blob_paths: The path of each blob that `fetch_blob` can return, by digest.
        install_errors: By toolchain name, the exception that installing it raises.
        runtime_digests: By toolchain name. The default is the same for all toolchains.
        code_digests: By toolchain name. The default is the name.
        shared_pair_failure: If set, this ends both sides of every pair.
    """

    workers: dict = field(default_factory=lambda: {"worker": create_inventory()})
    slot_count: int = 2
    tasks: list = field(default_factory=list)
    blob_paths: dict = field(default_factory=dict)
    installed_names: list = field(default_factory=list)
    install_errors: dict = field(default_factory=dict)
    runtime_digests: dict = field(default_factory=dict)
    code_digests: dict = field(default_factory=dict)
    removed_commits: list = field(default_factory=list)
    shared_pair_failure: TaskFailure | None = None
    run_id: int | None = None
    _handlers: dict = field(default_factory=lambda: dict(_DEFAULT_HANDLERS))

    def set_handler(self, kind, handler):
        """Answer tasks of `kind` with `handler(task)`, or `handler(task, on_event)` if they send events.

        It may be a coroutine function. It returns a response, a `TaskFailure` or a `TaskOutcome`, or raises.
        """
        self._handlers[kind] = handler

    def list_tasks(self, kind):
        return [task for task in self.tasks if task.kind is kind]

    def set_run_id(self, run_id):
        self.run_id = run_id

    def warm_sandboxes(self, toolchain, job_count):
        pass

    def register_blob(self, digest, path):
        self.blob_paths[digest] = path

    async def fetch_blob(self, digest):
        if digest not in self.blob_paths:
            raise BlobMissingError(digest)
        return self.blob_paths[digest]

    async def get_mismatch_reason(self, resources):
        return check_workers(resources, self.workers.values())

    async def install_toolchain(self, spec, initial):
        if spec.name in self.install_errors:
            raise self.install_errors[spec.name]
        self.installed_names.append(spec.name)
        return initial

    async def inspect_toolchain(self, toolchain, worker=None):
        return ToolchainInspection(
            version=toolchain.name,
            code_digest=self.code_digests.get(toolchain.name, toolchain.name),
            runtime_digest=self.runtime_digests.get(toolchain.name, "runtime"),
            packages_digest="packages",
            python_version="3.14",
            lock={"apache-tvm": toolchain.name},
            tool_digests={},
            has_cuda_runtime=False,
        )

    async def remove_toolchains(self, commits):
        self.removed_commits.extend(commits)

    async def list_eligible_workers(self, task):
        if mismatch := await self.get_mismatch_reason(task.resources):
            raise UnschedulableError(mismatch.message)
        return dict.fromkeys(self._list_matching_workers(task), self.slot_count)

    async def run_task(self, task, on_event=None):
        self.tasks.append(task)
        handler = self._handlers[task.kind]
        answer = handler(task, on_event) if on_event else handler(task)
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, TaskFailure):
            answer = TaskOutcome(failure=answer)
        elif not isinstance(answer, TaskOutcome):
            answer = TaskOutcome(response=answer)
        return replace(answer, worker=answer.worker or self._choose_worker(task))

    async def run_pair(self, task):
        if self.shared_pair_failure:
            outcome = TaskOutcome(failure=self.shared_pair_failure, worker=self._choose_worker(task.base))
            return PairOutcome.from_shared_failure(outcome)
        return PairOutcome(base=await self.run_task(task.base), head=await self.run_task(task.head))

    def _list_matching_workers(self, task):
        return [name for name, worker in self.workers.items() if not check_workers(task.resources, [worker])]

    def _choose_worker(self, task):
        names = self._list_matching_workers(task) or list(self.workers)
        return min(names, key=lambda name: name in task.resources.avoided_workers)
