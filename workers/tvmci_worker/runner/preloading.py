"""Imports modules in the sandbox's main process, so that each task's fork starts with them loaded."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from pathlib import Path

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.json_codec import decode, get_decoder
from tvmci_worker.protocol.messages import ReadyMessage, RunTaskMessage, SandboxRole
from tvmci_worker.protocol.task import TaskKind
from tvmci_worker.protocol.workload import WorkloadDescription, WorkloadKind
from tvmci_worker.runner import processes
from tvmci_worker.runner.child import ChildMessage
from tvmci_worker.runner.compat.modules import import_onnx_frontend, import_torch_frontend
from tvmci_worker.runner.task_loader import load_task_handler

_TOOLCHAIN_TASK_KINDS = (
    TaskKind.PREPARE,
    TaskKind.BUILD,
    TaskKind.EXECUTE,
    TaskKind.MEASURE,
    TaskKind.MEASURE_PAIRS,
)
_REFERENCE_TASK_KINDS = (TaskKind.PREPARE, TaskKind.REFERENCE)
_ONNX_PREPARATION_MODULE = "tvmci_worker.runner.workloads.onnx_data"
_TORCH_EXPORT_MODULES = ("torch._dynamo", "torch._export.serde.serialize")


def preload_modules(role: SandboxRole) -> ReadyMessage:
    """Import what the tasks of `role` need, and return the message that identifies the toolchain."""
    if role is SandboxRole.BARE:
        return ReadyMessage()
    gc.disable()
    if role is SandboxRole.TOOLCHAIN:
        stamp = _preload_toolchain()
    else:
        stamp = None
        _preload_tasks(_REFERENCE_TASK_KINDS)
    for message_type in RunTaskMessage, ChildMessage:
        get_decoder(message_type)
    gc.freeze()  # otherwise a fork's first collection would copy every page
    gc.enable()
    processes.compact_memory()
    return ReadyMessage(stamp)


def _preload_toolchain() -> str:
    """Import TVM and its tasks, and return the toolchain's stamp."""
    importlib.import_module("tvm")  # first, so that the error of a toolchain without TVM names it
    _preload_tasks(_TOOLCHAIN_TASK_KINDS)
    with contextlib.suppress(ImportError):
        import_onnx_frontend()
    from tvmci_worker.runner.tasks.inspect import compute_stamp

    return compute_stamp()


def _preload_tasks(kinds: tuple[TaskKind, ...]) -> None:
    for kind in kinds:
        load_task_handler(kind)
    with contextlib.suppress(ImportError):  # a toolchain without onnx can still run Python workloads
        importlib.import_module(_ONNX_PREPARATION_MODULE)


def preload_torch_export(task: RunTaskMessage) -> None:
    """Import the modules of `torch.export` if `task` is the first to need them.

    That takes a second or two, which a run without PyTorch workloads should not spend.
    """
    if task.kind not in (TaskKind.PREPARE, TaskKind.BUILD):
        return
    if "torch" not in sys.modules or _TORCH_EXPORT_MODULES[0] in sys.modules:
        return
    if not _may_use_torch(decode(WorkloadDescription, task.request["workload"]), task.blobs):
        return
    # If an import fails, it fails again in the task, which reports it.
    for module_name in _TORCH_EXPORT_MODULES:
        with contextlib.suppress(Exception):
            importlib.import_module(module_name)
    with contextlib.suppress(Exception):
        import_torch_frontend()
    gc.freeze()


def _may_use_torch(workload: WorkloadDescription, blobs: dict[str, str]) -> bool:
    if workload.kind is WorkloadKind.PYTHON:
        return b"torch" in Path(blobs[blob_names.WORKLOAD_PREFIX + workload.main]).read_bytes()
    return workload.kind is WorkloadKind.PT2
