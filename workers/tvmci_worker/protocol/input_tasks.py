"""The tasks that produce a workload's inputs and expected outputs: `prepare` and `reference`."""

from __future__ import annotations

from dataclasses import dataclass, field

from tvmci_worker.protocol.string_enum import StringEnum
from tvmci_worker.protocol.task import EmptyResponse, TaskKind, TaskRequest
from tvmci_worker.protocol.workload import DataSetFiles, WorkloadDescription


@dataclass(frozen=True)
class ExpectedCall:
    """The expected values of one of a workload's `calls`: their blob, and how often the call is made."""

    blob_name: str
    count: int


@dataclass(frozen=True)
class PrepareResponse:
    """What later tasks need to know about a workload.

    Attributes:
        entry: The function to call; None if the workload has `calls`.
        reference: What a result reports as the source of the blob `expected`: `stored` or `pytorch`.
        operators: ONNX: the model's distinct operators.
        output_names: ONNX: the model's outputs. None for other workloads.
        unsized_dims: ONNX: the input dimensions that remain symbolic.
        is_static: ONNX: whether every input and output dimension has a size.
        has_generated_inputs: ONNX: whether tvmci generated an input.
        random_operator: ONNX: an operator whose values no two runtimes share.
        is_pytorch: Whether the model is PyTorch's.
        registers_functions: Whether the file registers functions with TVM, which its artifact may call.
        weight_names: With `calls`: the keys of `weights`, if that is a dict.
        expected_calls: With `calls`: by name, the calls that `expected` yields.
    """

    entry: str | None = "main"
    reference: str = "stored"
    operators: list[str] = field(default_factory=list)
    output_names: list[str] | None = None
    unsized_dims: list[str] = field(default_factory=list)
    is_static: bool = False
    has_generated_inputs: bool = False
    random_operator: str | None = None
    is_pytorch: bool = False
    registers_functions: bool = False
    weight_names: list[str | int] | None = None
    expected_calls: dict[str, ExpectedCall] = field(default_factory=dict)


@dataclass(frozen=True)
class PrepareRequest(TaskRequest[PrepareResponse]):
    """Validate a workload's files, and write the blobs `inputs` and, if the files define it, `expected`."""

    kind = TaskKind.PREPARE
    response_type = PrepareResponse

    workload: WorkloadDescription
    data_sets: list[DataSetFiles] = field(default_factory=list)


class ReferenceEngine(StringEnum):
    """What evaluates an ONNX model without TVM, in order of preference. A result reports the value."""

    ONNXRUNTIME = "onnxruntime"
    EVALUATOR = "evaluator"  # onnx.reference.ReferenceEvaluator


@dataclass(frozen=True)
class ReferenceRequest(TaskRequest[EmptyResponse]):
    """Evaluate an ONNX model on the blob `inputs`, and write the blob `expected`."""

    kind = TaskKind.REFERENCE
    response_type = EmptyResponse

    workload: WorkloadDescription
    engine: ReferenceEngine
