"""The values of each dtype that are most easily lost on the way into a compiled library."""

import ml_dtypes
import numpy as np


def values(dtype):
    """Return seven values of `dtype`, starting with the lowest and ending with the highest."""
    if dtype == "bool":
        return np.array([False, True, False, False, True, True, True])
    if "int" in dtype:
        info = np.iinfo(dtype)
        return np.array([info.min, info.min + 1, 0, 1, info.max // 2 + 1, info.max - 1, info.max], dtype)
    info = ml_dtypes.finfo(dtype)
    return np.array([info.min, -1.5, 0, info.tiny, 1, 1 + info.eps, info.max], dtype)
