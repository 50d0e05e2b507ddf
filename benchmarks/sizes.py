"""The commands on small and large inputs: one job and 20,000; a model of 1 KB and one of 1 GB.

Usage: python benchmarks/sizes.py [jobs|models]...
"""

import contextlib
import os
import re
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from timing import TVMCI_EXECUTABLE, enter_temporary_directory, run_sections, start_silently, time_commands

from tvmci.planning.builtin_suites import get_builtin_directory

LARGE_JOB_COUNT = 20_000
ROUND_COUNT = 3
COMMANDS = [
    "runs",
    "show",
    "show 1-1",
    "show --json s.json",
    "show --junit s.xml",
    "show --markdown s.md",
    "resume 1",
    "cancel 1",
    "accept",
    "run cases/0 --no-measure",
    "compare current current cases/0",
    "explain 1-1",
    "toolchain list",
    "doctor",
    "db copy sqlite:///copy.db",
    "db prune",
]
PLAIN_SCRIPT = """
import sys, numpy, onnx, onnxruntime, tvm
from tvm.relax.frontend.onnx import from_onnx
tvm.compile(from_onnx(onnx.load(sys.argv[1])), "llvm").export_library("plain.so")
session = onnxruntime.InferenceSession(sys.argv[1])
x = numpy.random.rand(*session.get_inputs()[0].shape).astype("float32")
vm = tvm.relax.VirtualMachine(tvm.runtime.load_module("plain.so"), tvm.cpu())
actual = vm["main"](tvm.runtime.tensor(x)).numpy()
numpy.testing.assert_allclose(actual, session.run(None, {"x": x})[0], rtol=1e-3, atol=1e-3)
"""


@contextlib.contextmanager
def enter_project(name: str) -> Iterator[None]:
    """Change to the subdirectory `name`, which has its own TVMCI_HOME."""
    Path(name).mkdir(exist_ok=True)
    with contextlib.chdir(name):
        os.environ["TVMCI_HOME"] = os.path.abspath("home")
        yield


def measure_first_run(job_count: int) -> None:
    """Run the node cases under `job_count` names, with every report written."""
    cases = sorted(path.parent for path in get_builtin_directory("onnx-node").glob("*/model.onnx"))
    Path("cases").mkdir()
    for number in range(job_count):
        Path(f"cases/{number}").symlink_to(cases[number % len(cases)])
    Path("all.toml").write_text(
        "".join(f'[[workloads]]\npath = "cases/{number}"\n' for number in range(job_count))
    )

    report_flags = ["--json", "r.json", "--junit", "r.xml", "--markdown", "r.md"]
    started_s = time.perf_counter()
    driver = start_silently([TVMCI_EXECUTABLE, "run", "all.toml", "--no-measure", *report_flags])
    peak_bytes = 0
    while driver.poll() is None:  # wait4 would give the peak of the largest sandbox
        if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{driver.pid}/status").read_text()):
            peak_bytes = int(peak[1]) * 1024
        time.sleep(0.02)
    duration_s = time.perf_counter() - started_s
    assert driver.returncode in (0, 1)
    assert Path("r.xml").read_text().count("<testcase") == job_count
    print(
        f"{job_count:,} jobs in {duration_s:.1f} s; "
        f"the driver peaked at {peak_bytes / 1e6:.0f} MB (goal 300)",
        flush=True,
    )


def time_after_first_run(command: str, job_count: int) -> float:
    """Restore the database that the first run of `job_count` jobs left, and time `command` on it."""
    with enter_project(str(job_count)):
        for pattern in "home/tvmci.db*", "copy.db*", "tvmci-known*":
            for path in list(Path().glob(pattern)):
                path.unlink()
        shutil.copy("first.db", "home/tvmci.db")
        return time_commands([TVMCI_EXECUTABLE, *command.split()])


def measure_job_counts() -> None:
    for job_count in 1, LARGE_JOB_COUNT:
        with enter_project(str(job_count)):
            measure_first_run(job_count)
            shutil.copy("home/tvmci.db", "first.db")
    for command in COMMANDS:
        small_samples_s = []
        large_samples_s = []
        for _ in range(ROUND_COUNT):
            small_samples_s.append(time_after_first_run(command, 1))
            large_samples_s.append(time_after_first_run(command, LARGE_JOB_COUNT))
        small_s = statistics.median(small_samples_s)
        large_s = statistics.median(large_samples_s)
        print(f"{command:<34}{small_s:6.2f} s {large_s:6.2f} s {large_s / small_s:5.1f}", flush=True)


def save_matmul_chain(layer_count: int, width: int) -> None:
    rng = np.random.default_rng(0)
    value_names = ["x", *(f"h{index}" for index in range(1, layer_count)), "y"]
    nodes = [
        f"{value_names[index + 1]} = MatMul({value_names[index]}, w{index})" for index in range(layer_count)
    ]
    graph = f"g (float[1,{width}] x) => (float[1,{width}] y) {{ {' '.join(nodes)} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {graph}')
    for index in range(layer_count):
        weights = rng.standard_normal((width, width), "float32") / np.float32(width**0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{index}"))
    onnx.save(model, "m.onnx")


def measure_model(layer_count: int, width: int) -> None:
    command = [TVMCI_EXECUTABLE, "run", "m.onnx", "--no-measure", "--atol", "1e-3"]
    cold_samples_s = []
    cached_samples_s = []
    plain_samples_s = []
    with enter_project(f"width{width}"):
        save_matmul_chain(layer_count, width)
        model_bytes = os.path.getsize("m.onnx")
        for _ in range(ROUND_COUNT):
            shutil.rmtree("home/cache", ignore_errors=True)
            cold_samples_s.append(time_commands(command))
            cached_samples_s.append(time_commands(command))
            plain_samples_s.append(time_commands([sys.executable, "-c", PLAIN_SCRIPT, "m.onnx"]))
    cold_s = statistics.median(cold_samples_s)
    cached_s = statistics.median(cached_samples_s)
    plain_s = statistics.median(plain_samples_s)
    print(
        f"{model_bytes:,} bytes: {cold_s:.1f} s, then {cached_s:.1f} s; a plain script {plain_s:.1f} s; "
        f"ratios {cold_s / plain_s:.2f} and {cached_s / plain_s:.2f}"
    )


def measure_model_sizes() -> None:
    measure_model(layer_count=1, width=16)
    measure_model(layer_count=16, width=4096)


if __name__ == "__main__":
    with enter_temporary_directory():
        run_sections({"jobs": measure_job_counts, "models": measure_model_sizes})
