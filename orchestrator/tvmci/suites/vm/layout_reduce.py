"""ConvertLayout on a conv2d followed by reductions, with and without keepdims."""

import _layouts
from tvm.script import ir as I
from tvm.script import relax as R

AXES = {"channel": (1,), "height": (2,), "spatial": (2, 3), "all": None}


def module(over, keepdims):
    axis = AXES[over]

    @I.ir_module
    class Module:
        @R.function
        def main(image: R.Tensor((1, 4, 6, 7), "float32"), kernel: R.Tensor((8, 4, 3, 3), "float32")):
            with R.dataflow():
                features = R.nn.conv2d(image, kernel)
                total = R.sum(features, axis=axis, keepdims=keepdims)
                peak = R.max(features, axis=axis, keepdims=keepdims)
                R.output(total, peak)
            return (total, peak)

    return Module


passes = _layouts.passes
inputs = _layouts.inputs(height=6)


def expected(image, kernel, over, keepdims):
    features = _layouts.conv2d(image, kernel)
    return (features.sum(AXES[over], keepdims=keepdims), features.max(AXES[over], keepdims=keepdims))
