"""Both arms of an if whose condition is a tensor computed from the data."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def choose(x: R.Tensor((4,), "float32")) -> R.Tensor((4,), "float32"):
        if R.greater(R.sum(x), R.const(0, "float32")):  # noqa: SIM108 (TVMScript needs the statement)
            y = R.multiply(x, x)
        else:
            y = R.add(x, x)
        return y

    @R.function
    def main(x: R.Tensor((4,), "float32")):
        return (Module.choose(x), Module.choose(R.negative(x)))


inputs = [np.array([3, -1, 0.5, 4], "float32")]


def expected(x):
    return tuple(v * v if v.sum() > 0 else v + v for v in (x, -x))
