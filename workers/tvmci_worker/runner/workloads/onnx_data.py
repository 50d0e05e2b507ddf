"""Prepares an ONNX workload: validates its files, and reads or generates its inputs and stored outputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import numpy_helper

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.input_tasks import PrepareResponse
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.workload import DataSetFiles, WorkloadDescription
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import InvalidInputError, blame, describe_exception
from tvmci_worker.runner.values import Tensor, Value, normalize_value
from tvmci_worker.runner.workloads import onnx_model
from tvmci_worker.runner.workloads.onnx_inputs import generate_inputs
from tvmci_worker.runner.workloads.onnx_reference import create_onnxruntime_session
from tvmci_worker.runner.workloads.prepared_data import PreparedData

_RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}

_ValueInfos = Sequence[onnx.ValueInfoProto]


@dataclass(frozen=True)
class _DataSets:
    """For each data set, a tuple of inputs and one of outputs. `outputs` is empty if none are stored."""

    inputs: list[Value]
    outputs: list[Value]
    has_generated_inputs: bool = False


def prepare_onnx_data(
    context: TaskContext, workload: WorkloadDescription, data_set_files: list[DataSetFiles]
) -> PreparedData:
    """Read a test case's `data_set_files`. Without any, read the user's arrays and generate the other inputs.

    Raises `TaskFailedError`, with the status `invalid`, if the model or the data is malformed.
    """
    model_path = onnx_model.get_model_path(context, workload)
    model = onnx_model.load_model(model_path, with_external_data=False)
    _check_model(model_path)
    _check_dim_names(model, workload.dims)
    onnx_model.bind_dims(model, workload.dims)

    if data_set_files:
        data_sets = _read_test_case(context, model, data_set_files)
    else:
        data_sets = _read_user_arrays(context, model, workload)
    input_infos = onnx_model.list_inputs(model)
    output_infos = list(model.graph.output)
    for inputs in data_sets.inputs:
        _check_declared_types(input_infos, inputs, are_inputs=True)
    for outputs in data_sets.outputs:
        _check_declared_types(output_infos, outputs, are_inputs=False)

    dims = [dim for info in input_infos + output_infos for dim in info.type.tensor_type.shape.dim]
    first_inputs = {info.name: value for info, value in zip(input_infos, data_sets.inputs[0], strict=True)}
    response = PrepareResponse(
        operators=sorted({node.op_type for node in onnx_model.iterate_nodes(model.graph)}),
        output_names=[info.name for info in output_infos],
        unsized_dims=onnx_model.list_unsized_dims(model),
        is_static=all(dim.dim_value > 0 for dim in dims),
        has_generated_inputs=data_sets.has_generated_inputs,
        random_operator=_find_random_operator(model, first_inputs),
    )
    expected_values = {blob_names.EXPECTED: data_sets.outputs} if data_sets.outputs else {}
    return PreparedData(response, data_sets.inputs, expected_values)


def _check_model(model_path: str) -> None:
    try:
        onnx.checker.check_model(model_path)
    except Exception as checker_error:
        # Models that violate the standard are shipped and still run, so onnxruntime has the last word.
        try:
            create_onnxruntime_session(model_path)
        except Exception:
            reason = describe_exception(checker_error).replace(f"{Path(model_path).parent}/", "")
            raise InvalidInputError(f"neither onnx nor onnxruntime accepts the model: {reason}") from None


def _check_dim_names(model: onnx.ModelProto, dims: dict[str, int]) -> None:
    known_names = onnx_model.list_unsized_dims(model)
    for name in sorted(dims):
        if name not in known_names:
            listed_names = ", ".join(known_names) or "none"
            raise InvalidInputError(f"the model has no dimension {name!r}; it has: {listed_names}")


def _read_test_case(
    context: TaskContext, model: onnx.ModelProto, data_set_files: list[DataSetFiles]
) -> _DataSets:
    input_infos = onnx_model.list_inputs(model)
    output_infos = list(model.graph.output)
    inputs = []
    outputs = []
    for files in data_set_files:
        inputs.append(_read_proto_files(context, files, input_infos, "input"))
        if files.outputs:
            outputs.append(_read_proto_files(context, files, output_infos, "output"))
    if 0 < len(outputs) < len(inputs):
        raise InvalidInputError("some data sets have outputs and some do not")
    return _DataSets(inputs, outputs)


def _read_proto_files(
    context: TaskContext, files: DataSetFiles, infos: _ValueInfos, role: Literal["input", "output"]
) -> Value:
    """Return a data set's values in the order of `infos`: by their names if those match, or else as filed."""
    paths = files.inputs if role == "input" else files.outputs
    if len(paths) != len(infos):
        raise InvalidInputError(
            f"{files.name} has {len(paths)} {role} files, and the model has {len(infos)} {role}s"
        )
    named_values = []
    for path, info in zip(paths, infos, strict=True):
        content = Path(context.blobs[blob_names.DATA_PREFIX + path]).read_bytes()
        with blame(Status.INVALID, f"{path} is unreadable: "):
            named_values.append(_parse_proto(content, info.type))
    values_by_name = dict(named_values)
    if sorted(values_by_name) == sorted(info.name for info in infos):
        return normalize_value([values_by_name[info.name] for info in infos])
    return normalize_value([value for _, value in named_values])


