"""Finds the function that runs each kind of task."""

from __future__ import annotations

import functools
import importlib
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvmci_worker.protocol.json_codec import get_decoder
from tvmci_worker.protocol.task import TaskKind
from tvmci_worker.runner.context import TaskContext


@dataclass(frozen=True)
class TaskHandler:
    """A task's function, and the function that converts parsed JSON to its request."""

    run_task: Callable[[Any, TaskContext], object]
    decode_request: Callable[[Any], Any]


@functools.cache
def load_task_handler(kind: TaskKind) -> TaskHandler:
    """Import the module of `kind`. Calling this before forking saves each fork that work."""
    module = importlib.import_module(f"tvmci_worker.runner.tasks.{kind.value}")
    request_type = typing.get_type_hints(module.run_task)["request"]
    return TaskHandler(run_task=module.run_task, decode_request=get_decoder(request_type))
