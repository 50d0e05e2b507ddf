"""Small workload files for tests."""

import json
import textwrap
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
CASES_DIRECTORY = DATA_DIRECTORY / "cases"
NEGATION_GRAPH = "(float[4] x) => (float[4] y) { y = Neg(x) }"

# The source of a pynvml module that reports one GPU.
FAKE_NVML = """
class NVMLError(Exception): pass
nvmlInit = nvmlShutdown = lambda: None
nvmlDeviceGetCount = lambda: 1
nvmlDeviceGetHandleByIndex = lambda index: index
nvmlDeviceGetUUID = lambda handle: "GPU-0000"
nvmlDeviceGetName = lambda handle: "Imagined H100"
nvmlDeviceGetCudaComputeCapability = lambda handle: (9, 0)
"""


def write_file(path, text):
    """Write the dedented `text`, creating directories, and return the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def create_model(graph, **weights):
    """Parse `graph`, which is in ONNX's text form from its inputs on."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> test {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def save_model(path, graph=NEGATION_GRAPH, *, external=None, **weights):
    """Save a model. With `external`, its weights go to a file of that name."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    model = create_model(graph, **weights)
    if external:
        onnx.save(model, str(path), save_as_external_data=True, location=external, size_threshold=0)
    else:
        onnx.save(model, str(path))
    return path


def save_case(directory, graph, *data_sets):
    """Save an ONNX test case. Each of `data_sets` is a list of inputs and a list of outputs."""
    save_model(Path(directory, "model.onnx"), graph)
    for set_index, (inputs, outputs) in enumerate(data_sets):
        set_directory = Path(directory, f"test_data_set_{set_index}")
        set_directory.mkdir()
        for role, arrays in ("input", inputs), ("output", outputs):
            for index, array in enumerate(arrays):
                tensor = numpy_helper.from_array(np.asarray(array))
                onnx.save_tensor(tensor, set_directory / f"{role}_{index}.pb")


def write_script(path, top="", *, when_run=None):
    """Write a workload that doubles its input. `top` runs on loading, and `when_run` when the VM calls it."""
    hook = ""
    hook_call = ""
    if when_run:
        body = textwrap.indent(textwrap.dedent(when_run), "    ")
        hook = f'@tvm.register_global_func("hook")\ndef hook(x):\n{body}\n    return x\n'
        hook_call = 'x = R.match_cast(R.call_packed("hook", x), R.Tensor((4,), "float32"))'
    source = f"""
import os, sys, time
import numpy as np
import tvm
{hook}
@I.ir_module
class Module:
    @R.function(pure=False)
    def main(x: R.Tensor((4,), "float32")):
        {hook_call}
        return R.add(x, x)

def expected(x):
    return x * 2
{textwrap.dedent(top)}
"""
    return write_file(path, source)


def assert_known_outcomes(command_result, release):
    """Assert that a run of CASES_DIRECTORY gave what `release` is known to give."""
    outcomes = json.loads((DATA_DIRECTORY / "outcomes.json").read_text())
    assert command_result.json["tvm_version"] == release
    assert len(command_result.results) >= len(outcomes) - 1
    for result in command_result.results:
        expected = outcomes[result["workload"]][release]
        assert result["status"].replace("unsupported", "error") == expected["status"], result
        if "phase" in expected:
            assert result["phase"] == expected["phase"]
