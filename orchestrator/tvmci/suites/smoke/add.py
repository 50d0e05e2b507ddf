"""The sum of two vectors: the least that a TVMScript workload needs."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((4,), "float32"), y: R.Tensor((4,), "float32")):
        return R.add(x, y)


inputs = [np.array([1, 2, 3, 4], "float32"), np.array([10, 20, 30, 40], "float32")]
expected = np.array([11, 22, 33, 44], "float32")
