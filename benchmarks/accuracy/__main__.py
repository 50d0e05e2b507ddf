"""How often `tvmci compare` and asv are right about injected slowdowns.

Usage: python benchmarks/accuracy [loaded|quiet]... [planted|extremes|defaults|best|unpaired]...
With $RECORD set to a directory, `planted` and `unpaired` save the noise that benchmarks/alerts replays.
$RUNS sets the number of runs without a change.
"""

import contextlib
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import asv_peer
import tomlkit
from noise import generate_load

ACCURACY_DIRECTORY = Path(__file__).absolute().parent
TVMCI_EXECUTABLE = Path(sys.executable).with_name("tvmci")
KERNELS = ["scale", "shift", "relu", "exp", "tanh", "sqrt", "sum", "max", "softmax", "matmul"]
# The first fits the CPU's caches. The second has 8 MB, so the cheap kernels are bound by memory.
SHAPES = [(400, 256), (2_000, 1_024)]
TWIN = "twin"  # a change of the code that leaves its speed the same
CHANGE_VERDICTS = ("slower", "faster")
UNCHANGED_RUN_COUNT = int(os.environ.get("RUNS", 10))
RUN_COUNTS_BY_SLOWDOWN = {1: 1, 3: 2, 5: 1, 10: 1}  # by percent
UNPAIRED_RUN_COUNT = 30
TRUTH_PROCESS_COUNT = 21

type LoadFactory = Callable[[], contextlib.AbstractContextManager[None]]


class Case(NamedTuple):
    """The `params` of kernel.py. `change` is a percentage of added rows, or `TWIN`."""

    kernel: str
    shape: tuple[int, int]
    change: int | str

    @property
    def series_name(self) -> str:
        return f"{self.kernel}-{self.shape[0]}x{self.shape[1]}"

    @property
    def name(self) -> str:
        return f"{self.series_name}-{self.change}"


class Trial(NamedTuple):
    """A case, with its item in a JSON report: a comparison, or in `record_unpaired_noise` a result."""

    case: Case
    report: dict


def create_cases(change: int | str) -> list[Case]:
    return [Case(kernel, shape, change) for kernel in KERNELS for shape in SHAPES]


def write_suite(cases: list[Case]) -> None:
    """The two toolchains differ in their environment, so that every job is really measured."""
    workloads = [
        {
            "path": str(ACCURACY_DIRECTORY / "kernel.py"),
            "name": case.name,
            # A list of values makes a workload for each, so the shape needs one more level.
            "params": {"kernel": case.kernel, "shape": [list(case.shape)], "change": case.change},
        }
        for case in cases
    ]
    toolchains = {side: {"python": sys.executable, "env": {"SIDE": side}} for side in ("base", "head")}
    Path("tvmci.toml").write_text(tomlkit.dumps({"toolchains": toolchains, "workloads": workloads}))


def match_trials(cases: list[Case], reports: list[dict]) -> list[Trial]:
    cases_by_name = {case.name: case for case in cases}
    return [Trial(cases_by_name[report["workload"].partition("[")[0]], report) for report in reports]


def compare_cases(cases: list[Case], *flags: str) -> list[Trial]:
    write_suite(cases)
    command = [TVMCI_EXECUTABLE, "compare", "base", "head", "--json=-", *flags]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.stdout, completed.stderr
    comparisons = json.loads(completed.stdout)["comparisons"]
    assert all(comparison["head"]["status"] == "pass" for comparison in comparisons), completed.stderr
    return match_trials(cases, comparisons)


def build_programs(cases: list[Case]) -> dict[str, dict[str, dict]]:
    """Build both sides of `cases`, and return them by name and side, in the form that programs.py loads."""
    programs: dict[str, dict[str, dict]] = defaultdict(dict)
    for case, comparison in compare_cases(cases, "--no-measure"):
        for side in "base", "head":
            library_path = os.path.abspath(f"{case.name}.{side}.so")
            shutil.copyfile(f"home/cache/blobs/{comparison[side]['artifact']}", library_path)
            row_count, column_count = case.shape
            if side == "head" and case.change != TWIN:
                row_count = round(row_count * (1 + case.change / 100))
            programs[case.name][side] = {"library": library_path, "shape": [row_count, column_count]}
    return programs


