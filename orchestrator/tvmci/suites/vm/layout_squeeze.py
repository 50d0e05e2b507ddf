"""ConvertLayout on a conv2d followed by squeeze, with and without an axis."""

import _layouts
from tvm.script import ir as I
from tvm.script import relax as R

AXES = {"batch": (0,), "height": (2,), "none": None}


def module(axis):
    axes = AXES[axis]

    @I.ir_module
    class Module:
        @R.function
        def main(image: R.Tensor((1, 4, 3, 7), "float32"), kernel: R.Tensor((8, 4, 3, 3), "float32")):
            with R.dataflow():
                features = R.nn.conv2d(image, kernel)
                squeezed = R.squeeze(features, axis=axes)
                R.output(squeezed)
            return squeezed

    return Module


passes = _layouts.passes
inputs = _layouts.inputs(height=3)


def expected(image, kernel, axis):
    return _layouts.conv2d(image, kernel).squeeze(AXES[axis])
