"""The node suite under tvmci, pytest-xdist and a bare loop, side by side on the same cores.

Usage: python benchmarks/throughput.py [ROUNDS]
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from timing import CPU_COUNT, TVMCI_EXECUTABLE, enter_temporary_directory, time_commands, time_in_alternation

from tvmci.planning.builtin_suites import get_builtin_directory

BENCHMARKS_DIRECTORY = Path(__file__).absolute().parent
# How many times as fast as the second the first should be.
SPEEDUP_GOALS = {
    ("tvmci, nothing cached", "pytest-xdist"): 2,
    ("tvmci, second run", "pytest-xdist"): 10,
    ("tvmci, second run", "pytest-xdist --tb=no"): 5,
}


def measure_throughput(round_count: int) -> None:
    os.environ["CASES"] = str(get_builtin_directory("onnx-node"))  # all methods read the same files
    tvmci_command = [TVMCI_EXECUTABLE, "run", "builtin:onnx-node", "--no-measure", "-j", CPU_COUNT]
    pytest_command = [sys.executable, "-m", "pytest", BENCHMARKS_DIRECTORY / "xdist_peer.py", "-n", CPU_COUNT]
    pytest_command += ["-c", os.devnull, "-p", "no:cacheprovider"]
    bare_commands = [
        [sys.executable, BENCHMARKS_DIRECTORY / "plain_case.py", index, CPU_COUNT, f"bare{index}.json"]
        for index in range(CPU_COUNT)
    ]

    def time_cold_run() -> float:
        shutil.rmtree("home/cache", ignore_errors=True)
        return time_commands(tvmci_command)

    timers = {
        "tvmci, nothing cached": time_cold_run,
        "tvmci, second run": lambda: time_commands(tvmci_command),
        "pytest-xdist": lambda: time_commands(pytest_command),
        "pytest-xdist --tb=no": lambda: time_commands([*pytest_command, "--tb=no"]),
        "bare loop": lambda: time_commands(*bare_commands),
    }
    medians_s = time_in_alternation(timers, round_count)
    ratio = medians_s["tvmci, nothing cached"] / medians_s["bare loop"]
    print(f"tvmci, nothing cached: {ratio:.2f} times as long as the bare loop")
    for (method, peer), goal in SPEEDUP_GOALS.items():
        print(f"{method}: {medians_s[peer] / medians_s[method]:.2f} times as fast as {peer} (goal {goal})")


def compare_passed_cases() -> None:
    """Print the cases that only tvmci's last run passed, and those that only the bare loop did."""
    shown = subprocess.run([TVMCI_EXECUTABLE, "show", "--json", "-"], capture_output=True, check=True)
    report = json.loads(shown.stdout)
    tvmci_names = {result["workload"] for result in report["results"] if result["status"] == "pass"}
    bare_names = {name for path in Path().glob("bare*.json") for name in json.loads(path.read_text())}
    print(
        f"{report['jobs']} cases on {CPU_COUNT} cores; "
        f"tvmci passes {len(tvmci_names)}, the bare loop {len(bare_names)}"
    )
    print(f"only tvmci: {sorted(tvmci_names - bare_names)}")
    print(f"only the bare loop: {sorted(bare_names - tvmci_names)}")


if __name__ == "__main__":
    with enter_temporary_directory():
        measure_throughput(int(sys.argv[1]) if sys.argv[1:] else 3)
        compare_passed_cases()
