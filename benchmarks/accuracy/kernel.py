"""A workload of one kernel over the rows of a matrix. In the toolchain `head`, `change` alters it.

A number adds that percentage of rows. "twin" changes a constant, so the code differs and is equally fast.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm import relax, te
from tvm.relax import op


class Kernel(NamedTuple):
    """Both are functions of the matrix `x` and a scalar constant `c`."""

    in_relax: Callable
    in_numpy: Callable


def create_weights(row_count, column_count):
    return np.full((int(row_count), column_count), 0.01, "float32")


def create_matmul(column_count):
    return Kernel(
        lambda x, c: op.add(op.matmul(x, relax.const(create_weights(x.ty.shape[1], column_count))), c),
        lambda x, c: x @ create_weights(x.shape[1], column_count) + c,
    )


KERNELS = {
    "scale": Kernel(lambda x, c: op.multiply(x, c), lambda x, c: x * c),
    "shift": Kernel(lambda x, c: op.add(x, c), lambda x, c: x + c),
    "relu": Kernel(lambda x, c: op.maximum(x, c), lambda x, c: np.maximum(x, c)),
    "exp": Kernel(lambda x, c: op.exp(op.add(x, c)), lambda x, c: np.exp(x + c)),
    "tanh": Kernel(lambda x, c: op.add(op.tanh(x), c), lambda x, c: np.tanh(x) + c),
    "sqrt": Kernel(lambda x, c: op.add(op.sqrt(op.abs(x)), c), lambda x, c: np.sqrt(abs(x)) + c),
    "sum": Kernel(lambda x, c: op.add(op.sum(op.abs(x), 1), c), lambda x, c: abs(x).sum(1) + c),
    "max": Kernel(lambda x, c: op.add(op.max(x, 1), c), lambda x, c: x.max(1) + c),
    "softmax": Kernel(
        lambda x, c: op.add(op.nn.softmax(x), c),
        lambda x, c: np.exp(x) / np.exp(x).sum(1, keepdims=True) + c,
    ),
    "matmul": create_matmul(8),
    "wide": create_matmul(250),
}


def get_row_factor(change):
    if os.environ.get("SIDE") != "head" or change == "twin":
        return 1
    return 1 + change / 100


def get_constant(change):
    return 3.0 if os.environ.get("SIDE") == "head" and change == "twin" else 2.0


def create_parallel_tanh(x, constant):
    """Return `tanh` as a tensor expression whose loop over the rows is parallel."""
    from tvm import tirx

    def create_loops(inputs, outputs):
        row = tirx.Var("row", "int64")
        column = tirx.Var("column", "int64")
        store = tirx.BufferStore(outputs[0], tirx.tanh(inputs[0][row, column]) + constant, [row, column])
        zero = tirx.const(0, "int64")
        column_loop = tirx.For(column, zero, x.shape[1], tirx.ForKind.SERIAL, store)
        return tirx.For(row, zero, x.shape[0], tirx.ForKind.PARALLEL, column_loop)

    return te.extern(x.shape, [x], create_loops, dtype="float32")


# tvmci calls the next two by name, with the entry's `params`.


def module(kernel, shape, change):
    constant = get_constant(change)
    row_count = round(shape[0] * get_row_factor(change))
    x = relax.Var("x", relax.TensorType((row_count, shape[1]), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        if kernel == "parallel":
            output = builder.emit_te(create_parallel_tanh, x, constant)
        else:
            output = builder.emit(KERNELS[kernel].in_relax(x, relax.const(constant, "float32")))
        builder.emit_func_output(output)
    return builder.get()


def expected(x, kernel, change):
    reference = KERNELS["tanh" if kernel == "parallel" else kernel].in_numpy
    return reference(x, np.float32(get_constant(change)))
