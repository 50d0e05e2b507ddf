"""Integer, float and bool Prim scalars as arguments and results."""

from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(count: R.Prim("int64"), ratio: R.Prim("float64"), flag: R.Prim("bool")):
        return (flag, (ratio, count))


inputs = [-(2**62) - 1, 0.1, True]


def expected(count, ratio, flag):
    return (flag, (ratio, count))
