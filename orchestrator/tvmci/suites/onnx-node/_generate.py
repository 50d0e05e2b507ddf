"""Writes each node case of the installed onnx as a test-case folder."""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases


def serialise(value: Any, info: onnx.ValueInfoProto) -> bytes:
    if isinstance(value, onnx.TensorProto):
        return value.SerializeToString()
    if info.type.HasField("sequence_type"):
        return numpy_helper.from_list(value, info.name).SerializeToString()
    if info.type.HasField("optional_type"):
        return numpy_helper.from_optional(value, info.name).SerializeToString()
    return numpy_helper.from_array(np.asarray(value), info.name).SerializeToString()


def main(destination: Path) -> None:
    warnings.simplefilter("ignore")
    for case in collect_testcases(None):
        (folder := destination / case.name).mkdir()
        onnx.save(case.model, folder / "model.onnx")
        # Most cases have onnx's one default for all dtypes. Only a tolerance that a case chose is kept.
        chosen = {"rtol": case.rtol} if case.rtol != 1e-3 else {}
        chosen |= {"atol": case.atol} if case.atol != 1e-7 else {}
        if chosen:
            (folder / "data.json").write_text(json.dumps(chosen))
        graph = case.model.graph
        for number, (inputs, outputs) in enumerate(case.data_sets):
            (data := folder / f"test_data_set_{number}").mkdir()
            for role, values, infos in ("input", inputs, graph.input), ("output", outputs, graph.output):
                for position, (value, info) in enumerate(zip(values, infos, strict=True)):
                    (data / f"{role}_{position}.pb").write_bytes(serialise(value, info))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
