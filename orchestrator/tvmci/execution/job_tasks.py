"""Translates a workload job into the tasks of its stages, with their blobs, resources and cache policies."""

from collections.abc import Sequence
from dataclasses import replace

from tvmci.execution.executor import Executor
from tvmci.model.job import Pipeline, Workload, WorkloadJob
from tvmci.model.side import Side
from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.build_tasks import BuildRequest, BuildResponse, LinkRequest, LinkResponse
from tvmci_worker.protocol.checking import Tolerances
from tvmci_worker.protocol.input_tasks import (
    PrepareRequest,
    PrepareResponse,
    ReferenceEngine,
    ReferenceRequest,
)
from tvmci_worker.protocol.program_tasks import (
    ExecuteRequest,
    ExecuteResponse,
    MeasureRequest,
    ProgramDescription,
)
from tvmci_worker.protocol.resources import ResourceRequest
from tvmci_worker.protocol.task import CachePolicy, EmptyResponse, Task
from tvmci_worker.protocol.timing import LatencySamples
from tvmci_worker.protocol.toolchain import Toolchain
from tvmci_worker.protocol.workload import (
    PipelineDescription,
    ResolvedTargetMap,
    WorkloadDescription,
    WorkloadKind,
)

_EXTRA_MEASURED_CALLS = 3  # added to the timeout of `measure`, which makes at least two calls


def register_files(executor: Executor, owner: Workload | Pipeline) -> None:
    """Tell `executor` where the planner read each of `owner`'s blobs."""
    for name, path in owner.paths.items():
        executor.register_blob(owner.digests[name], path)


def describe_pipeline(pipeline: Pipeline) -> PipelineDescription:
    """Return the part of `pipeline` that a runner needs."""
    return PipelineDescription(
        passes=pipeline.passes,
        skip=pipeline.skip,
        then_default=pipeline.then_default,
        exec_mode=pipeline.exec_mode,
        imports=pipeline.imports,
        function=pipeline.function,
        args=pipeline.args or {},
        opt_level=pipeline.opt_level,
        config=pipeline.config or {},
        database=pipeline.database,
        dlight=pipeline.dlight,
        directory=pipeline.directory or ".",
    )


