"""Whether bisect, explain and reduce identify faults that were injected into a released TVM.

Usage: python benchmarks/diagnosis.py [bisect|marked|explain]...
$TRIALS sets the number of bisections.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from accuracy.noise import generate_load
from timing import REPOSITORY_ROOT, TVMCI_EXECUTABLE, enter_temporary_directory, run_sections

sys.path.append(str(REPOSITORY_ROOT))
from tests.support.samples import save_model
from tests.support.tvm_fork import create_history, run_git, write_fault_suite

REPOSITORY = "planted"  # which `create_history` writes
COMMIT_COUNT = 64
SLOW_COMMIT_INDEX = 41
WRONG_COMMIT_INDEX = 22
BROKEN_COMMIT_INDICES = (31, 47)
TRIAL_COUNT = int(os.environ.get("TRIALS", 20))
GIT_BISECT_TRIAL_COUNT = 3
BERT = "bert_tiny[batch=1,sequence=128]"


@dataclass(frozen=True)
class InjectedFault:
    """A fault of tests/data/plant.py, a model that it affects, and the kernel or operator to be named."""

    name: str
    model: str
    expected_cause: str


FAULTS = [
    InjectedFault("slow:conv2d3", "squeezenet", "conv2d3"),
    InjectedFault("slow:conv2d17", "squeezenet", "conv2d17"),
    InjectedFault("slow:conv2d8", "shufflenet", "conv2d8"),
    InjectedFault("slow:matmul", BERT, "matmul"),
    InjectedFault("slow:matmul3", BERT, "matmul3"),
    InjectedFault("import:MaxPool", "squeezenet", "MaxPool"),
    InjectedFault("import:Clip", "mobilenet_v2", "Clip"),
    InjectedFault("import:Erf", BERT, "Erf"),
    InjectedFault("legalize:nn.softmax", BERT, "Softmax"),
    InjectedFault("legalize:concat", "shufflenet", "Concat"),
]
TIMING_SCRIPT = """
import sys, onnx, numpy, tvm
from tvm.relax.frontend.onnx import from_onnx
vm = tvm.relax.VirtualMachine(tvm.compile(from_onnx(onnx.load("../slow.onnx")), "llvm"), tvm.cpu())
x = tvm.runtime.tensor(numpy.ones((40, 200), "float32"))
print(vm.time_evaluator("main", tvm.cpu(), repeat=20, min_repeat_ms=100)(x).median)
"""
# For `git bisect run`. Its argument is the latency in seconds above which a commit is bad.
STEP_SCRIPT = """
uv pip install -q --reinstall --no-deps --python {python} --target ../site . || exit 125
PYTHONPATH=$PWD/../site {python} ../plain.py > ../seconds || exit 125
{python} -c "import sys; sys.exit(float(open('../seconds').read()) > $1)"
"""


def run_tvmci(*arguments: str) -> tuple[dict, float]:
    """Return the command's JSON and its duration in seconds."""
    started_s = time.perf_counter()
    completed = subprocess.run([TVMCI_EXECUTABLE, *arguments, "--json=-"], capture_output=True, text=True)
    assert completed.stdout, completed.stderr
    return json.loads(completed.stdout), time.perf_counter() - started_s


def create_repository(*, with_markers: bool) -> list[str]:
    """Write the repository and a model for each of its two faults, and return its commits."""
    shutil.rmtree(REPOSITORY, ignore_errors=True)
    commits = create_history(
        COMMIT_COUNT,
        {"slow:matmul": SLOW_COMMIT_INDEX, "import:Neg": WRONG_COMMIT_INDEX},
        broken_commits=BROKEN_COMMIT_INDICES,
        with_markers=with_markers,
    )
    weights = np.random.default_rng(0).normal(0, 0.1, (200, 100)).astype("float32")
    save_model(
        "slow.onnx", "(float[40, 200] x) => (float[40, 100] y) { a = MatMul(x, w)  y = Relu(a) }", w=weights
    )
    save_model("wrong.onnx")
    return commits


