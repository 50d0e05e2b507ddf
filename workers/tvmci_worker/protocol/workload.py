"""Describes the workload, target and pipeline of a task.

A request is part of its task's cache key. So these types hold no name and no path of the driver's machine.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.string_enum import StringEnum

ExecMode = Literal["bytecode", "compiled"]


class WorkloadKind(StringEnum):
    """The format of a workload's main file."""

    ONNX = "onnx"
    PYTHON = "python"
    PT2 = "pt2"


@dataclass(frozen=True)
class WorkloadDescription:
    """A workload whose files are the task's blobs `workload/PATH`.

    Attributes:
        main: The PATH of the main file.
        files: Every PATH, including `main`.
        dims: The sizes of symbolic dimensions. Empty in an ONNX build that leaves them symbolic.
        params: The arguments offered to a Python workload's functions.
        seed: Seeds inputs and weights. An ONNX build does not use it, and passes 0 to share its cache entry.
        calls: The names that a Python workload's `calls` generator yields.
    """

    kind: WorkloadKind
    main: str
    files: list[str]
    dims: dict[str, int] = field(default_factory=dict)
    params: JsonObject = field(default_factory=dict)
    seed: int = 0
    calls: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class DataSetFiles:
    """A `test_data_set_N` directory of an ONNX test case. Each file is the task's blob `data/PATH`."""

    name: str
    inputs: list[str]
    outputs: list[str]

    def to_json(self) -> JsonObject:
        """Return the object that a stored workload has for this data set."""
        return {"name": self.name, "inputs": self.inputs, "outputs": self.outputs}


@dataclass(frozen=True)
class ResolvedTargetMap:
    """TVM target configurations that a toolchain has checked and normalized.

    Attributes:
        devices: The target of each device type. It always has `cpu`.
        host: The target of the host code.
    """

    devices: dict[str, JsonObject]
    host: JsonObject

    @property
    def primary_device_type(self) -> str:
        """The first device type other than the CPU, or `cpu` if there is none."""
        return next((device_type for device_type in self.devices if device_type != "cpu"), "cpu")

    def to_json(self) -> JsonObject:
        """Return the object that is stored, and from which a target's text is derived."""
        return {"devices": self.devices, "host": self.host}

    @classmethod
    def from_json(cls, target_map: JsonObject) -> ResolvedTargetMap:
        """Invert `to_json`."""
        return cls(devices=target_map["devices"], host=target_map["host"])


@dataclass(frozen=True)
class PipelineDescription:
    """A pipeline whose files are the task's blobs `pipeline/PATH`. docs/pipelines.md defines the fields.

    Attributes:
        passes: For each pass, its `name` and its keyword arguments.
        dlight: For each schedule rule, its `name` and its keyword arguments.
        directory: The PATH that `imports`, `function` and `database` are relative to.
    """

    passes: list[JsonObject] = field(default_factory=list)
    skip: list[str] = field(default_factory=list)
    then_default: bool = True
    exec_mode: ExecMode = "bytecode"
    imports: list[str] | None = None
    function: str | None = None
    args: JsonObject = field(default_factory=dict)
    opt_level: int | None = None
    config: JsonObject = field(default_factory=dict)
    database: str | None = None
    dlight: list[JsonObject] | None = None
    directory: str = "."


def is_single_target(table: JsonObject) -> bool:
    """Return whether `table` is one target, and not a table of targets by device type."""
    return "kind" in table or "tag" in table
