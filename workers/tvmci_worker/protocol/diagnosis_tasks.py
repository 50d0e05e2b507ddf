"""The tasks that reduce a failing model, locate its fault and produce a reproducer."""

from __future__ import annotations

from dataclasses import dataclass, field

from tvmci_worker.protocol.checking import Tolerances
from tvmci_worker.protocol.input_tasks import ReferenceEngine
from tvmci_worker.protocol.task import EmptyResponse, TaskKind, TaskRequest
from tvmci_worker.protocol.workload import WorkloadDescription, WorkloadKind


@dataclass(frozen=True)
class GraphNode:
    """A node of an ONNX graph. `parent_indexes` are the nodes whose outputs it reads."""

    operator: str
    name: str
    outputs: list[str]
    parent_indexes: list[int]


@dataclass(frozen=True)
class EvaluateIntermediatesResponse:
    """The model's top-level nodes, in graph order."""

    nodes: list[GraphNode]


@dataclass(frozen=True)
class EvaluateIntermediatesRequest(TaskRequest[EvaluateIntermediatesResponse]):
    """List an ONNX model's nodes, and write every tensor between them to the blob `values`.

    Attributes:
        engine: If None, nothing is evaluated, and the blob has only the model's inputs.
    """

    kind = TaskKind.EVALUATE_INTERMEDIATES
    response_type = EvaluateIntermediatesResponse

    workload: WorkloadDescription
    data_set_index: int
    engine: ReferenceEngine | None


@dataclass(frozen=True)
class ExtractSubgraphRequest(TaskRequest[EmptyResponse]):
    """Write some nodes of an ONNX model as the blob `model`, with inputs and outputs from the blob `values`.

    Attributes:
        expose_intermediates: Make every value an output.
        as_test_case: Write the blobs `input_N.pb` and `output_N.pb` in place of `inputs` and `expected`.
    """

    kind = TaskKind.EXTRACT_SUBGRAPH
    response_type = EmptyResponse

    workload: WorkloadDescription
    node_indexes: list[int]
    expose_intermediates: bool = False
    as_test_case: bool = False


@dataclass(frozen=True)
class InterpretResponse:
    """`compiled_operators` have no NumPy implementation, so TVM compiled them."""

    matches_expected: bool
    compiled_operators: list[str]


@dataclass(frozen=True)
class InterpretRequest(TaskRequest[InterpretResponse]):
    """Evaluate the ONNX importer's output with NumPy on the blob `inputs`, and compare it with `expected`."""

    kind = TaskKind.INTERPRET
    response_type = InterpretResponse

    workload: WorkloadDescription
    data_set_index: int
    tolerances: Tolerances


@dataclass(frozen=True)
class ExportValuesResponse:
    """The Python source with which a reproducer reads the blob `data`.

    Attributes:
        input_expressions: One for each argument.
        check_statements: They check the variable `outputs`.
        call_count: How often the job's call is made, for a workload with `calls`.
    """

    input_expressions: list[str]
    check_statements: list[str] = field(default_factory=list)
    call_count: int = 1


@dataclass(frozen=True)
class ExportValuesRequest(TaskRequest[ExportValuesResponse]):
    """Convert one data set of the blobs `inputs` and, if present, `expected` to the blob `data`."""

    kind = TaskKind.EXPORT_VALUES
    response_type = ExportValuesResponse

    workload_kind: WorkloadKind
    data_set_index: int
    tolerances: Tolerances


@dataclass(frozen=True)
class RunReproducerRequest(TaskRequest[EmptyResponse]):
    """Run the Python source `script` in a directory that has each blob under its name."""

    kind = TaskKind.RUN_REPRODUCER
    response_type = EmptyResponse

    script: str
