"""Two closures of one function that outlive the call that made them and keep their own captures."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def subtract(x: R.Tensor((4,), "float32"), captured: R.Tensor((4,), "float32")):
        return R.subtract(x, captured)

    @R.function
    def subtract_square_of(v: R.Tensor((4,), "float32")):
        square = R.multiply(v, v)
        return R.make_closure(Module.subtract, (square,))

    @R.function
    def main(x: R.Tensor((4,), "float32"), y: R.Tensor((4,), "float32")):
        first = Module.subtract_square_of(x)
        second = Module.subtract_square_of(y)
        a = R.invoke_pure_closure(first, (y,), R.Tensor((4,), "float32"))
        b = R.invoke_pure_closure(second, (x,), R.Tensor((4,), "float32"))
        return (a, b)


inputs = list(np.random.default_rng(0).standard_normal((2, 4), "float32"))


def expected(x, y):
    return (y - x * x, x - y * y)
