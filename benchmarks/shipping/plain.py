"""What tvmci does for each kind of job, as a plain script. It prints its seconds, without its start-up.

Usage: plain.py pytorch MODEL.pt2 | tuned MODEL.onnx | board HOST:PORT MODEL.onnx... | state DECODER.py

It takes as many samples as tvmci would: up to 30 of a millisecond or more, within a second, and at least 3.
"""

import gc
import importlib.util
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

MIN_SAMPLE_COUNT = 3
MAX_SAMPLE_COUNT = 30
MIN_SAMPLE_S = 0.001
TIMING_BUDGET_S = 1


class ImportedModel(NamedTuple):
    module: Any
    inputs: list[np.ndarray]
    expected: np.ndarray


def export_library(executable: Any) -> str:
    path = tempfile.mktemp(".so", dir=".")
    executable.export_library(path)
    return path


def assert_close(output: Any, expected: np.ndarray) -> None:
    np.testing.assert_allclose(output.numpy(), expected, rtol=1e-3, atol=1e-4)


def measure_latency(vm: Any, device: Any, first_call_s: float) -> None:
    call_s = first_call_s
    if first_call_s < TIMING_BUDGET_S / MIN_SAMPLE_COUNT:
        call_s = min(vm.time_evaluator("invoke_stateful", device, number=1, repeat=2)("main").results)
    calls_per_sample = math.ceil(MIN_SAMPLE_S / call_s)
    affordable_count = int(TIMING_BUDGET_S / (calls_per_sample * call_s))
    sample_count = min(max(affordable_count, MIN_SAMPLE_COUNT), MAX_SAMPLE_COUNT)
    vm.time_evaluator("invoke_stateful", device, number=calls_per_sample, repeat=sample_count)("main")


def check_and_measure(library: Any, device: Any, model: ImportedModel) -> None:
    vm = relax.VirtualMachine(library, device)
    started_s = time.monotonic()
    vm.set_input("main", *(tvm.runtime.tensor(array, device) for array in model.inputs))
    vm.invoke_stateful("main")
    output = vm.get_outputs("main")
    first_call_s = time.monotonic() - started_s
    assert_close(output[0] if isinstance(output, tuple) else output, model.expected)
    measure_latency(vm, device, first_call_s)


def import_onnx_model(path: str) -> ImportedModel:
    session = onnxruntime.InferenceSession(path)
    rng = np.random.default_rng(0)
    inputs = {spec.name: rng.standard_normal(spec.shape, "float32") for spec in session.get_inputs()}
    return ImportedModel(from_onnx(onnx.load(path)), list(inputs.values()), session.run(None, inputs)[0])


def run_pytorch_model(path: str) -> None:
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    program = torch.export.load(path)
    inputs = program.example_inputs[0]
    with torch.no_grad():
        expected = program.module()(*inputs).numpy()
    model = ImportedModel(from_exported_program(program), [tensor.numpy() for tensor in inputs], expected)
    library = tvm.runtime.load_module(export_library(tvm.compile(model.module, "llvm")))
    check_and_measure(library, tvm.cpu(), model)


def run_tuned_model(path: str) -> None:
    model = import_onnx_model(path)
    target = tvm.target.Target("llvm")
    with target:
        pipeline = relax.get_pipeline("static_shape_tuning", total_trials=0, target=target, work_dir="logs")
        module = pipeline(model.module)
    library = tvm.runtime.load_module(export_library(tvm.compile(module, target)))
    check_and_measure(library, tvm.cpu(), model)


def run_models_on_board(tracker_address: str, *paths: str) -> None:
    host, port = tracker_address.split(":")
    for path in paths:
        model = import_onnx_model(path)
        library_path = export_library(tvm.compile(model.module, "llvm"))
        session = tvm.rpc.connect_tracker(host, int(port)).request("pi", session_timeout=60)
        session.upload(library_path)
        check_and_measure(session.load_module(Path(library_path).name), session.cpu(), model)
        del session
        gc.collect()  # the session ends only with the last reference to it


def run_decoder(path: str) -> None:
    spec = importlib.util.spec_from_file_location("decoder", path)
    decoder = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(decoder)
    library = tvm.runtime.load_module(export_library(tvm.compile(decoder.module(), "llvm")))
    vm = relax.VirtualMachine(library, tvm.cpu())
    weights = decoder.weights()
    expected_outputs = [expected for _, expected in decoder.expected(weights)]
    weight_tensors = {name: tvm.runtime.tensor(array) for name, array in weights.items()}

    def call_function(name: str, arguments: list[Any]) -> Any:
        return vm[name](*(tvm.runtime.tensor(x) if isinstance(x, np.ndarray) else x for x in arguments))

    for (name, *arguments), expected in zip(decoder.calls(vm, weight_tensors), expected_outputs, strict=True):
        assert_close(call_function(name, arguments), expected)
    for _ in range(MAX_SAMPLE_COUNT):  # each pass gives one sample of each function, up to the first `decode`
        for name, *arguments in decoder.calls(vm, weight_tensors):
            call_function(name, arguments)
            if name == "decode":
                break


FUNCTIONS_BY_KIND = {
    "pytorch": run_pytorch_model,
    "tuned": run_tuned_model,
    "board": run_models_on_board,
    "state": run_decoder,
}


def main(kind: str, *arguments: str) -> None:
    gc.freeze()
    started_s = time.monotonic()
    FUNCTIONS_BY_KIND[kind](*arguments)
    print(time.monotonic() - started_s)


if __name__ == "__main__":
    main(*sys.argv[1:])
