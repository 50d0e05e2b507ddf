"""Prim scalars computed at run time from a tensor's symbolic dimensions."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor(("rows", "cols"), "float32")):
        rows, cols = T.int64(), T.int64()
        return (R.prim_value(rows), R.prim_value(rows * cols - 2))


inputs = [np.zeros((3, 5), "float32")]


def expected(x):
    return (len(x), x.size - 2)