class TaskFactory:
    """Creates the tasks of one attempt at `job`. It runs nothing, and does not change after construction.

    Attributes:
        read_resources: For the tasks that read an ONNX model without TVM.
        build_resources: For the tasks that import and compile.
        run_resources: For the tasks that run the artifact, or that talk to its board.
    """

    def __init__(self, job: WorkloadJob, toolchain: Toolchain, avoided_workers: Sequence[str] = ()) -> None:
        self.job = job
        self.toolchain = toolchain
        self.linker = job.target.board.linker if job.target.board else []
        self.tolerances = Tolerances(rtol=job.settings.rtol, atol=job.settings.atol)
        self._program_blobs = {
            name: digest
            for name, digest in job.workload.digests.items()
            if name.startswith(blob_names.WORKLOAD_PREFIX)
        }
        self.workload = WorkloadDescription(
            kind=WorkloadKind(job.workload.kind),
            main=job.workload.main_path,
            files=[name.removeprefix(blob_names.WORKLOAD_PREFIX) for name in self._program_blobs],
            dims=job.workload.dims,
            params=job.workload.params,
            seed=job.workload.seed,
            calls=job.workload.call_names,
        )
        self.is_onnx = self.workload.kind is WorkloadKind.ONNX
        self._pipeline = describe_pipeline(job.pipeline)
        self.read_resources = ResourceRequest(
            memory_bytes=job.settings.worker_memory_bytes,
            labels=list(job.settings.worker_labels),
            avoid_gpu_workers=bool(job.target.resources.devices),
            avoided_workers=list(avoided_workers),
        )
        self.build_resources = self._get_build_resources()
        self.run_resources = self._get_run_resources()

    def create_prepare_task(self) -> Task[PrepareResponse]:
        """An ONNX model is read in tvmci's own environment, so `--no-cache` does not apply to it."""
        workload = self.job.workload
        return Task(
            request=PrepareRequest(workload=self.workload, data_sets=workload.data_sets),
            toolchain=None if self.is_onnx else self.toolchain,
            limits=self.job.settings.limits,
            blobs=workload.digests,
            resources=self.read_resources if self.is_onnx else self.build_resources,
            cache_policy=CachePolicy.REUSE if self.is_onnx else self._get_build_cache_policy(),
            shares_process=self.is_onnx,
            label=workload.name,
        )

    def create_build_task(self, has_static_shapes: bool) -> Task[BuildResponse]:
        """`has_static_shapes` says that the workload's `dims` size every dimension of an ONNX model."""
        job = self.job
        workload = self.workload
        if self.is_onnx:
            # Leave out what only the inputs depend on, so that more jobs share a cached build.
            workload = replace(workload, seed=0, dims={} if job.workload.is_symbolic else workload.dims)
        request = BuildRequest(
            workload=workload,
            target_map=ResolvedTargetMap.from_json(job.target.definition),
            pipeline=self._pipeline,
            build_only=job.target.is_build_only,
            links_later=bool(self.linker),
        )
        # With a symbolic size, the code that TVM generates can depend on what its process compiled before.
        is_static = self.is_onnx and has_static_shapes and workload.dims == job.workload.dims
        loads_user_files = job.pipeline.runs_python or bool(job.pipeline.database)
        return Task(
            request=request,
            toolchain=self.toolchain,
            limits=job.settings.limits,
            blobs=self._program_blobs | job.pipeline.digests,
            resources=self.build_resources,
            cache_policy=self._get_build_cache_policy(),
            shares_process=is_static and not loads_user_files,
            label=job.workload.name,
        )

    def create_link_task(self, objects_digest: str) -> Task[LinkResponse]:
        return Task(
            request=LinkRequest(linker=self.linker),
            toolchain=self.toolchain,
            limits=self.job.settings.limits,
            blobs={blob_names.OBJECTS: objects_digest},
            resources=self.build_resources,
            label=self.job.workload.name,
        )

    def create_reference_task(self, engine: ReferenceEngine, inputs_digest: str) -> Task[EmptyResponse]:
        return Task(
            request=ReferenceRequest(workload=self.workload, engine=engine),
            toolchain=None,
            limits=self.job.settings.limits,
            blobs=self._program_blobs | {blob_names.INPUTS: inputs_digest},
            resources=self.read_resources,
            cache_policy=CachePolicy.REUSE,
            shares_process=True,
            label=self.job.workload.name,
        )

    def create_execute_task(
        self,
        prepared: PrepareResponse,
        built: BuildResponse,
        *,
        artifact_blobs: dict[str, str],
        value_blobs: dict[str, str],
    ) -> Task[ExecuteResponse]:
        """`value_blobs` has the blob `inputs` and, if there is a reference, `expected`."""
        job = self.job
        program = self._describe_program(prepared, built)
        request = ExecuteRequest(
            program=program,
            job_timeout_s=job.settings.limits.timeout_s,
            tolerances=self.tolerances,
            output_names=prepared.output_names,
            random_operator=prepared.random_operator,
            has_generated_inputs=prepared.has_generated_inputs,
            save_outputs=job.side is Side.BASE,
            also_measure=job.target.board is not None and job.settings.should_measure and job.side is None,
        )
        blobs: dict[str, str] = {}
        if program.registers_functions or job.workload.call_name:
            blobs.update(self._program_blobs)
        if job.pipeline.imports:
            blobs.update(job.pipeline.digests)
        blobs.update(artifact_blobs)
        blobs.update(value_blobs)
        return Task(
            request=request,
            toolchain=self.toolchain,
            limits=job.settings.limits,
            blobs=blobs,
            resources=self.run_resources,
            label=job.workload.name,
            board=job.target.board,
        )

    def create_measure_task(
        self, execute_task: Task[ExecuteResponse], *, run_s: float, worker: str | None
    ) -> Task[LatencySamples]:
        """Time the program of `execute_task`, whose run took `run_s`, on exclusive cores of `worker`."""
        limits = self.job.settings.limits
        request = MeasureRequest(
            program=execute_task.get_request(ExecuteRequest).program,
            job_timeout_s=limits.timeout_s,
            run_s=run_s,
        )
        return replace(
            execute_task.with_request(request),
            limits=replace(limits, timeout_s=limits.timeout_s + _EXTRA_MEASURED_CALLS * run_s),
            resources=replace(self.run_resources, exclusive=True, worker=worker),
        )

    def _describe_program(self, prepared: PrepareResponse, built: BuildResponse) -> ProgramDescription:
        call_name = self.job.workload.call_name
        return ProgramDescription(
            workload=self.workload,
            pipeline=self._pipeline,
            placement=built.placement,
            function=call_name or prepared.entry or "main",
            threads=self.job.settings.thread_count,
            registers_functions=built.registers_functions if call_name else prepared.registers_functions,
            module_functions=built.functions,
            weight_names=prepared.weight_names,
            expected_call_counts={name: call.count for name, call in prepared.expected_calls.items()},
        )

    def _get_build_cache_policy(self) -> CachePolicy:
        return CachePolicy.REUSE if self.job.settings.use_cache else CachePolicy.REFRESH

    def _get_build_resources(self) -> ResourceRequest:
        target = self.job.target
        if target.is_build_only or self.linker:
            return self.read_resources
        # The build links its artifact, and a machine's default linker handles only its own architecture.
        return replace(self.read_resources, arch=target.resources.arch)

    def _get_run_resources(self) -> ResourceRequest:
        if self.job.target.board:
            return self.read_resources
        return replace(
            self.job.target.resources,
            threads=self.job.settings.thread_count,
            memory_bytes=self.read_resources.memory_bytes,
            labels=self.read_resources.labels,
            avoided_workers=self.read_resources.avoided_workers,
        )
