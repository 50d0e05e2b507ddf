"""`bisect`, `explain`, `reduce` and `repro`, on TVM's real faults and on injected ones."""

import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.samples import CASES_DIRECTORY, save_model, write_file
from tests.support.tvm_fork import create_history, write_fault_suite

MLP_GRAPH = """(float[40, 200] x) => (float[40, 100] y) {
    a = Tanh(x)  b = MatMul(a, w)  c = Add(b, v)  d = Neg(c)  y = Sigmoid(d)
}"""
FILLER_OPERATORS = ("Tanh", "Neg", "Sin", "Identity")
# Its input has a dtype that a .npy file cannot name, and its other argument is not a tensor.
MISMATCHING_WORKLOAD = """
import numpy as np

def module():
    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor((3,), "bfloat16"), s: R.Shape((3,))):
            return R.astype(x, "float32"), s
    return Module

def expected(x, s):
    return x.astype("float32") + 1, s
"""


def save_mlp():
    weights = np.random.default_rng(0).normal(0, 0.1, (200, 100)).astype("float32")
    return save_model("mlp.onnx", MLP_GRAPH, w=weights, v=weights[0])


def embed_in_chain(case_name, path, depth=60):
    """Save a model with the only node of a test case, named `faulty`, between two chains of `depth` nodes."""
    model = onnx.load(CASES_DIRECTORY / case_name / "model.onnx")
    graph = model.graph
    [original_node] = graph.node
    value_names = [graph.input[0].name, *(f"v{index}" for index in range(2 * depth)), graph.output[0].name]
    nodes = []
    for index in range(2 * depth + 1):
        operator = FILLER_OPERATORS[index % len(FILLER_OPERATORS)]
        nodes.append(helper.make_node(operator, [value_names[index]], [value_names[index + 1]]))
    faulty_node = nodes[depth]
    faulty_node.CopyFrom(original_node)
    faulty_node.name = "faulty"
    faulty_node.input[0] = value_names[depth]
    faulty_node.output[0] = value_names[depth + 1]
    graph.ClearField("node")
    graph.node.extend(nodes)
    onnx.save(model, path)
    return path


def test_reduce_finds_the_mismatching_node_and_writes_a_test_case(tvmci):
    model_path = embed_in_chain("resize_linear_fraction", "large.onnx")
    reduction = tvmci("reduce", model_path, "--output=small", "--json=-").json
    assert (reduction["nodes_before"], reduction["nodes"]) == (121, ["Resize 'faulty'"])
    assert reduction["compilations"] < 8
    onnx.checker.check_model("small/model.onnx", full_check=True)
    assert tvmci.run("small").statuses == {"small": "mismatch"}
    assert "already holds" in tvmci("reduce", "1-1", "--output=small").stderr


def test_reduce_finds_the_node_that_does_not_compile(tvmci):
    reduction = tvmci("reduce", embed_in_chain("slice_negative_step_empty", "error.onnx"), "--json=-").json
    assert (reduction["nodes"], reduction["status"]) == (["Slice 'faulty'"], "error")
    assert reduction["compilations"] < 30
    assert "Reduced from 121 nodes to 1" in tvmci("show", reduction["result"]).stdout


def test_explain_blames_the_importer_or_a_pass(tvmci):
    def explain_fault(toolchain, *flags):
        explanation = tvmci("explain", save_mlp(), f"--toolchain={toolchain}", "-j1", *flags, "--json=-").json
        return explanation["operator"], explanation["stage"]

    write_fault_suite(
        wrong_import="import:Neg",
        wrong_legalization="legalize:tanh",
        wrong_pass="pass:matmul",
        crashing_pass="crash:Explode",
        hanging_pass="hang:Dawdle",
    )
    assert explain_fault("wrong_import") == ("Neg -> d", "importer")
    assert explain_fault("wrong_legalization") == ("Tanh -> a", "LegalizeOps or later")
    assert explain_fault("wrong_pass") == ("MatMul -> b", "SwapSigns")
    assert explain_fault("crashing_pass") == (None, "Explode")
    assert explain_fault("hanging_pass", "--timeout=8") == (None, "Dawdle")


