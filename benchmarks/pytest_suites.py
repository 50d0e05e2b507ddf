"""`tvmci test` beside `pytest -n`.

Usage: python benchmarks/pytest_suites.py [long|failure|scale]...

In TVM's source, where PYTHON has that release:
       python benchmarks/pytest_suites.py tvm PYTHON DIRECTORY...
       unshare --net sh -c 'ip link set lo up && python benchmarks/pytest_suites.py same DIRECTORY...'
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import psutil
from timing import (
    CPU_COUNT,
    TVMCI_EXECUTABLE,
    Command,
    run_sections,
    start_silently,
    time_commands,
    time_in_alternation,
)

TVMCI_COMMAND = (TVMCI_EXECUTABLE, "test")
PYTEST_ARGUMENTS = ("-m", "pytest", "-q", f"-n{CPU_COUNT}")
PYTEST_COMMAND = (sys.executable, *PYTEST_ARGUMENTS)
NO_GPU_ARGUMENTS = ("-m", "not gpu")
TEST_FILE_TEMPLATE = """
import {imports}

@pytest.mark.parametrize("number, cpu_s", {cases})
def test_it(number, cpu_s):
    deadline = time.process_time() + cpu_s
    while time.process_time() < deadline: pass
    assert not os.path.exists(f"broken-{{number}}")
"""


def enter_new_project(
    durations_s: list[float], *, imports_tvm: bool = True, tests_per_file: int = 50
) -> None:
    """Change to a new suite with a test for each CPU time. Test N fails while the file broken-N exists."""
    os.chdir(tempfile.mkdtemp(dir=os.environ["TVMCI_HOME"]))
    imports = "os, time, pytest, tvm" if imports_tvm else "os, time, pytest"
    cases = list(enumerate(durations_s))
    for start in range(0, len(cases), tests_per_file):
        source = TEST_FILE_TEMPLATE.format(imports=imports, cases=cases[start : start + tests_per_file])
        Path(f"test_{start:05}.py").write_text(source)


def compare_with_pytest(tvmci_command: Command, pytest_command: Command, round_count: int) -> float:
    """Print both medians and their ratio, and return tvmci's."""
    time_commands(tvmci_command)  # stores the tests' durations
    timers = {
        "tvmci test": lambda: time_commands(tvmci_command),
        "pytest -n": lambda: time_commands(pytest_command),
    }
    medians_s = time_in_alternation(timers, round_count)
    ratio = medians_s["tvmci test"] / medians_s["pytest -n"]
    print(f"tvmci takes {ratio:.2f} times as long as pytest (goal 1.05)")
    return medians_s["tvmci test"]


def measure_tvm_tests(python: str, directories: list[str]) -> None:
    tvmci_command = [*TVMCI_COMMAND, "--toolchain", python, *directories, "--", *NO_GPU_ARGUMENTS]
    compare_with_pytest(
        tvmci_command, [python, *PYTEST_ARGUMENTS, *directories, *NO_GPU_ARGUMENTS], round_count=3
    )


def measure_long_tests() -> None:
    """A few long tests come last. The ideal divides the total CPU time among the cores, with no start-up."""
    durations_s = [0.1] * 200 * CPU_COUNT + [30, 20] + [15] * CPU_COUNT
    enter_new_project(durations_s)
    tvmci_s = compare_with_pytest(TVMCI_COMMAND, PYTEST_COMMAND, round_count=2)
    ideal_s = max(sum(durations_s) / CPU_COUNT, *durations_s)
    print(f"and {tvmci_s / ideal_s:.2f} times the ideal split (goal 1.10)")


