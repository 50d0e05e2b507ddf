"""Tensors of unknown rank and shape whose dimensions are bound at run time by match_cast."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor(dtype="float32"), y: R.Tensor(ndim=1, dtype="float32")):
        rows, cols = T.int64(), T.int64()
        matrix = R.match_cast(x, R.Tensor((rows, cols), "float32"))
        row = R.match_cast(y, R.Tensor((cols,), "float32"))
        return R.reshape(R.add(matrix, row), R.shape([cols, rows]))


def inputs():
    rng = np.random.default_rng(0)
    return [rng.standard_normal((3, 5), "float32"), rng.standard_normal(5, "float32")]


def expected(x, y):
    return (x + y).reshape(x.shape[::-1])
