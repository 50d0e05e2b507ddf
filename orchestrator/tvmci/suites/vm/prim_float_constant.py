"""A float as a constant Prim scalar, which float32 cannot hold exactly."""

from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T


@I.ir_module
class Module:
    @R.function
    def main():
        return (R.prim_value(T.float64(0.1)),)


inputs = []
expected = (0.1,)
