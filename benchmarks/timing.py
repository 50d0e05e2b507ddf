"""What the benchmarks share: timing whole commands in alternation, in a temporary directory."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

TVMCI_EXECUTABLE = Path(sys.executable).with_name("tvmci")
REPOSITORY_ROOT = Path(__file__).absolute().parents[1]
CPU_COUNT = len(os.sched_getaffinity(0))

type Command = Sequence[object]


def start_silently(command: Command, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Start `command`, and discard its output."""
    arguments = [str(argument) for argument in command]
    return subprocess.Popen(arguments, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def time_commands(*commands: Command, env: Mapping[str, str] | None = None) -> float:
    """Start `commands` together, and return the seconds until all have ended. Exit code 1 means findings."""
    started_s = time.perf_counter()
    processes = [start_silently(command, env) for command in commands]
    exit_codes = [process.wait() for process in processes]
    duration_s = time.perf_counter() - started_s
    assert set(exit_codes) <= {0, 1}, f"{commands} exited with {exit_codes}"
    return duration_s


def time_in_alternation(timers: Mapping[str, Callable[[], float]], round_count: int) -> dict[str, float]:
    """Call each of `timers` once in each round. Print and return the median of the seconds that it gave."""
    samples_s: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(round_count):
        for name, timer in timers.items():
            samples_s[name].append(timer())
    medians_s = {name: statistics.median(samples) for name, samples in samples_s.items()}
    for name, samples in samples_s.items():
        print(f"{name:<36} {medians_s[name]:8.3f} s  ({min(samples):.3f} to {max(samples):.3f})", flush=True)
    return medians_s


@contextlib.contextmanager
def enter_temporary_directory() -> Iterator[Path]:
    """Change to a new directory, with its subdirectory `home` as TVMCI_HOME, and yield it."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["TVMCI_HOME"] = f"{directory}/home"
        yield Path(directory)


def run_sections(sections: Mapping[str, Callable[[], None]]) -> None:
    """Run the `sections` that the command line names, or else all of them."""
    names = sys.argv[1:] or list(sections)
    for name in names:
        if name not in sections:
            sys.exit(f"There is no section {name}; there are: {', '.join(sections)}")
    for name in names:
        sections[name]()
