"""A slice whose shape depends on the values of other tensors, fed to a further kernel."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T


@I.ir_module
class Module:
    @R.function
    def main(
        x: R.Tensor((6, 8), "float32"),
        begin: R.Tensor((2,), "int64"),
        end: R.Tensor((2,), "int64"),
        strides: R.Tensor((2,), "int64"),
    ):
        rows, cols = T.int64(), T.int64()
        window = R.match_cast(
            R.dynamic_strided_slice(x, begin, end, strides), R.Tensor((rows, cols), "float32")
        )
        return R.multiply(window, window)


inputs = [
    np.random.default_rng(0).standard_normal((6, 8), "float32"),
    *np.array([[1, 0], [4, 7], [1, 2]], "int64"),
]


def expected(x, begin, end, strides):
    return x[tuple(map(slice, begin, end, strides))] ** 2
