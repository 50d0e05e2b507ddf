"""A shape computed at run time from a shape argument, and a tensor reshaped by that argument."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T
from tvm_ffi import Shape


@I.ir_module
class Module:
    @R.function
    def main(shape: R.Shape(["rows", "cols"]), x: R.Tensor(("rows * cols",), "float32")):
        rows, cols = T.int64(), T.int64()
        return (R.shape([rows * cols + 1, cols // 2, cols % rows]), R.reshape(x, R.shape([cols, rows])))


inputs = [Shape([3, 5]), np.arange(15, dtype="float32")]


def expected(shape, x):
    rows, cols = shape
    return (Shape([rows * cols + 1, cols // 2, cols % rows]), x.reshape(cols, rows))
