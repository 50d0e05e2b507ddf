"""The `export_values` task: writes a job's values to one .npz file, and generates the Python that reads it.

The generated source belongs in a reproducer's script, which defines `data`, `device`, `outputs` and
`check_output`.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.checking import Tolerances
from tvmci_worker.protocol.diagnosis_tasks import ExportValuesRequest, ExportValuesResponse
from tvmci_worker.protocol.workload import WorkloadKind
from tvmci_worker.runner.checking import OutputChecker
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.values import Shape, Tensor, Value, load_value


def run_task(request: ExportValuesRequest, context: TaskContext) -> ExportValuesResponse:
    """Export one data set of the blob `inputs` and, if the task has it, of `expected`."""
    exporter = _ValueExporter(request.tolerances)
    inputs = load_value(context.blobs[blob_names.INPUTS])[request.data_set_index]
    input_expressions = [
        exporter.format_argument(f"input_{index}", value) for index, value in enumerate(inputs)
    ]
    check_statements: list[str] = []
    call_count = 1
    if blob_names.EXPECTED in context.blobs:
        expected = load_value(context.blobs[blob_names.EXPECTED])[request.data_set_index]
        if type(expected) is tuple:
            call_count = len(expected)
        if request.workload_kind is WorkloadKind.ONNX and len(expected) == 1:
            expected = expected[0]  # TVM returns a model's only output without a tuple
        check_statements.extend(exporter.format_checks("outputs", "expected", expected))
    np.savez(context.add_output(blob_names.EXPORTED_VALUES, ".npz"), **exporter.arrays)  # type: ignore[arg-type]
    return ExportValuesResponse(input_expressions, check_statements, call_count)


class _ValueExporter:
    """Formats values as Python source, and collects the `arrays` that the source reads from `data`."""

    def __init__(self, tolerances: Tolerances) -> None:
        self._checker = OutputChecker(tolerances.rtol, tolerances.atol)
        self.arrays: dict[str, Tensor] = {}

    def format_argument(self, key: str, value: Value) -> str:
        """Return an expression for `value` as TVM takes it. Its tensors get keys that start with `key`."""
        if isinstance(value, np.ndarray):
            return f"tvm.runtime.tensor({self._add_array(key, value)}, device)"
        if isinstance(value, Shape):
            return f"tvm_ffi.Shape({list(value)})"
        if isinstance(value, tuple):
            items = (self.format_argument(f"{key}_{index}", item) for index, item in enumerate(value))
            return "(" + "".join(f"{item}, " for item in items) + ")"
        if isinstance(value, float):
            return f'float("{value}")'  # NaN and infinity have no literal
        return repr(value)

    def format_checks(self, expression: str, key: str, expected: Value) -> Iterator[str]:
        """Yield the statements that compare the value of `expression` with `expected`."""
        if type(expected) is tuple:
            yield f"assert len({expression}) == {len(expected)}"
            for index, item in enumerate(expected):
                yield from self.format_checks(f"{expression}[{index}]", f"{key}_{index}", item)
        elif expected is not None:
            tensor = np.asarray(expected)
            rtol, atol = self._checker.get_tolerances(tensor)
            array = self._add_array(key, tensor)
            yield f"check_output({expression}, {array}, rtol={rtol:.6g}, atol={atol:.6g})"

    def _add_array(self, key: str, tensor: Tensor) -> str:
        """Store `tensor` under `key`, and return the expression that reads it."""
        if tensor.dtype.type.__module__ == "numpy":
            self.arrays[key] = tensor.astype(str) if tensor.dtype == object else tensor
            return f'data["{key}"]'
        # A .npy file cannot name a dtype of ml_dtypes, such as bfloat16, so it holds the raw bytes.
        self.arrays[key] = tensor.view(f"V{tensor.dtype.itemsize}")
        return f'data["{key}"].view("{tensor.dtype.name}")'