def _parse_proto(content: bytes, declared_type: onnx.TypeProto) -> tuple[str, object]:
    """Return the name and the value that a .pb file holds."""
    if declared_type.HasField("sequence_type"):
        sequence = onnx.SequenceProto.FromString(content)
        return sequence.name, numpy_helper.to_list(sequence)
    if declared_type.HasField("optional_type"):
        optional = onnx.OptionalProto.FromString(content)
        return optional.name, numpy_helper.to_optional(optional)
    tensor = onnx.TensorProto.FromString(content)
    return tensor.name, numpy_helper.to_array(tensor)


def _read_user_arrays(
    context: TaskContext, model: onnx.ModelProto, workload: WorkloadDescription
) -> _DataSets:
    """Return one data set, from the suite's `inputs` and `expected` files where it has them."""
    input_infos = onnx_model.list_inputs(model)
    output_infos = list(model.graph.output)
    given_inputs = _read_numpy_file(context, blob_names.INPUTS, input_infos)
    inputs = generate_inputs(model, given_inputs, workload.dims, workload.seed)
    has_generated_inputs = len(given_inputs) < len(input_infos)

    given_outputs = _read_numpy_file(context, blob_names.EXPECTED, output_infos)
    if not given_outputs:
        return _DataSets([inputs], outputs=[], has_generated_inputs=has_generated_inputs)
    for info in output_infos:
        if info.name not in given_outputs:
            raise InvalidInputError(f"`expected` lacks the output {info.name!r}")
    if has_generated_inputs:
        raise InvalidInputError("`expected` needs `inputs` to give every input")
    return _DataSets([inputs], outputs=[tuple(given_outputs[info.name] for info in output_infos)])


def _read_numpy_file(context: TaskContext, blob_name: str, infos: _ValueInfos) -> dict[str, Value]:
    """Return the arrays of an .npz or .npy blob by their names in `infos`; none if the blob is absent."""
    if blob_name not in context.blobs:
        return {}
    with blame(Status.INVALID, f"`{blob_name}` is not a NumPy .npz or .npy file: "):
        content = np.load(context.blobs[blob_name])
        arrays = {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)

    element_types = {info.name: info.type.tensor_type.elem_type for info in infos}
    positional_names = {f"arr_{index}": name for index, name in enumerate(element_types)}  # as in np.savez
    values = {}
    for key, array in arrays.items():
        name = key if key in element_types else positional_names.get(key)
        if name is None:
            raise InvalidInputError(
                f"`{blob_name}` has an array {key!r}, and the model has only: {', '.join(element_types)}"
            )
        if array.dtype.kind == "V":  # NumPy saves bfloat16 and similar dtypes as raw bytes
            with blame(Status.INVALID, f"`{blob_name}` has an unreadable {name!r}: "):
                array = array.view(onnx.helper.tensor_dtype_to_np_dtype(element_types[name]))
        values[name] = normalize_value(array)
    return values


