"""The convolution that the layout workloads start with, and the passes that convert it."""

import numpy as np
from tvm import relax, te

KERNEL_LAYOUTS = {"NHWC": "OHWI", "NCHW4c": "OIHW4o"}


def passes(layout):
    convert = relax.transform.ConvertLayout({"relax.nn.conv2d": [layout, KERNEL_LAYOUTS[layout]]})
    if layout == "NHWC":
        return [convert]
    # TVM has no kernel for a conv2d in a split layout, and leaves that to the backend.
    lower = {"relax.nn.conv2d": lambda builder, call: builder.call_te(split_conv2d, *call.args)}
    return [convert, relax.transform.LegalizeOps(lower)]


def split_conv2d(image, kernel):
    """Convolve an NCHW4c image with an OIHW4o kernel, with unit strides and no padding."""
    batch, _, height, width, lanes = image.shape
    groups, channels, rows, cols, _ = kernel.shape
    c, i, j = (te.reduce_axis((0, size), name) for name, size in [("c", channels), ("i", rows), ("j", cols)])

    def element(n, o, h, w, lane):
        return te.sum(image[n, c // lanes, h + i, w + j, c % lanes] * kernel[o, c, i, j, lane], [c, i, j])

    return te.compute((batch, groups, height - rows + 1, width - cols + 1, lanes), element)


def inputs(height):
    """Return an NCHW image and an OIHW kernel, in quarters so that sums are exact in any order."""
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype("float32") / 4 for shape in [(1, 4, height, 7), (8, 4, 3, 3)]]


def conv2d(image, kernel):
    windows = np.lib.stride_tricks.sliding_window_view(image, kernel.shape[2:], axis=(2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, kernel)
