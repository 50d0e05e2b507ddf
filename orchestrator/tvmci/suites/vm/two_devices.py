"""Work on the target and on a second virtual device on its host, with a copy each way."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R


def module(target):
    # TVMScript sees only those local variables that a function body uses, so `main` must use both.
    first, second = I.vdevice(target, 0), I.vdevice(target.host, 1)

    @I.ir_module
    class Module:
        I.module_global_infos({"vdevice": [first, second]})

        @R.function
        def main(x: R.Tensor((4, 8), "float32", first), y: R.Tensor((8, 3), "float32", first)):
            product = R.matmul(x, y)
            copied = R.to_vdevice(product, second)
            squared = R.multiply(copied, copied)
            returned = R.to_vdevice(squared, first)
            return (R.add(returned, product), squared)

    return Module


def inputs():
    rng = np.random.default_rng(0)
    return [rng.standard_normal((4, 8), "float32"), rng.standard_normal((8, 3), "float32")]


def expected(x, y):
    return ((x @ y) ** 2 + x @ y, (x @ y) ** 2)