def _check_declared_types(infos: _ValueInfos, values: Value, *, are_inputs: bool) -> None:
    """Check each tensor's dtype and shape. Among inputs, a symbolic dimension must also have one size."""
    role = "input" if are_inputs else "stored output"
    dim_sizes: dict[str, int] = {}
    for info, value in zip(infos, values, strict=True):
        tensor_type = info.type.tensor_type
        if not tensor_type.elem_type:  # a sequence, an optional, or an undeclared type
            continue
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        if value.dtype != dtype:
            raise InvalidInputError(f"{role} {info.name!r} is {value.dtype}, and the model declares {dtype}")
        if not tensor_type.HasField("shape"):
            continue
        previous_sizes = dict(dim_sizes)
        if not _matches_shape(value, tensor_type.shape, dim_sizes if are_inputs else None):
            declared_shape = _format_shape(tensor_type.shape, previous_sizes)
            raise InvalidInputError(
                f"{role} {info.name!r} has shape {list(value.shape)}, and the model declares {declared_shape}"
            )


def _matches_shape(tensor: Tensor, shape: onnx.TensorShapeProto, dim_sizes: dict[str, int] | None) -> bool:
    """Return whether `tensor` has `shape`, binding symbolic dimensions in `dim_sizes` if it is given."""
    if len(shape.dim) != tensor.ndim:
        return False
    for dim, size in zip(shape.dim, tensor.shape, strict=True):
        if dim_sizes is not None and dim.dim_param.isidentifier():
            if dim_sizes.setdefault(dim.dim_param, size) != size:
                return False
        elif dim.HasField("dim_value") and dim.dim_value not in (size, -1):
            return False
    return True


def _format_shape(shape: onnx.TensorShapeProto, dim_sizes: dict[str, int]) -> str:
    labels = [str(dim_sizes.get(dim.dim_param) or dim.dim_param or dim.dim_value or "?") for dim in shape.dim]
    return f"[{', '.join(labels)}]"


def _find_random_operator(model: onnx.ModelProto, inputs: dict[str, Value]) -> str | None:
    """Return an operator whose outputs differ between runtimes, given `inputs`, if the model has one."""
    for node in onnx_model.iterate_nodes(model.graph):
        if node.op_type in _RANDOM_OPERATORS or _is_active_dropout(node, model, inputs):
            return str(node.op_type)
    return None


def _is_active_dropout(node: onnx.NodeProto, model: onnx.ModelProto, inputs: dict[str, Value]) -> bool:
    if node.op_type != "Dropout" or len(node.input) != 3:
        return False
    _, ratio_name, training_mode_name = node.input
    if not training_mode_name or _is_known_zero(training_mode_name, model, inputs):
        return False
    return not _is_known_zero(ratio_name, model, inputs)


def _is_known_zero(name: str, model: onnx.ModelProto, inputs: dict[str, Value]) -> bool:
    """Return whether `name` is an input, a weight or a Constant, and all its elements are zero."""
    if name in inputs:
        return not np.any(inputs[name])
    weights = (tensor for tensor in model.graph.initializer if tensor.name == name)
    constants = (
        node.attribute[0].t for node in model.graph.node if node.op_type == "Constant" and name in node.output
    )
    tensor = next(itertools.chain(weights, constants), None)
    if tensor is None or not tensor.data_type:
        return False
    return not np.any(numpy_helper.to_array(tensor))