def test_explain_finds_the_kernel_that_crashes_on_a_later_data_set(tvmci):
    shutil.copytree(CASES_DIRECTORY / "div_int_by_zero", "case")
    shutil.copytree("case/test_data_set_0", "case/test_data_set_1")
    first_divisor_path = "case/test_data_set_0/input_1.pb"
    divisor = onnx.load_tensor(first_divisor_path)
    ones = np.ones_like(numpy_helper.to_array(divisor))
    onnx.save_tensor(numpy_helper.from_array(ones, divisor.name), first_divisor_path)
    assert tvmci("explain", "case", "--json=-").json["kernel"] == "divide"


def test_explain_times_the_kernels_and_passes_of_a_passing_job(tvmci):
    explanation = tvmci("explain", save_mlp(), "--json=-").json
    assert explanation["kernels"][0]["name"] == "matmul"
    assert explanation["passes"]["LegalizeOps"] > 0


def test_a_slowdown_is_traced_to_its_commit_pass_and_kernel(tvmci, toolchains):
    commits = create_history(4, {"slow:matmul": 3}, broken_commits=[1])
    command = tvmci(
        "bisect", f"git:planted@{commits[0]}", f"git:planted@{commits[3]}", save_mlp(), "--json=-"
    )
    assert command.exit_code == 0, command.stderr
    bisection = command.json
    assert (bisection["last_good"], bisection["first_bad"]) == (commits[2], commits[3])
    skipped_step, untimed_step = bisection["steps"]
    assert "does not install" in skipped_step["why"]
    assert "code and runtime are those of" in untimed_step["why"]

    explanation = tvmci("explain", bisection["result"], "--json=-").json
    assert (explanation["kernel"], explanation["stage"]) == ("matmul", "RepeatSome")
    assert commits[3] in explanation["toolchains"][1]
    first_diff = explanation["diffs"][0]
    assert first_diff["function"] == "matmul"
    assert "\n+    for " in first_diff["text"]


def test_bisect_gives_the_range_that_it_cannot_build(tvmci, toolchains):
    commits = create_history(3, {"import:Neg": 1}, broken_commits=[1])
    good = f"git:planted@{commits[0]}"
    bad = f"git:planted@{commits[2]}"
    command = tvmci("bisect", good, bad, save_mlp(), "--json=-")
    assert command.exit_code == 1
    assert (command.json["first_bad"], command.json["remaining"]) == (None, commits[1:])
    assert "two releases" in tvmci("bisect", "current", bad, "mlp.onnx").stderr


def test_a_reports_command_makes_a_standalone_reproducer(tvmci):
    write_file("wrong.py", MISMATCHING_WORKLOAD)
    write_file("tvmci.toml", '[[workloads]]\npath = "wrong.py"\npipelines = "fused"')
    run = tvmci.run("tvmci.toml", CASES_DIRECTORY / "div_int_by_zero", "--markdown=r.md", "--junit=r.xml")
    for result, script_exit_code in zip(run.results, (1, -signal.SIGFPE), strict=True):
        repro_command = result["repro"]
        assert repro_command in Path("r.md").read_text()
        assert repro_command in Path("r.xml").read_text()
        assert repro_command in run.stderr

        command = tvmci(*shlex.split(repro_command)[1:], "--json=-")
        assert (command.exit_code, command.json["is_faithful"]) == (0, True), command.stderr
        output_directory = Path(command.json["output"])
        script_path = output_directory / "repro.py"
        assert "apache-tvm==" in (output_directory / "requirements.txt").read_text()
        assert "tvmci" not in script_path.read_text()
        assert (
            subprocess.run([sys.executable, script_path], capture_output=True).returncode == script_exit_code
        )