def measure_true_ratios(cases: list[Case]) -> dict[Case, float]:
    """Time both sides in one process, without load, and take the median of several such processes."""
    programs_json = json.dumps(build_programs(cases))
    command = [sys.executable, ACCURACY_DIRECTORY / "programs.py"]
    env = dict(os.environ, TVM_NUM_THREADS="1")
    ratios_by_process = [
        json.loads(subprocess.check_output(command, input=programs_json, text=True, env=env))
        for _ in range(TRUTH_PROCESS_COUNT)
    ]
    return {case: statistics.median(ratios[case.name] for ratios in ratios_by_process) for case in cases}


def print_verdicts(title: str, trials: list[Trial], true_ratios: dict[Case, float]) -> None:
    """Print a summary, and then each trial whose verdict is not the most common one."""
    verdict_counts = Counter(comparison["verdict"] for _, comparison in trials)
    covering_count = sum(
        comparison["interval"][0] <= true_ratios[case] <= comparison["interval"][1]
        for case, comparison in trials
        if comparison["interval"]
    )
    mean_pair_count = statistics.mean(len(comparison["ratios"]) for _, comparison in trials)
    print(
        f"{title}: {dict(verdict_counts)}, in {mean_pair_count:.0f} pairs each; "
        f"{covering_count} intervals hold the truth",
        flush=True,
    )
    [(common_verdict, _)] = verdict_counts.most_common(1)
    for case, comparison in trials:
        if comparison["verdict"] != common_verdict:
            print(
                f"  {case.name:<28} {comparison['verdict']:<13} {comparison['ratio']:.4f}, "
                f"truly {true_ratios[case]:.4f}",
                flush=True,
            )


def save_recording(name: str, trials: list[Trial], summarize_report: Callable[[dict], dict]) -> None:
    """Write NAME.json to $RECORD, if that is set: a list of summaries for each kernel and shape."""
    directory = os.environ.get("RECORD")
    if not directory:
        return
    summaries_by_series = defaultdict(list)
    for case, report in trials:
        summaries_by_series[case.series_name].append(summarize_report(report))
    Path(directory, f"{name}.json").write_text(json.dumps(summaries_by_series, separators=(",", ":")) + "\n")


def summarize_result(result: dict) -> dict:
    return {
        "median_s": round(result["latency"]["median_s"], 9),
        "seconds": round(result["phases_s"]["measure"], 3),
    }


def summarize_comparison(comparison: dict) -> dict:
    return {
        "ratios": [round(ratio, 4) for ratio in comparison["ratios"]],
        "seconds": round(comparison["head"]["phases_s"]["measure"], 2),
    }


def record_unpaired_noise(create_load: LoadFactory) -> None:
    """Record what a detector that reads history is given: one median from each run."""
    cases = create_cases(change=0)
    write_suite(cases)
    trials = []
    with create_load():
        for _ in range(UNPAIRED_RUN_COUNT):
            output = subprocess.check_output([TVMCI_EXECUTABLE, "run", "--json=-"], stderr=subprocess.DEVNULL)
            trials += match_trials(cases, json.loads(output)["results"])
    save_recording("unpaired", trials, summarize_result)


def measure_false_alarms() -> None:
    """In each run, every other case has identical code, and the rest have twins."""
    trials = []
    alarmed_run_count = 0
    for run_index in range(UNCHANGED_RUN_COUNT):
        cases = [
            case._replace(change=TWIN) if (run_index + index) % 2 else case
            for index, case in enumerate(create_cases(change=0))
        ]
        run_trials = compare_cases(cases)
        alarmed_run_count += any(comparison["verdict"] in CHANGE_VERDICTS for _, comparison in run_trials)
        trials += run_trials
    print(f"{alarmed_run_count} of {UNCHANGED_RUN_COUNT} runs with no change raised an alarm")
    print_verdicts("no change", trials, {case: 1 for case, _ in trials})
    save_recording("paired", trials, summarize_comparison)


def measure_injected_slowdowns(create_load: LoadFactory) -> None:
    true_ratios = measure_true_ratios(
        [case for percent in RUN_COUNTS_BY_SLOWDOWN for case in create_cases(percent)]
    )
    with create_load():
        measure_false_alarms()
        for percent, run_count in RUN_COUNTS_BY_SLOWDOWN.items():
            cases = create_cases(percent)
            true_percents = [100 * (true_ratios[case] - 1) for case in cases]
            trials = [trial for _ in range(run_count) for trial in compare_cases(cases)]
            title = f"{percent}% (truly {min(true_percents):.1f} to {max(true_percents):.1f})"
            print_verdicts(title, trials, true_ratios)


