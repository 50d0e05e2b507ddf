"""Running PyTorch models, models with state, and workloads that need modules, devices or dims."""

import os
import subprocess
from pathlib import Path

import onnx
import pytest

from tests.support.dependencies import report_missing
from tests.support.samples import create_model, save_model, write_file, write_script
from tvmci.planning.builtin_suites import SUITES_DIRECTORY

TORCH_WORKLOAD = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(3))

    def forward(self, x, *, shift):
        return {"y": self.layers(x) - shift, "signs": x > 0}

module = Net
inputs = {"shift": torch.randn(3), "x": torch.randn(2, 4)}
"""
EXPORT_SCRIPT = """
import torch
from net import Net, inputs

program = torch.export.export(Net().eval(), (inputs["x"],), {"shift": inputs["shift"]})
torch.export.save(program, "saved.pt2")
"""
MODULE_WITH_WEIGHTS = """
import numpy as np

@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((4,), "float32"), w: R.Tensor((4,), "int32")):
        return R.take(x, w, 0)

def weights():
    return {"w": np.random.permutation(4).astype("int32")}
"""
EXPECTED_WITH_WEIGHTS = """
def expected(x, weights):
    return x[weights["w"]]
"""
MORE_CALLS_THAN_EXPECTED = """
def calls(weights):
    for _ in range(2):
        yield "main", np.ones(4, "float32"), weights["w"]

def expected():
    yield "main", np.ones(4, "float32")
"""


@pytest.fixture(scope="session")
def pytorch_python():
    """An interpreter with TVM and PyTorch. In tvmci's own, TVM would import PyTorch into every sandbox."""
    if not os.environ.get("PYTORCH_PYTHON"):
        report_missing("PyTorch, in the interpreter that PYTORCH_PYTHON names,")
    return os.environ["PYTORCH_PYTHON"]


