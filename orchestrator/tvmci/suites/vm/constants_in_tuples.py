"""Scalar and tensor constants of one dtype, returned inside nested tuples."""

import _extremes
import numpy as np
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


def module(dtype):
    values = _extremes.values(dtype)
    lowest, highest, vector = (relax.const(np.asarray(v), dtype) for v in (values[0], values[-1], values))

    @I.ir_module
    class Module:
        @R.function
        def main():
            return (lowest, (vector, (highest,)))

    return Module


inputs = []


def expected(dtype):
    values = _extremes.values(dtype)
    return (values[0], (values, (values[-1],)))