def bisect_with_tvmci(commits: list[str], model_path: str) -> tuple[dict, float]:
    return run_tvmci(
        "bisect", f"git:{REPOSITORY}@{commits[0]}", f"git:{REPOSITORY}@{commits[-1]}", model_path
    )


def measure_git_bisect(commits: list[str]) -> None:
    """Time both ends, and have `git bisect run` call a commit bad if it is nearer to the slow end."""
    Path("plain.py").write_text(TIMING_SCRIPT)
    Path("step.sh").write_text(STEP_SCRIPT.format(python=sys.executable))
    started_s = time.perf_counter()
    end_latencies_s = []
    for commit in commits[0], commits[-1]:
        run_git(REPOSITORY, "checkout", "--quiet", commit)
        subprocess.run(["sh", "../step.sh", "1"], cwd=REPOSITORY, check=True)
        end_latencies_s.append(float(Path("seconds").read_text()))
    run_git(REPOSITORY, "bisect", "start", commits[-1], commits[0])
    command = ["git", "bisect", "run", "sh", "../step.sh", str(sum(end_latencies_s) / 2)]
    output = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True).stdout
    run_git(REPOSITORY, "bisect", "reset")
    is_correct = f"{commits[SLOW_COMMIT_INDEX]} is the first bad commit" in output
    print(f"git bisect run: right {is_correct}, {time.perf_counter() - started_s:.0f} s", flush=True)


def measure_slowdown_bisection(commits: list[str]) -> None:
    bisection, duration_s = bisect_with_tvmci(commits, "slow.onnx")
    is_correct = bisection["first_bad"] == commits[SLOW_COMMIT_INDEX]
    steps = bisection["steps"]
    timed_count = sum("against GOOD" in step["why"] for step in steps)
    print(
        f"tvmci: right {is_correct}, {duration_s:.0f} s, {len(steps)} steps, {timed_count} timed", flush=True
    )


def measure_bisect() -> None:
    """The first trial installs each revision, and the others find them installed."""
    commits = create_repository(with_markers=False)
    with generate_load():
        for trial in range(TRIAL_COUNT):
            measure_slowdown_bisection(commits)
            if trial < GIT_BISECT_TRIAL_COUNT:
                measure_git_bisect(commits)
    bisection, _ = bisect_with_tvmci(commits, "wrong.onnx")
    print("the wrong operator's commit: right", bisection["first_bad"] == commits[WRONG_COMMIT_INDEX])


def measure_marked_bisect() -> None:
    """Every commit generates different code, so each step must be timed."""
    commits = create_repository(with_markers=True)
    with generate_load():
        for _ in range(TRIAL_COUNT):
            measure_slowdown_bisection(commits)


def measure_explain() -> None:
    faults_by_toolchain = {f"bad{index}": fault for index, fault in enumerate(FAULTS)}
    write_fault_suite(good="", **{toolchain: fault.name for toolchain, fault in faults_by_toolchain.items()})
    for toolchain, fault in faults_by_toolchain.items():
        job_arguments = ["builtin:models", "-k", f"={fault.model}"]
        if fault.name.startswith("slow:"):
            explanation, duration_s = run_tvmci("explain", "good", toolchain, *job_arguments)
            cause = explanation["kernel"]
            details = explanation["summary"]
        else:
            explanation, duration_s = run_tvmci("explain", f"--toolchain={toolchain}", *job_arguments)
            reduction, _ = run_tvmci("reduce", explanation["result"])
            cause = str(explanation["operator"]).split()[0]
            details = (
                f"{explanation['stage']}; {reduction['nodes_before']} nodes to {len(reduction['nodes'])} "
                f"in {reduction['compilations']} compilations"
            )
        is_correct = cause == fault.expected_cause
        print(f"{fault.name} in {fault.model}: right {is_correct}, {duration_s:.0f} s. {details}", flush=True)


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with enter_temporary_directory():
        run_sections({"bisect": measure_bisect, "marked": measure_marked_bisect, "explain": measure_explain})
