"""Runs ONNX models in onnxruntime, as a reference that is independent of TVM."""

from __future__ import annotations

import os
from typing import Any

from tvmci_worker.runner.values import Value

_LOG_FATAL_ONLY = 4


def create_onnxruntime_session(model: str | bytes) -> Any:
    """Create a session, on one thread and without graph optimizations, from a path or a serialized model."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # by default it reports to Microsoft, on Linux too
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _LOG_FATAL_ONLY
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def to_feed_value(value: Value) -> object:
    """Return `value` as onnxruntime and onnx's evaluator take it: lists, and writable copies of tensors."""
    if isinstance(value, tuple):
        return [to_feed_value(item) for item in value]
    return None if value is None else value.copy()
