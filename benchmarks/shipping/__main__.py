"""PyTorch, tuning, state and boards: tvmci beside a plain script that does the same.

Usage: PYTORCH_PYTHON=... python benchmarks/shipping [pytorch|tuning|state|board]...
That interpreter needs TVM, torch and safetensors.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import onnx

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for timing
sys.path.append(str(Path(__file__).resolve().parents[2]))  # for tests.support
from timing import TVMCI_EXECUTABLE, enter_temporary_directory, run_sections

from tests.support.boards import BoardFarm
from tvmci.planning.builtin_suites import SUITES_DIRECTORY, get_builtin_directory

SHIPPING_DIRECTORY = Path(__file__).resolve().parent
RESNET_WEIGHTS_URL = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
ROUND_COUNT = 3
# A run of one of these ends as soon as its sandbox reads it, so it measures tvmci's start-up.
INVALID_PYTHON_WORKLOAD = "bad.py"
INVALID_ONNX_WORKLOAD = "bad.onnx"


@dataclass(frozen=True)
class CommandOutput:
    stdout: str
    duration_s: float


@dataclass(frozen=True)
class Durations:
    """One command's seconds, with and without its start-up."""

    total_s: float
    work_s: float


def run_command(*command: object, exit_codes: tuple[int, ...] = (0,)) -> CommandOutput:
    started_s = time.monotonic()
    completed = subprocess.run([str(argument) for argument in command], capture_output=True, text=True)
    assert completed.returncode in exit_codes, completed.stdout + completed.stderr
    return CommandOutput(completed.stdout, time.monotonic() - started_s)


def clear_cached_jobs() -> None:
    """Remove the cached builds, inputs and references, but not the inspection, which alone has a `lock`."""
    for path in Path("home/cache/outcomes").iterdir():
        if b'"lock"' not in path.read_bytes():
            path.unlink()


def time_tvmci(python: str, arguments: list[str]) -> Durations:
    command = [TVMCI_EXECUTABLE, "run", "-j1", "--toolchain", python]
    is_onnx = arguments[0].endswith(".onnx")
    invalid_workload = INVALID_ONNX_WORKLOAD if is_onnx else INVALID_PYTHON_WORKLOAD
    startup_s = run_command(*command, invalid_workload, exit_codes=(1,)).duration_s
    clear_cached_jobs()
    total_s = run_command(*command, *arguments).duration_s
    return Durations(total_s=total_s, work_s=total_s - startup_s)


def time_plain_script(python: str, arguments: list[str]) -> Durations:
    output = run_command(python, SHIPPING_DIRECTORY / "plain.py", *arguments)
    return Durations(total_s=output.duration_s, work_s=float(output.stdout))


def compute_medians(samples: list[Durations]) -> Durations:
    return Durations(
        total_s=statistics.median(sample.total_s for sample in samples),
        work_s=statistics.median(sample.work_s for sample in samples),
    )


def compare_with_plain_script(
    title: str, *, tvmci_arguments: list[str], plain_arguments: list[str], python: str = sys.executable
) -> None:
    tvmci_samples = []
    plain_samples = []
    for _ in range(ROUND_COUNT + 1):
        tvmci_samples.append(time_tvmci(python, tvmci_arguments))
        plain_samples.append(time_plain_script(python, plain_arguments))
    # The first round also verifies the toolchain, so it does not count.
    tvmci = compute_medians(tvmci_samples[1:])
    plain = compute_medians(plain_samples[1:])
    print(
        f"{title}: {tvmci.work_s:.2f} s and {plain.work_s:.2f} s, "
        f"{tvmci.work_s / plain.work_s:.2f} (goal 1.10); "
        f"with start-up {tvmci.total_s:.2f} s and {plain.total_s:.2f} s, "
        f"{tvmci.total_s / plain.total_s:.2f}",
        flush=True,
    )


def measure_pytorch() -> None:
    python = os.environ["PYTORCH_PYTHON"]
    response = httpx.get(RESNET_WEIGHTS_URL, follow_redirects=True, timeout=300).raise_for_status()
    Path("weights").write_bytes(response.content)
    run_command(python, SHIPPING_DIRECTORY / "resnet18.py", "weights", "resnet18.pt2")
    compare_with_plain_script(
        "ResNet-18 from PyTorch",
        tvmci_arguments=["resnet18.pt2"],
        plain_arguments=["pytorch", "resnet18.pt2"],
        python=python,
    )


def measure_tuning() -> None:
    """Also compare the tuned model with the untuned one, and with one that lacks a kernel's records."""
    run_command(sys.executable, SHIPPING_DIRECTORY / "tune.py")
    shutil.copytree("logs", "edited")
    records_path = Path("edited/database_tuning_record.json")
    records = records_path.read_text().splitlines(keepends=True)
    records_path.write_text("".join(record for record in records if not record.startswith("[0,")))
    Path("tvmci.toml").write_text('pipelines = { tuned.database = "logs", edited.database = "edited" }')
    for base, head in ("fused", "tuned"), ("tuned", "edited"):
        command = [
            TVMCI_EXECUTABLE,
            "compare",
            f"pipeline:{base}",
            f"pipeline:{head}",
            "mlp.onnx",
            "--json=-",
        ]
        [comparison] = json.loads(run_command(*command, exit_codes=(0, 1)).stdout)["comparisons"]
        print(
            f"{base} to {head}: x{comparison['ratio']:.3g}, {comparison['verdict']}; "
            f"dropped {comparison['dropped']}"
        )
    compare_with_plain_script(
        "a tuned model",
        tvmci_arguments=["mlp.onnx", "--pipeline", "tuned"],
        plain_arguments=["tuned", "mlp.onnx"],
    )
    os.remove("tvmci.toml")


def measure_state() -> None:
    decoder_path = str(SUITES_DIRECTORY / "decoder/decoder.py")
    compare_with_plain_script(
        "the decoder", tvmci_arguments=["builtin:decoder"], plain_arguments=["state", decoder_path]
    )


def measure_board() -> None:
    model_paths = []
    for index, name in enumerate(("attention", "convnet", "mlp") * 6):
        model = onnx.load(get_builtin_directory("smoke") / f"{name}.onnx")
        model.doc_string = str(index)  # so that the copies share no build
        model_paths.append(f"{name}{index}.onnx")
        onnx.save(model, model_paths[-1])
    with BoardFarm(Path.cwd()) as farm:
        farm.add_boards("pi")
        compare_with_plain_script(
            f"{len(model_paths)} small models on a board",
            tvmci_arguments=[*model_paths, "--target", f"llvm -board=pi@{farm.tracker_address}"],
            plain_arguments=["board", farm.tracker_address, *model_paths],
        )


if __name__ == "__main__":
    os.environ.update(TVM_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
    with enter_temporary_directory():
        Path(INVALID_PYTHON_WORKLOAD).write_text("module = None")
        Path(INVALID_ONNX_WORKLOAD).write_text("not a model")
        run_sections(
            {
                "pytorch": measure_pytorch,
                "tuning": measure_tuning,
                "state": measure_state,
                "board": measure_board,
            }
        )
