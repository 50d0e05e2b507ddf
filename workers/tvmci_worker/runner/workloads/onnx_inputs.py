"""Generates inputs for an ONNX model, within the ranges that the operators which read them accept.

TVM does not check indices or divisors, so an arbitrary integer would crash a correct model.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import onnx

from tvmci_worker.runner.failures import InvalidInputError
from tvmci_worker.runner.values import Value, is_integer_dtype
from tvmci_worker.runner.workloads import onnx_model
from tvmci_worker.runner.workloads.random_tensors import ValueRange, generate_tensor, get_default_dim_size


class _Operand(NamedTuple):
    """One input position of an operator."""

    operator: str
    position: int


# The outputs of these hold the elements of their first input; Concat's hold those of all its inputs.
_ELEMENT_PRESERVING_OPERATORS = {
    "Cast",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
}
# The second input of these holds indices into the first.
_INDEXING_OPERATORS = {
    "Gather",
    "GatherElements",
    "GatherND",
    "NegativeLogLikelihoodLoss",
    "Scatter",
    "ScatterElements",
    "ScatterND",
    "SoftmaxCrossEntropyLoss",
}
# Divisors, exponents, counts and sizes, which must be small positive integers.
_COUNT_OPERANDS = {
    _Operand("BitShift", 1),
    _Operand("ConstantOfShape", 0),
    _Operand("Div", 1),
    _Operand("Expand", 1),
    _Operand("Mod", 1),
    _Operand("Pad", 1),
    _Operand("Pow", 1),
    _Operand("Range", 2),
    _Operand("Reshape", 1),
    _Operand("Tile", 1),
    _Operand("TopK", 1),
}
_COUNT_RANGE = ValueRange(1, 4)
_POSITIVE_RANGE = ValueRange(0.5, 2)
_UNIT_RANGE = ValueRange(-0.9, 0.9)
_FLOAT_DOMAINS = {
    _Operand("Acos", 0): _UNIT_RANGE,
    _Operand("Acosh", 0): ValueRange(1, 3),
    _Operand("Asin", 0): _UNIT_RANGE,
    _Operand("Atanh", 0): _UNIT_RANGE,
    _Operand("BatchNormalization", 4): _POSITIVE_RANGE,
    _Operand("DequantizeLinear", 1): _POSITIVE_RANGE,
    _Operand("Div", 1): _POSITIVE_RANGE,
    _Operand("Log", 0): _POSITIVE_RANGE,
    _Operand("Mod", 1): _POSITIVE_RANGE,
    _Operand("Pow", 0): _POSITIVE_RANGE,
    _Operand("QuantizeLinear", 1): _POSITIVE_RANGE,
    _Operand("Reciprocal", 0): _POSITIVE_RANGE,
    _Operand("Sqrt", 0): _POSITIVE_RANGE,
}


def generate_inputs(
    model: onnx.ModelProto, given_inputs: dict[str, Value], dims: dict[str, int], seed: int
) -> Value:
    """Return the tuple of the model's arguments: those in `given_inputs`, and generated ones for the rest.

    A symbolic dimension takes its size from `dims`, or else from a given input. Raises `InvalidInputError`
    for an input that cannot be generated.
    """
    infos = onnx_model.list_inputs(model)
    dim_sizes = dict(dims)
    for info in infos:
        if info.name in given_inputs:
            declared_dims = info.type.tensor_type.shape.dim
            for dim, size in zip(declared_dims, given_inputs[info.name].shape, strict=False):
                if dim.dim_param:
                    dim_sizes.setdefault(dim.dim_param, size)

    missing_infos = [info for info in infos if info.name not in given_inputs]
    shapes = {info.name: _choose_shape(info, dim_sizes) for info in missing_infos}
    use_graph = _UseGraph(model, shapes)
    inputs = dict(given_inputs)
    for info in missing_infos:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        if is_integer_dtype(dtype):
            value_range = use_graph.choose_integer_range(info.name)
        else:
            value_range = use_graph.choose_float_range(info.name)
        inputs[info.name] = generate_tensor(info.name, shapes[info.name], dtype, seed, value_range)
    return tuple(inputs[info.name] for info in infos)


def _choose_shape(info: onnx.ValueInfoProto, dim_sizes: dict[str, int]) -> list[int]:
    """Return the shape to generate. Default sizes are added to `dim_sizes`, so that other inputs agree."""
    tensor_type = info.type.tensor_type
    if not tensor_type.HasField("shape") or not tensor_type.elem_type:
        raise InvalidInputError(
            f"input {info.name!r} is not a tensor of known rank and dtype, so it cannot be made up; "
            "supply it with `inputs`, or in a test-case folder"
        )
    shape = []
    for axis, dim in enumerate(tensor_type.shape.dim):
        default_size = get_default_dim_size(axis, len(tensor_type.shape.dim))
        if onnx_model.has_size(dim):
            shape.append(dim.dim_value)
        elif dim.dim_param.strip("?"):
            shape.append(dim_sizes.setdefault(dim.dim_param, default_size))
        else:
            shape.append(default_size)
    return shape


@dataclass(frozen=True)
class _Use:
    """A node that reads a value, and the position of that value among its inputs."""

    node: onnx.NodeProto
    position: int

    @property
    def operand(self) -> _Operand:
        return _Operand(self.node.op_type, self.position)

    @property
    def is_index(self) -> bool:
        return self.position == 1 and self.node.op_type in _INDEXING_OPERATORS

    @property
    def is_count(self) -> bool:
        return self.operand in _COUNT_OPERANDS

    @property
    def preserves_elements(self) -> bool:
        operator = self.node.op_type
        return operator == "Concat" or (self.position == 0 and operator in _ELEMENT_PRESERVING_OPERATORS)


class _UseGraph:
    """Follows an input through the model, to choose a range that suits every operator that it reaches."""

    def __init__(self, model: onnx.ModelProto, input_shapes: dict[str, list[int]]) -> None:
        self._model = model
        weight_shapes = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
        self._shapes = input_shapes | weight_shapes
        self._has_inferred_shapes = False
        self._uses_by_name: dict[str, list[_Use]] = defaultdict(list)
        for node in onnx_model.iterate_nodes(model.graph):
            for position, name in enumerate(node.input):
                self._uses_by_name[name].append(_Use(node, position))

    def choose_float_range(self, input_name: str) -> ValueRange | None:
        """Return the range of a floating-point input, or None if any value will do."""
        for use in self._find_uses(input_name, through_arithmetic=False):
            if use.operand in _FLOAT_DOMAINS:
                return _FLOAT_DOMAINS[use.operand]
        return ValueRange(1, 1) if _is_mask(input_name) else None

    def choose_integer_range(self, input_name: str) -> ValueRange | None:
        """Return the range of an integer input, or None if any value will do."""
        direct_uses = self._find_uses(input_name, through_arithmetic=False)
        index_bounds = [self._get_index_bound(use.node) for use in direct_uses if use.is_index]
        if index_bounds:
            return ValueRange(0, min(index_bounds))
        if _is_mask(input_name):
            return ValueRange(1, 2)
        if any(use.is_count for use in direct_uses):
            return _COUNT_RANGE
        all_uses = self._find_uses(input_name, through_arithmetic=True)
        if any(use.is_index for use in all_uses):
            return ValueRange(0, 2)
        if any(use.is_count for use in all_uses):
            return _COUNT_RANGE
        return None

    def _find_uses(self, name: str, *, through_arithmetic: bool) -> list[_Use]:
        """Return the uses of `name` and of each value that holds its elements, or is computed from them."""
        uses = []
        pending_names = [name]
        seen_names = {name}
        while pending_names:
            for use in self._uses_by_name[pending_names.pop()]:
                uses.append(use)
                reads_elements = use.node.op_type not in onnx_model.SHAPE_OPERATORS
                if use.preserves_elements or (through_arithmetic and reads_elements):
                    pending_names.extend(output for output in use.node.output if output not in seen_names)
                    seen_names.update(use.node.output)
        return uses

    def _get_index_bound(self, node: onnx.NodeProto) -> int:
        """Return the exclusive upper bound of the node's indices. If it is unknown, only index 0 is safe."""
        shape = self._get_shape(node.input[0]) or [1]
        if node.op_type.endswith("ND"):
            return max(min(shape), 1)
        default_axis = 1 if node.op_type.endswith("Loss") else 0
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), default_axis)
        if not -len(shape) <= axis < len(shape):
            return 1
        return max(shape[axis], 1)

    def _get_shape(self, name: str) -> list[int] | None:
        if name not in self._shapes and not self._has_inferred_shapes:  # inference is slow on a large model
            self._has_inferred_shapes = True
            for info in onnx.shape_inference.infer_shapes(self._model).graph.value_info:
                self._shapes.setdefault(info.name, [dim.dim_value for dim in info.type.tensor_type.shape.dim])
        return self._shapes.get(name)


def _is_mask(input_name: str) -> bool:
    """Return whether the input is named like an attention mask, which is generated as all ones."""
    return "mask" in input_name.lower()
