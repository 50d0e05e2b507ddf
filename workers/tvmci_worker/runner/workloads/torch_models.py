"""Loads PyTorch models, runs them eagerly for reference, and imports them into Relax.

This module imports PyTorch, which a toolchain may lack, so import it late.
"""

from __future__ import annotations

import copy
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
import tvm
from torch.utils import _pytree as pytree

from tvmci_worker.protocol.status import Status
from tvmci_worker.runner.compat.modules import import_torch_frontend
from tvmci_worker.runner.failures import InvalidInputError, blame
from tvmci_worker.runner.values import Value


class TorchInputs(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def load_exported_program(path: str) -> Any:
    """Load a .pt2 file. Raises `TaskFailedError`, with the status `invalid`, if that fails."""
    with open(path, "rb") as file, blame(Status.INVALID, "it is not the work of torch.export.save: "):
        return torch.export.load(file)


def get_example_inputs(model: Any, given_inputs: Any) -> TorchInputs:
    """Convert a workload's `inputs`. If that is None, return those that an exported program holds.

    Raises `InvalidInputError` if there are neither.
    """
    if given_inputs is None:
        saved_inputs = getattr(model, "example_inputs", None)
        if not saved_inputs:
            raise InvalidInputError("a PyTorch model needs example `inputs`")
        args, kwargs = saved_inputs
        return TorchInputs(args=tuple(args), kwargs=dict(kwargs))
    inputs = pytree.tree_map_only(np.ndarray, torch.tensor, given_inputs)
    if isinstance(inputs, dict):
        return TorchInputs(args=(), kwargs=inputs)
    if isinstance(inputs, list | tuple):
        return TorchInputs(args=tuple(inputs), kwargs={})
    return TorchInputs(args=(inputs,), kwargs={})


def read_inputs(program: Any, path: str) -> TorchInputs:
    """Read a NumPy file whose arrays have the names of the exported program's inputs, or are in their order.

    Raises `TaskFailedError`, with the status `invalid`, for any other file.
    """
    input_names = list(program.graph_signature.user_inputs)
    with blame(Status.INVALID, "`inputs`: "):
        content = np.load(path)
        arrays = {"": content} if isinstance(content, np.ndarray) else dict(content)
    if set(arrays) == set(input_names):
        ordered_arrays = [arrays[name] for name in input_names]
    elif len(arrays) == len(input_names) and set(arrays).isdisjoint(input_names):
        ordered_arrays = list(arrays.values())
    else:
        raise InvalidInputError(f"`inputs` must hold the arrays {', '.join(map(str, input_names))}")
    tensors = [torch.tensor(array) for array in ordered_arrays]
    args, kwargs = pytree.tree_unflatten(tensors, program.call_spec.in_spec)
    return TorchInputs(args, kwargs)


def flatten_to_numpy(tree: Any) -> Value:
    """Return the leaves of `tree` as a flat tuple, which is what TVM's import takes and returns."""
    return tuple(_to_numpy(leaf) for leaf in pytree.tree_leaves(tree))


def run_eagerly(model: Any, inputs: TorchInputs) -> Any:
    """Call `model` on a copy of `inputs`. A failure raises `TaskFailedError` with the status `invalid`."""
    inputs = copy.deepcopy(inputs)  # the model may write to its arguments
    with blame(Status.INVALID, "PyTorch itself fails on these inputs: "), torch.no_grad():
        module = model.eval() if isinstance(model, torch.nn.Module) else model.module()
        return module(*inputs.args, **inputs.kwargs)


def convert_to_relax(model: Any, inputs: TorchInputs | None, dynamic_shapes: Any) -> Any:
    """Return the IRModule of an exported program, or of a module, which needs `inputs` to be exported.

    Raises `TaskFailedError`: `invalid` if PyTorch cannot export the module, `error` if TVM's import fails.
    """
    warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns about its own code
    if isinstance(model, torch.nn.Module):
        assert inputs is not None
        with blame(Status.INVALID, "torch.export fails: "):
            model = torch.export.export(
                model.eval(), inputs.args, inputs.kwargs, dynamic_shapes=dynamic_shapes
            )
    with blame(Status.ERROR):
        return import_torch_frontend().from_exported_program(model)


def _to_numpy(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    # Through TVM, because PyTorch's own conversion rejects bfloat16.
    return tvm.runtime.from_dlpack(leaf.detach().cpu().contiguous()).numpy()
