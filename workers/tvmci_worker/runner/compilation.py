"""Imports a workload, runs its pipeline, and writes the artifact."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from tvm import relax

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.build_tasks import BuildRequest, BuildResponse, DeviceId, DevicePlacement
from tvmci_worker.protocol.failure import PassReport
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.workload import ResolvedTargetMap, WorkloadKind
from tvmci_worker.runner import cuda_kernels, linking
from tvmci_worker.runner.compat import ir
from tvmci_worker.runner.compat.targets import get_device_type
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import InvalidInputError, TaskFailedError, blame
from tvmci_worker.runner.onnx_import import import_onnx_model
from tvmci_worker.runner.pipelines import Lowering
from tvmci_worker.runner.targets import create_target
from tvmci_worker.runner.workloads.python_workload import PythonWorkload

# At import, so that every fork of the sandbox inherits the choice.
cuda_kernels.select_default_compiler()


def build_artifact(
    request: BuildRequest, context: TaskContext, create_instrument: Callable[[Any], Any] | None = None
) -> BuildResponse:
    """Build the workload, and declare the artifact as an output of `context`.

    Args:
        create_instrument: Receives the imported module, and returns an additional pass instrument.

    Raises:
        TaskFailedError: The build failed. After the import phase, the error has a `pass_report`.
    """
    context.reporter.enter_phase(Phase.IMPORT)
    lowering = Lowering(context, request.pipeline)
    target = _prepare_target(request.target_map)
    functions: list[str] = []
    registers_functions = False
    # `module` is the only reference to an ONNX model's weights, so that each pass can free its input.
    if request.workload.kind is WorkloadKind.ONNX:
        module = import_onnx_model(request.workload, context)
        entry_name: str | None = "main"
        workload_passes = []
    else:
        workload = PythonWorkload(context, request.workload, target)
        module = workload.get_module()
        entry_name = workload.entry_name
        workload_passes = workload.get_passes()
        if not entry_name:
            functions = workload.list_functions()
            registers_functions = workload.has_registered_functions()

    context.reporter.enter_phase(Phase.COMPILE)
    placement = _get_placement(module, entry_name, target)
    retargeting_passes = _create_retargeting_passes(module, request.target_map)
    # With virtual devices, a CPU target is left out, so that each function is built for its own device.
    is_cpu_target = target.kind.name == request.target_map.devices["cpu"]["kind"]
    build_target = None if retargeting_passes and is_cpu_target else target
    with _attach_pass_report(lowering), blame(Status.ERROR), target:
        instruments = [create_instrument(module)] if create_instrument else []
        with lowering.enter_pass_context(instruments):
            for apply_pass in retargeting_passes + workload_passes:
                module = apply_pass(module)
            module = lowering.apply_passes(module, target)
            executable = relax.build(
                module,
                build_target,
                relax_pipeline="default" if request.pipeline.then_default else None,
                exec_mode=request.pipeline.exec_mode,
            )
            del module
            artifact_path = _write_outputs(executable, request, context)
    return BuildResponse(
        artifact_bytes=os.path.getsize(artifact_path),
        placement=placement,
        pass_report=_get_pass_report(lowering),
        functions=functions,
        registers_functions=registers_functions,
    )


def _prepare_target(target_map: ResolvedTargetMap) -> Any:
    """Return TVM's target for the map's primary device, and configure code generation for it."""
    with blame(Status.ERROR):
        target = create_target(target_map)
    if target.kind.name == "cuda":
        cuda_kernels.require_compiler()
    # This makes TVM leave device code as source, so an artifact is the same with and without a GPU driver.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    return target


def _get_pass_report(lowering: Lowering) -> PassReport:
    return PassReport(passes=lowering.pass_names, kernels=lowering.kernels)


@contextlib.contextmanager
def _attach_pass_report(lowering: Lowering) -> Iterator[None]:
    try:
        yield
    except TaskFailedError as error:
        error.pass_report = _get_pass_report(lowering)
        raise


def _write_outputs(executable: Any, request: BuildRequest, context: TaskContext) -> str:
    """Compile the CUDA kernels, export the artifact, and return its path."""
    artifact_path = context.add_output(blob_names.ARTIFACT, ".so")
    # An external tool can fail by chance, so a failure in this function must not be cached.
    was_reusable = context.is_reusable
    context.is_reusable = False
    cubin_paths = cuda_kernels.compile_kernels(executable, request.target_map, context.scratch_directory)
    linking.export_artifact(executable, artifact_path, request, cubin_paths)
    if cubin_paths and not request.build_only:
        linking.create_archive(context.add_output(blob_names.CUDA_KERNELS), cubin_paths)
    context.is_reusable = was_reusable
    return artifact_path


def _create_retargeting_passes(module: Any, target_map: ResolvedTargetMap) -> list[Any]:
    """Return passes that give each of the module's virtual devices the map's target for its device type."""
    passes = []
    for index, virtual_device in enumerate(ir.list_virtual_devices(module)):
        device_type = get_device_type(virtual_device.target)
        if device_type not in target_map.devices:
            raise InvalidInputError(f"the module puts work on {device_type}, which this target does not name")
        retargeted = ir.retarget_virtual_device(virtual_device, create_target(target_map, device_type))
        passes.append(relax.transform.UpdateVDevice(retargeted, index))
    return passes


def _get_placement(module: Any, entry_name: str | None, target: Any) -> DevicePlacement:
    """Return the devices of the module's VM, and the device of each argument of its entry function."""
    devices = [_get_device_id(virtual_device) for virtual_device in ir.list_virtual_devices(module)]
    if not devices:
        return DevicePlacement([DeviceId(get_device_type(target))])
    argument_device_indexes = []
    for parameter in module[entry_name].params if entry_name else []:
        virtual_device = getattr(ir.get_type(parameter), "vdevice", None)
        device_index = 0 if virtual_device is None else devices.index(_get_device_id(virtual_device))
        argument_device_indexes.append(device_index)
    return DevicePlacement(devices, argument_device_indexes)


def _get_device_id(virtual_device: Any) -> DeviceId:
    return DeviceId(get_device_type(virtual_device.target), virtual_device.vdevice_id)
