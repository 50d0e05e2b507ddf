"""A loop written as a local function that captures a tensor and calls itself."""

import numpy as np
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(base: R.Tensor((4,), "float32"), exponent: R.Tensor((), "int32")):
        @R.function
        def power(n: R.Tensor((), "int32"), product: R.Tensor((4,), "float32")) -> R.Tensor((4,), "float32"):
            if R.greater(n, R.const(1, "int32")):
                result = power(R.subtract(n, R.const(1, "int32")), R.multiply(product, base))
            else:
                result = product
            return result

        return power(exponent, base)


passes = [relax.transform.LambdaLift()]
inputs = [np.array([-2, 0.5, 1.25, 3], "float32"), np.int32(5)]


def expected(base, exponent):
    return base ** int(exponent)
