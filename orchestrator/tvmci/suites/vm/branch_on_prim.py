"""Each path through nested ifs whose conditions are Prim scalars."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((4,), "float32"), outer: R.Prim("bool"), inner: R.Prim("bool")):
        if outer:
            if inner:  # noqa: SIM108 (TVMScript needs the statement)
                y = R.multiply(x, x)
            else:
                y = R.add(x, x)
            z = R.negative(y)
        else:
            z = R.abs(x)
        return z


def inputs(arm):
    return [np.array([3, -1, 0.5, 4], "float32"), arm != "else", arm != "then_else"]


def expected(x, outer, inner):
    return -(x * x if inner else x + x) if outer else np.abs(x)
