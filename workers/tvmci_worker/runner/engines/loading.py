"""Opens the engine that a program's description names."""

from __future__ import annotations

from collections.abc import Callable

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.messages import BoardSession
from tvmci_worker.protocol.program_tasks import EngineKind, ProgramDescription
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.engines.engine import Engine, Program
from tvmci_worker.runner.engines.tvm_vm import open_vm_engine
from tvmci_worker.runner.values import Value, load_value

_ENGINE_FACTORIES: dict[EngineKind, Callable[[ProgramDescription, TaskContext, BoardSession | None], Engine]]
_ENGINE_FACTORIES = {EngineKind.TVM_VM: open_vm_engine}


def open_engine(
    description: ProgramDescription, context: TaskContext, board_session: BoardSession | None
) -> Engine:
    """Return the engine of `description`: on the board of `board_session`, or in this process."""
    return _ENGINE_FACTORIES[description.engine](description, context, board_session)


def load_program(description: ProgramDescription, context: TaskContext) -> Program:
    """Load the only program of a task, on the task's board if it has one."""
    engine = open_engine(description, context, context.board_session)
    return engine.load_program(description, context)


def load_data_set(context: TaskContext, data_set_index: int = 0) -> Value:
    """Return the arguments of one data set of the blob `inputs`."""
    return load_value(context.blobs[blob_names.INPUTS])[data_set_index]
