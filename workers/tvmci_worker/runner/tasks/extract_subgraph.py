"""The `extract_subgraph` task: makes a model of some nodes of an ONNX model.

The tensors that flow into those nodes become its inputs, with the values that the reference computed.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.diagnosis_tasks import ExtractSubgraphRequest
from tvmci_worker.protocol.task import EmptyResponse
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import InvalidInputError
from tvmci_worker.runner.values import Tensor, load_value
from tvmci_worker.runner.workloads import onnx_model

_MIN_IR_VERSION = 4  # before that, every initializer had to be an input too


@dataclass(frozen=True)
class _Boundary:
    """The tensors that cross a subgraph's boundary. Constants stay constants, since a fault may need that."""

    input_names: list[str]
    output_names: list[str]
    initializers: list[onnx.TensorProto]


def run_task(request: ExtractSubgraphRequest, context: TaskContext) -> EmptyResponse:
    """Write the blob `model`, its inputs and, if all their values are known, its expected outputs.

    Raises:
        InvalidInputError: The value or type of a tensor at the boundary is unknown.
    """
    model = onnx_model.load_model(onnx_model.get_model_path(context, request.workload))
    onnx_model.bind_dims(model, request.workload.dims)
    names, tensors = load_value(context.blobs[blob_names.INTERMEDIATE_VALUES])
    values: dict[str, Tensor] = dict(zip(names, tensors, strict=True))
    nodes = [model.graph.node[index] for index in request.node_indexes]
    boundary = _find_boundary(model, nodes, values, request.expose_intermediates)
    subgraph_model = _create_model(model, nodes, boundary, values)
    onnx.save(subgraph_model, context.add_output(blob_names.SUBGRAPH_MODEL), format="protobuf")

    inputs = {name: values[name] for name in boundary.input_names}
    expected = {}
    if all(name in values for name in boundary.output_names):
        expected = {name: values[name] for name in boundary.output_names}
    if request.as_test_case:
        _write_tensor_files(context, "input", inputs)
        _write_tensor_files(context, "output", expected)
    else:
        _write_npz(context, blob_names.INPUTS, inputs)
        _write_npz(context, blob_names.EXPECTED, expected)
    return EmptyResponse()


def _find_boundary(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], values: dict[str, Tensor], expose_intermediates: bool
) -> _Boundary:
    graph = model.graph
    constant_names = onnx_model.find_constant_values(model)
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    top_level_names = set(initializers)  # as opposed to the names inside an If or a Loop
    top_level_names.update(info.name for info in graph.input)
    top_level_names.update(name for node in graph.node for name in node.output)

    # These two are dicts, to keep the graph's order.
    produced = dict.fromkeys(name for node in nodes for name in node.output if name)
    consumed = dict.fromkeys(
        name for node in nodes for name in onnx_model.list_node_inputs(node) if name in top_level_names
    )
    required_outputs = {info.name for info in graph.output}
    if expose_intermediates:
        required_outputs.update(set(values) - constant_names)

    incoming = [name for name in consumed if name not in produced and name not in initializers]
    for name in incoming:
        if name not in values:
            raise InvalidInputError(f"the value of {name!r} is not known")
    used_initializers = [initializers[name] for name in consumed if name in initializers]
    folded_constants = [
        numpy_helper.from_array(values[name], name) for name in incoming if name in constant_names
    ]
    return _Boundary(
        input_names=[name for name in incoming if name not in constant_names],
        output_names=[name for name in produced if name in required_outputs or name not in consumed],
        initializers=used_initializers + folded_constants,
    )


def _create_model(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], boundary: _Boundary, values: dict[str, Tensor]
) -> onnx.ModelProto:
    # Inferred types keep symbolic sizes, which a fault may need, and describe outputs that have no value.
    inferred_types: dict[str, onnx.ValueInfoProto] = {}
    if onnx_model.list_unsized_dims(model) or not all(name in values for name in boundary.output_names):
        inferred = onnx.shape_inference.infer_shapes(model).graph
        inferred_types = {
            info.name: info for info in (*inferred.input, *inferred.value_info, *inferred.output)
        }
    graph = helper.make_graph(
        nodes,
        name="reduced",
        inputs=[_get_value_info(name, inferred_types, values) for name in boundary.input_names],
        outputs=[_get_value_info(name, inferred_types, values) for name in boundary.output_names],
        initializer=boundary.initializers,
    )
    may_call_functions = any(node.domain for node in onnx_model.iterate_nodes(graph))
    return helper.make_model(
        graph,
        ir_version=max(model.ir_version, _MIN_IR_VERSION),
        opset_imports=model.opset_import,
        functions=list(model.functions) if may_call_functions else [],
    )


def _get_value_info(
    name: str, inferred_types: dict[str, onnx.ValueInfoProto], values: dict[str, Tensor]
) -> onnx.ValueInfoProto:
    """Return the inferred type of `name` if it has a shape, and otherwise the type of its value."""
    inferred = inferred_types.get(name)
    if inferred is not None and (inferred.type.tensor_type.HasField("shape") or name not in values):
        return inferred
    if name not in values:
        raise InvalidInputError(f"the type of {name!r} is not known")
    tensor = values[name]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)


def _write_tensor_files(context: TaskContext, prefix: str, tensors: dict[str, Tensor]) -> None:
    """Write each of `tensors` as the blob `PREFIX_N.pb`."""
    for index, (name, tensor) in enumerate(tensors.items()):
        content = numpy_helper.from_array(tensor, name).SerializeToString()
        Path(context.add_output(f"{prefix}_{index}.pb")).write_bytes(content)


def _write_npz(context: TaskContext, blob_name: str, tensors: dict[str, Tensor]) -> None:
    """Write `tensors` in order as one blob, unless there are none. Text is converted, to avoid pickle."""
    if tensors:
        arrays = [tensor.astype(str) if tensor.dtype == object else tensor for tensor in tensors.values()]
        np.savez(context.add_output(blob_name, ".npz"), *arrays)