def replace_once(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


def test_pytorch_models_are_checked_against_eager_mode(tvmci, pytorch_python):
    write_file("net.py", TORCH_WORKLOAD)
    write_file("wrong.py", TORCH_WORKLOAD + "def expected(x, shift): return [x[:, :3], x > 0]")
    write_file("broken.pt2", "not an archive")
    subprocess.run([pytorch_python, "-B", "-c", EXPORT_SCRIPT], check=True)

    run = tvmci.run(".", "--toolchain", pytorch_python)

    expected_statuses = {"broken": "invalid", "net": "pass", "saved": "pass", "wrong": "mismatch"}
    assert run.statuses == expected_statuses, run.results
    assert run["net"]["reference"] == run["saved"]["reference"] == "pytorch"
    assert tvmci("repro", run["wrong"]["id"], "--json", "-").json["is_faithful"]


def test_each_call_of_a_model_with_state_is_checked_and_timed_separately(tvmci):
    decoder = (SUITES_DIRECTORY / "decoder/decoder.py").read_text()
    single_layer_decoder = replace_once(decoder, "VOCABULARY, LONGEST = 2,", "VOCABULARY, LONGEST = 1,")
    write_file("good.py", single_layer_decoder)
    wrong_token = "np.array([token - (token == 200)])"
    write_file("bad.py", replace_once(single_layer_decoder, "np.array([token])", wrong_token))
    write_file("weighted.py", MODULE_WITH_WEIGHTS + EXPECTED_WITH_WEIGHTS)
    write_file("lacks_torch.py", TORCH_WORKLOAD)
    write_file("short.py", MODULE_WITH_WEIGHTS + MORE_CALLS_THAN_EXPECTED)

    run = tvmci("run", ".", "--json", "-")

    assert run.statuses == {
        "good:prefill": "pass",
        "good:decode": "pass",
        "bad:prefill": "pass",
        "bad:decode": "mismatch",
        "weighted": "pass",
        "lacks_torch": "unschedulable",
        "short:main": "invalid",
    }
    assert run["bad:decode"]["message"].startswith("in call 2, output differs")
    assert "more often than `expected`" in run["short:main"]["message"]
    assert "--with torch" in run["lacks_torch"]["message"]
    prefill = run["good:prefill"]
    decode = run["good:decode"]
    assert prefill["artifact"] == decode["artifact"]
    assert prefill["build_cached"] != decode["build_cached"]
    assert len(decode["latency"]["samples_s"]) >= 3
    assert decode["latency"] != prefill["latency"]

    assert tvmci("repro", run["bad:decode"]["id"], "--json", "-").json["is_faithful"]
    compared = tvmci("compare", "current", "current", "good.py", "-k", "decode", "--json", "-")
    assert compared.exit_code == 0
    assert compared.json["comparisons"][0]["head"]["latency"]


def test_a_workload_imports_its_own_modules_whatever_they_are_called(tvmci):
    write_file("model/workers.py", "FACTOR = 2")
    write_file("model/orchestrator/__init__.py", "OFFSET = 0")
    write_file("model/utils.py", "OWNER = 'workload'")
    write_script(
        "model/m.py",
        """
        import orchestrator, utils, workers
        assert utils.OWNER == "workload"

        def expected(x):
            return x * workers.FACTOR + orchestrator.OFFSET
        """,
    )
    write_file("utils.py", "OWNER = 'pipeline'")
    write_file("tvmci.toml", 'pipelines.vendor.imports = "utils"')

    run = tvmci.run("model/m.py")

    assert run.statuses == {"m": "pass"}, run.results


def test_a_declared_device_is_leased_and_must_exist(tvmci, private_home):
    write_file("m.py", MODULE_WITH_WEIGHTS + EXPECTED_WITH_WEIGHTS)
    write_file(
        "driver.py",
        """
        import os, tvm
        if os.environ.get("NPU") == "on":
            tvm.register_global_func("device_api.ext_dev", tvm.get_global_func("device_api.cpu"))
        """,
    )
    write_file(
        "tvmci.toml",
        """
        pipelines.vendor.imports = "driver"
        targets = { npu = "llvm -target_device_type=12", cl = "opencl" }
        workloads = [{ path = "m.py" }]
        """,
    )
    assert "worker.toml" in tvmci.run("--target", "npu")["m"]["message"]

    worker_file = Path(private_home, "worker.toml")
    devices = (
        'devices = [{ kind = "ext_dev", name = "NPU", env.NPU = "on" }, { kind = "opencl", name = "Mali" }]'
    )
    worker_file.write_text(devices)
    npu_result, opencl_result = tvmci.run().results
    assert npu_result["status"] == "pass", npu_result
    assert opencl_result["status"] == "unschedulable"
    assert "cannot open opencl:0" in opencl_result["message"]

    worker_file.write_text(replace_once(devices, 'env.NPU = "on"', 'mounts = ["/tmp"]'))
    assert "so move /tmp" in tvmci("run").stderr


def test_a_dimension_without_a_name_is_addressed_by_its_input_and_axis(tvmci):
    model = create_model("(float[-1, ?, n] x) => (float[?, ?, n] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "?"
    onnx.save(model, "unnamed.onnx")
    save_model("unsupported.onnx", "(float[?, n] other) => (float[?, n] y) { y = Det(other) }")

    run = tvmci.run("unnamed.onnx", "unsupported.onnx", "--dim", "x:0=2", "--dim", "x:1=3")

    assert run["unnamed[x:0=2,x:1=3]"]["status"] == "pass"
    assert run["unsupported"]["message"].endswith("--dim can size what was left symbolic: other:0, n")


def test_the_weights_of_a_model_with_calls_can_have_integer_keys(tvmci):
    calls = """
        def weights():
            return {KEY: np.ones(4, "float32")}

        def calls(weights):
            yield "main", weights[KEY]

        def expected(weights):
            yield "main", weights[KEY] * 2
        """
    write_script("numbered.py", calls.replace("KEY", "0"))
    write_script("tupled.py", calls.replace("KEY", "(0, 1)"))

    run = tvmci.run(".")

    assert run.statuses == {"numbered:main": "pass", "tupled:main": "invalid"}, run.results
    assert "strings or integers" in run["tupled:main"]["message"]
