"""A local function that captures an argument and an intermediate, and is called twice."""

import numpy as np
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((4,), "float32"), scale: R.Tensor((4,), "float32")):
        offset = R.abs(x)

        @R.function
        def affine(v: R.Tensor((4,), "float32")) -> R.Tensor((4,), "float32"):
            return R.add(R.multiply(v, scale), offset)

        once = affine(x)
        return affine(once)


passes = [relax.transform.LambdaLift()]
inputs = list(np.random.default_rng(0).standard_normal((2, 4), "float32"))


def expected(x, scale):
    return (x * scale + np.abs(x)) * scale + np.abs(x)
