"""The engine that runs an artifact in TVM's Relax virtual machine."""

from __future__ import annotations

import os
from typing import Any

import tvm

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.messages import BoardSession
from tvmci_worker.protocol.program_tasks import ProgramDescription
from tvmci_worker.protocol.status import Status
from tvmci_worker.runner import cuda_kernels
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.engines.engine import Program
from tvmci_worker.runner.engines.sessions import LocalSession, RpcSession, VmSession
from tvmci_worker.runner.engines.vm_call_sequence import CallSequenceProgram
from tvmci_worker.runner.engines.vm_program import LoadedVm, VmProgram
from tvmci_worker.runner.failures import blame
from tvmci_worker.runner.pipelines import import_pipeline_modules
from tvmci_worker.runner.workloads.python_workload import PythonWorkload

_python_workload: PythonWorkload | None = None


class VmEngine:
    """Loads artifacts into virtual machines in `session`."""

    def __init__(self, session: VmSession) -> None:
        self._session = session

    def load_program(self, description: ProgramDescription, context: TaskContext) -> Program:
        if self._session.is_local:
            _register_python_functions(description, context)
        devices = [self._session.get_device(device_id) for device_id in description.placement.devices]
        loaded_vm = LoadedVm(self._create_vm(context, devices), devices, self._session)
        if description.is_stateful:
            return CallSequenceProgram(
                loaded_vm, description, context, lambda: _load_python_workload(description, context)
            )
        return VmProgram(loaded_vm, description)

    def _create_vm(self, context: TaskContext, devices: list[Any]) -> Any:
        if blob_names.CUDA_KERNELS in context.blobs:
            cuda_kernels.register_precompiled_kernels(context.blobs[blob_names.CUDA_KERNELS])
        library_path = f"{context.scratch_directory}/artifact.so"  # TVM chooses its loader by the suffix
        os.symlink(context.blobs[blob_names.ARTIFACT], library_path)
        with blame(Status.ERROR):
            return tvm.runtime.vm.VirtualMachine(self._session.load_module(library_path), list(devices))


def open_vm_engine(
    description: ProgramDescription, context: TaskContext, board_session: BoardSession | None
) -> VmEngine:
    """Return an engine on the board of `board_session`, or in this process if that is None."""
    if board_session is None:
        return VmEngine(LocalSession())
    session = RpcSession(
        incoming_path=context.blobs[board_session.incoming_pipe],
        outgoing_path=context.blobs[board_session.outgoing_pipe],
        thread_count=description.threads,
    )
    return VmEngine(session)


def _register_python_functions(description: ProgramDescription, context: TaskContext) -> None:
    """Run the user's Python code that registers functions or runtimes that the artifact may call."""
    import_pipeline_modules(context, description.pipeline)
    if description.registers_functions:
        _load_python_workload(description, context).get_module()


def _load_python_workload(description: ProgramDescription, context: TaskContext) -> PythonWorkload:
    """Run the workload's file once in a process, even for two sides: TVM rejects a second registration."""
    global _python_workload
    if _python_workload is None:
        _python_workload = PythonWorkload(context, description.workload)
    return _python_workload
