"""Reads TVM's targets."""

from __future__ import annotations

from typing import Any

import tvm


def get_device_type(target: Any) -> str:
    """Return the type of the device that runs the target's code, such as `cpu` or `cuda`."""
    return str(tvm.device(target.get_target_device_type()).type)
