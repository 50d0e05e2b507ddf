"""Kernels and allocations sized by symbolic dimensions and by expressions of them."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor(("n", "k"), "float32"), y: R.Tensor(("m", "k"), "float32")):
        with R.dataflow():
            stacked = R.concat((x, y), axis=0)
            products = R.matmul(stacked, R.permute_dims(y))
            flat = R.flatten(products)
            R.output(flat)
        return flat


def inputs(rows):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((rows, 6), "float32"), rng.standard_normal((3, 6), "float32")]


def expected(x, y):
    return (np.concatenate([x, y]) @ y.T).ravel()
