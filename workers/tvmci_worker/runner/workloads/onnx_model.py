"""Loads an ONNX workload's model, and queries its graph."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.workload import WorkloadDescription
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import blame

# These read only the shape of their input, and not its elements.
SHAPE_OPERATORS = ("Shape", "Size")


def get_model_path(context: TaskContext, workload: WorkloadDescription) -> str:
    """Return a path of the model. It is staged only if it has external data, which must lie beside it."""
    if len(workload.files) == 1:
        return context.get_workload_file(workload.main)
    return str(context.stage_workload(workload))


def load_model(path: str, *, with_external_data: bool = True) -> onnx.ModelProto:
    """Parse the model at `path`. Raises `TaskFailedError`, with the status `invalid`, if that fails."""
    with blame(Status.INVALID, "the model is unreadable: "):
        return onnx.load(path, format="protobuf", load_external_data=with_external_data)


def list_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs that a caller must supply. Older models also list their weights as inputs."""
    weight_names = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in weight_names]


def iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of `graph`, each followed by the nodes of its subgraphs."""
    for node in graph.node:
        yield node
        for subgraph in _list_subgraphs(node):
            yield from iterate_nodes(subgraph)


def list_node_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the names that `node` reads, with all that its subgraphs use, wherever those are defined."""
    subgraphs = _list_subgraphs(node)
    names = list(node.input)
    for subgraph in subgraphs:
        names.extend(name for inner_node in iterate_nodes(subgraph) for name in inner_node.input)
    for subgraph in subgraphs:
        names.extend(info.name for info in subgraph.output)
    return [name for name in names if name]  # an omitted optional input has an empty name


def has_size(dim: onnx.TensorShapeProto.Dimension) -> bool:
    """Return whether `dim` is a constant. Some exporters write -1 for one that is not."""
    return dim.HasField("dim_value") and dim.dim_value >= 0


def list_unsized_dims(model: onnx.ModelProto) -> list[str]:
    """Return the distinct input dimensions that have no size. One without a name is called `INPUT:AXIS`."""
    names = []
    for info in list_inputs(model):
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if not has_size(dim):
                names.append(f"{info.name}:{axis}" if dim.dim_param in ("", "?") else dim.dim_param)
    return list(dict.fromkeys(names))


def find_constant_values(model: onnx.ModelProto) -> set[str]:
    """Return the node outputs that do not depend on the inputs' elements, which an importer may fold."""
    is_static = not list_unsized_dims(model)
    variable_names = {info.name for info in list_inputs(model)}
    for node in model.graph.node:
        is_known_shape = is_static and node.op_type in SHAPE_OPERATORS
        if not is_known_shape and variable_names.intersection(list_node_inputs(node)):
            variable_names.update(node.output)
    return {name for node in model.graph.node for name in node.output} - variable_names


def bind_dims(model: onnx.ModelProto, dims: dict[str, int]) -> None:
    """Set, in place, the size of each dimension that `dims` names, by its own name or as `INPUT:AXIS`."""
    for info in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            size = dims.get(f"{info.name}:{axis}", dims.get(dim.dim_param))
            if size is not None:
                dim.dim_value = size


def _list_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]
