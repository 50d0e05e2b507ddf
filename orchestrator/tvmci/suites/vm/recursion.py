"""A global function that calls itself twice, so that registers must survive a call."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def fibonacci(n: R.Tensor((), "int32")) -> R.Tensor((), "int32"):
        if R.less(n, R.const(2, "int32")):
            result = n
        else:
            first = Module.fibonacci(R.subtract(n, R.const(1, "int32")))
            second = Module.fibonacci(R.subtract(n, R.const(2, "int32")))
            result = R.add(first, second)
        return result

    @R.function
    def main(n: R.Tensor((), "int32")):
        return Module.fibonacci(n)


inputs = [np.int32(10)]
expected = np.int32(55)