def time_until_output(command: Command, text: str) -> float:
    """Return the seconds until `command` prints `text`, and then interrupt it."""
    env = dict(os.environ, PYTHONUNBUFFERED="1")
    started_s = time.perf_counter()
    with subprocess.Popen(
        command, text=True, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert any(text in line for line in process.stdout)
        duration_s = time.perf_counter() - started_s
        process.send_signal(signal.SIGINT)
        process.communicate()
    return duration_s


def measure_first_failure() -> None:
    """A test that failed before fails again, at 1/4, 1/2 and 3/4 of a suite that takes a minute."""
    test_count = 600 * CPU_COUNT
    enter_new_project([0.1] * test_count)
    marker_paths = [Path(f"broken-{test_count * quarter // 4 + 7}") for quarter in (1, 2, 3)]
    for path in marker_paths:
        path.touch()
    time_commands(TVMCI_COMMAND)
    for path in marker_paths:
        path.unlink()
    time_commands(TVMCI_COMMAND)

    timers = {
        "tvmci test": lambda: time_until_output(TVMCI_COMMAND, "fail: "),
        "pytest -n": lambda: time_until_output([*PYTEST_COMMAND, "-vv"], "FAILED"),
    }
    for path in marker_paths:
        path.touch()
        medians_s = time_in_alternation(timers, round_count=1)
        print(f"{path}: {medians_s['pytest -n'] / medians_s['tvmci test']:.1f} times sooner (goal 5)")
        path.unlink()


def measure_many_tests() -> None:
    """The tests do nothing, and do not import TVM."""
    for test_count in 5_000, 50_000:
        enter_new_project([0] * test_count, imports_tvm=False, tests_per_file=500)
        print(f"{test_count:,} tests")
        duration_s = compare_with_pytest(TVMCI_COMMAND, PYTEST_COMMAND, round_count=1)
        driver = start_silently(TVMCI_COMMAND)
        peak_bytes = 0
        while driver.poll() is None:
            peak_bytes = max(peak_bytes, psutil.Process(driver.pid).memory_info().rss)
            time.sleep(0.1)
        print(f"{duration_s / test_count * 1e3:.2f} ms a test; the driver held {peak_bytes / 1e6:.0f} MB")


def run_cluster_command(*arguments: str, env: dict[str, str] | None = None) -> None:
    subprocess.run([TVMCI_EXECUTABLE, "cluster", *arguments], env=env, check=True, stdout=subprocess.DEVNULL)


def compare_outcomes(directories: list[str]) -> None:
    """Compare each test's outcome under pytest and on two workers. This Python needs TVM's release."""
    home = Path(os.environ["TVMCI_HOME"])
    time_commands(
        [sys.executable, "-m", "pytest", *directories, *NO_GPU_ARGUMENTS, f"--junitxml={home}/plain.xml"]
    )
    run_cluster_command("start", "--isolation=process", "--name=a", "-j1")
    worker_env = dict(os.environ, TVMCI_HOME=f"{home}/b", TVMCI_TOKEN=(home / "cluster/token").read_text())
    try:
        run_cluster_command("join", "localhost", "--name=b", "-j1", env=worker_env)
        report_flags = [f"--junit={home}/tvmci.xml", f"--json={home}/tvmci.json"]
        time_commands(
            [*TVMCI_COMMAND, "--cluster=localhost", *report_flags, *directories, "--", *NO_GPU_ARGUMENTS]
        )
    finally:
        run_cluster_command("stop", env=worker_env)
        run_cluster_command("stop")

    plain_outcomes = read_junit_outcomes(home / "plain.xml")
    tvmci_outcomes = read_junit_outcomes(home / "tvmci.xml")
    differing_names = [
        name
        for name in plain_outcomes | tvmci_outcomes
        if plain_outcomes.get(name) != tvmci_outcomes.get(name)
    ]
    worker_counts = Counter(
        result["worker"] for result in json.loads((home / "tvmci.json").read_text())["results"]
    )
    print(
        f"{len(plain_outcomes):,} tests under pytest; {dict(worker_counts)} under tvmci; "
        f"{len(differing_names)} differ: {differing_names}"
    )


def read_junit_outcomes(path: Path) -> dict[str, set[str]]:
    """Return the kinds of each test case's child elements, such as `failure`. A pass has none."""
    outcomes = {}
    for case in ElementTree.parse(path).iter("testcase"):
        kinds = {"xfail" if child.get("type", "").endswith("xfail") else child.tag for child in case}
        outcomes[f"{case.get('classname')}.{case.get('name')}"] = kinds - {"system-out"}
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home_directory:
        os.environ["TVMCI_HOME"] = home_directory
        match sys.argv[1:]:
            case ["tvm", python, *directories]:
                measure_tvm_tests(python, directories)
            case ["same", *directories]:
                compare_outcomes(directories)
            case _:
                run_sections(
                    {
                        "long": measure_long_tests,
                        "failure": measure_first_failure,
                        "scale": measure_many_tests,
                    }
                )