def print_extreme_cases(title: str, cases: list[Case], create_load: LoadFactory, *flags: str) -> None:
    with create_load():
        started_s = time.perf_counter()
        trials = compare_cases(cases, *flags)
        print(f"{title}, in {time.perf_counter() - started_s:.0f} s:")
    for case, comparison in trials:
        interval = comparison["interval"] and [round(bound, 4) for bound in comparison["interval"]]
        print(
            f"  {case.name:<28} {comparison['verdict']:<13} {comparison['ratio']:.4f} {interval} "
            f"{comparison['head']['latency']['median_s']:9.2g} s, {len(comparison['ratios'])} pairs",
            flush=True,
        )


def measure_extremes(create_load: LoadFactory) -> None:
    tiny_cases = [
        Case("scale", shape, change) for shape in [(4, 4), (8, 16), (100, 16)] for change in (TWIN, 0)
    ]
    print_extreme_cases("a microsecond", tiny_cases, create_load)
    long_cases = [Case("wide", (4_000, 1_024), change) for change in (TWIN, 5)]
    print_extreme_cases("a second", long_cases, create_load)
    parallel_shapes = [(100, 64), (400, 256), (4_000, 1_024)]
    parallel_cases = [Case("parallel", shape, change) for shape in parallel_shapes for change in (TWIN, 5)]
    print_extreme_cases("two threads", parallel_cases, create_load, "--threads=2")


def compare_with_asv(create_load: LoadFactory, setting: str) -> None:
    """Every workload is there as a twin, and half of them also 3% slower. Neither tool has to compile."""
    twin_cases = create_cases(TWIN)
    slower_cases = create_cases(3)[::4] + create_cases(3)[3::4]
    cases = twin_cases + slower_cases
    programs = build_programs(cases)
    asv_directory = Path("asv").absolute()
    if not asv_directory.exists():
        asv_peer.create_project(asv_directory, programs)

    def find_tvmci_changes() -> dict[str, str]:
        trials = compare_cases(cases)
        return {
            case.name: report["verdict"] for case, report in trials if report["verdict"] in CHANGE_VERDICTS
        }

    methods = {
        "tvmci": find_tvmci_changes,
        f"asv, {setting}": lambda: asv_peer.find_changes(asv_directory, setting),
    }
    with create_load():
        for title, find_changes in methods.items():
            started_s = time.perf_counter()
            verdicts = find_changes()
            duration_s = time.perf_counter() - started_s
            false_alarm_count = sum(case.name in verdicts for case in twin_cases)
            detected_count = sum(verdicts.get(case.name) == "slower" for case in slower_cases)
            print(
                f"{title:<14} {false_alarm_count} false alarms of {len(twin_cases)}, "
                f"{detected_count} slowdowns of {len(slower_cases)}, {duration_s:.0f} s",
                flush=True,
            )


LOADS: dict[str, LoadFactory] = {"loaded": generate_load, "quiet": contextlib.nullcontext}
SECTIONS: dict[str, Callable[[LoadFactory], None]] = {
    "planted": measure_injected_slowdowns,
    "extremes": measure_extremes,
    "defaults": functools.partial(compare_with_asv, setting="defaults"),
    "best": functools.partial(compare_with_asv, setting="best"),
    "unpaired": record_unpaired_noise,
}
DEFAULT_SECTION_NAMES = ["planted", "extremes", "defaults", "best"]


def main(arguments: list[str]) -> None:
    if not set(arguments) <= {*LOADS, *SECTIONS}:
        sys.exit(__doc__)
    load_names = [argument for argument in arguments if argument in LOADS] or list(LOADS)
    section_names = [argument for argument in arguments if argument in SECTIONS] or DEFAULT_SECTION_NAMES
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["TVMCI_HOME"] = f"{directory}/home"
        for load_name in load_names:
            print(f"== {load_name}", flush=True)
            for section_name in section_names:
                SECTIONS[section_name](LOADS[load_name])


if __name__ == "__main__":
    main(sys.argv[1:])
