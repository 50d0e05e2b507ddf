"""A small and a large integer as constant Prim scalars."""

from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T


@I.ir_module
class Module:
    @R.function
    def main():
        return (R.prim_value(-3), R.prim_value(T.int64(2**62 + 1)))


inputs = []
expected = (-3, 2**62 + 1)
