"""A matrix product, a bias and a ReLU in one dataflow block, which a pipeline can fuse."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(
        x: R.Tensor((16, 64), "float32"), w: R.Tensor((64, 32), "float32"), b: R.Tensor((32,), "float32")
    ):
        with R.dataflow():
            y = R.nn.relu(R.add(R.matmul(x, w), b))
            R.output(y)
        return y


def inputs():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "float32") for shape in [(16, 64), (64, 32), (32,)]]


def expected(x, w, b):
    return np.maximum(x @ w + b, 0)
