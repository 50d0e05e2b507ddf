"""Shapes as arguments and results: passed through, read from a tensor, constant and empty."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R
from tvm_ffi import Shape


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor(ndim=2, dtype="float32"), shape: R.Shape(ndim=3)):
        return (shape, (R.shape_of(x), R.shape([7, 0]), R.shape([])))


inputs = [np.zeros((3, 5), "float32"), Shape([2, 1, 2**40])]


def expected(x, shape):
    return (shape, (Shape(x.shape), Shape([7, 0]), Shape([])))
