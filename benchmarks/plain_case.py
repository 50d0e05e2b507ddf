"""Checks an ONNX test case with TVM, as people do without tvmci. $CASES is the directory of the cases.

As a script it is the bare loop: plain_case.py SHARD_INDEX SHARD_COUNT OUTPUT writes the names that pass.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import tvm
from tvm.relax.frontend.onnx import from_onnx


def list_cases() -> list[Path]:
    return sorted(path.parent for path in Path(os.environ["CASES"]).glob("*/model.onnx"))


def load_tensors(case: Path, role: str) -> list[np.ndarray]:
    """Return the tensors of the first data set in numeric order. `role` is `input` or `output`."""
    paths = sorted(case.glob(f"test_data_set_0/{role}_*.pb"), key=lambda path: (len(path.name), path.name))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


def check_case(case: Path) -> None:
    executable = tvm.compile(from_onnx(onnx.load(case / "model.onnx")), "llvm")
    vm = tvm.relax.VirtualMachine(executable, tvm.cpu())
    result = vm["main"](*map(tvm.runtime.tensor, load_tensors(case, "input")))
    expected_outputs = load_tensors(case, "output")
    outputs = [result] if len(expected_outputs) == 1 else result
    for output, expected in zip(outputs, expected_outputs, strict=True):
        actual = output.numpy() if hasattr(output, "numpy") else np.array(output)
        assert actual.dtype == expected.dtype
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=1e-3, atol=1e-5)


def main(shard_index: int, shard_count: int, output_path: Path) -> None:
    passed_names = []
    for case in list_cases()[shard_index::shard_count]:
        with contextlib.suppress(Exception):
            check_case(case)
            passed_names.append(case.name)
    output_path.write_text(json.dumps(passed_names))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
