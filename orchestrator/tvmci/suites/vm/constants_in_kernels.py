"""A constant of one dtype as an operand: a scalar becomes a literal in the kernel, a tensor its argument."""

import _extremes
import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R

OPERANDS = {"lowest": 0, "highest": -1, "tensor": slice(None)}


def module(dtype, operand):
    constant = np.asarray(_extremes.values(dtype)[OPERANDS[operand]])

    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor((7,), dtype)):
            return R.equal(x, R.const(constant, dtype))

    return Module


def inputs(dtype):
    return [_extremes.values(dtype)]


def expected(x, operand):
    return x == x[OPERANDS[operand]]
