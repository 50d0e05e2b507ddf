"""Nested tuples as arguments and results, with mixed dtypes and an empty tuple."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(
        tree: R.Tuple(
            R.Tensor((4,), "float32"), R.Tuple(R.Tensor((2, 4), "float32"), R.Tensor((3,), "int32"))
        ),
        scale: R.Tensor((), "float32"),
    ):
        row = tree[0]
        branch = tree[1]
        total = R.add(branch[0], row)
        squares = R.multiply(branch[1], branch[1])
        return ((squares, (R.multiply(total, scale),)), branch, R.tuple(), row)


def inputs():
    rng = np.random.default_rng(0)
    branch = (rng.standard_normal((2, 4), "float32"), np.array([-7, 0, 12], "int32"))
    return [(rng.standard_normal(4, "float32"), branch), np.float32(1.5)]


def expected(tree, scale):
    row, (matrix, counts) = tree
    return ((counts * counts, ((matrix + row) * scale,)), (matrix, counts), (), row)
