"""Short-lived tensors that can share storage, around a view that keeps an early one alive."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((8, 8), "float32")):
        with R.dataflow():
            early = R.multiply(x, x)
            view = R.reshape(early, (4, 16))
            a = R.add(early, x)
            b = R.permute_dims(a)
            c = R.matmul(b, x)
            d = R.tanh(c)
            smaller = R.sum(d, axis=0)
            e = R.subtract(x, smaller)
            f = R.reshape(e, (4, 16))
            result = R.add(f, view)
            R.output(result)
        return result


inputs = [np.random.default_rng(0).standard_normal((8, 8), "float32")]


def expected(x):
    smaller = np.tanh((x * x + x).T @ x).sum(axis=0)
    return (x - smaller + x * x).reshape(4, 16)
