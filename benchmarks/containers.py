"""The node suite in warm containers, beside process isolation and beside one `docker run` for each job.

Usage: scripts/private-docker python benchmarks/containers.py [ROUNDS]
"""

import functools
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timing import CPU_COUNT, TVMCI_EXECUTABLE, enter_temporary_directory, time_commands, time_in_alternation

from tvmci.planning.builtin_suites import get_builtin_directory

BENCHMARKS_DIRECTORY = Path(__file__).absolute().parent
SAMPLE_STRIDE = 75  # only every 75th case gets a `docker run` of its own
COLD = "nothing cached"
CACHED = "second run"


def time_node_suite(isolation: str, cache_state: str) -> float:
    if cache_state == COLD:
        shutil.rmtree("home/cache", ignore_errors=True)
    return time_commands(
        [TVMCI_EXECUTABLE, "run", "builtin:onnx-node", "--no-measure", "--isolation", isolation]
    )


def measure_container_per_job(image: str, cases_directory: Path, case_count: int) -> float:
    """Return the jobs per second with a new container for each."""
    command = ["docker", "run", "--rm", "--network=none", "-e", "CASES=/cases"]
    command += ["-v", f"{cases_directory}:/cases:ro", "-v", f"{BENCHMARKS_DIRECTORY}:/code:ro"]
    command += [image, "python3", "/code/plain_case.py"]
    commands = [[*command, index, case_count, "/dev/null"] for index in range(0, case_count, SAMPLE_STRIDE)]
    started_s = time.perf_counter()
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(time_commands, commands))
    return len(commands) / (time.perf_counter() - started_s)


def main(round_count: int) -> None:
    cases_directory = get_builtin_directory("onnx-node")
    case_count = len(list(cases_directory.glob("*/model.onnx")))
    image = subprocess.check_output([TVMCI_EXECUTABLE, "image", "build"], text=True).strip()
    timers = {
        f"{isolation}, {cache_state}": functools.partial(time_node_suite, isolation, cache_state)
        for isolation in ("process", "docker")
        for cache_state in (COLD, CACHED)
    }
    medians_s = time_in_alternation(timers, round_count)
    for cache_state in COLD, CACHED:
        ratio = medians_s[f"docker, {cache_state}"] / medians_s[f"process, {cache_state}"]
        print(f"{cache_state}: containers take {ratio:.2f} times as long (goal 1.10)")

    warm_rate = case_count / medians_s[f"docker, {COLD}"]
    per_job_rate = measure_container_per_job(image, cases_directory, case_count)
    print(
        f"jobs a second: {warm_rate:.1f}, or {per_job_rate:.2f} with one run each: "
        f"{warm_rate / per_job_rate:.0f} times (goal 10)"
    )


if __name__ == "__main__":
    with enter_temporary_directory():
        main(int(sys.argv[1]) if sys.argv[1:] else 3)
