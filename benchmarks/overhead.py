"""tvmci's own costs: its start-up, and finding a toolchain that is already installed.

Usage: python benchmarks/overhead.py
"""

import importlib.metadata
import sys

from timing import TVMCI_EXECUTABLE, enter_temporary_directory, time_commands, time_in_alternation


def measure_startup() -> None:
    timers = {
        "python -c pass": lambda: time_commands([sys.executable, "-c", "pass"]),
        "tvmci --help": lambda: time_commands([TVMCI_EXECUTABLE, "--help"]),
    }
    medians_s = time_in_alternation(timers, round_count=30)
    ratio = medians_s["tvmci --help"] / medians_s["python -c pass"]
    print(f"--help takes {ratio:.1f} times a bare start (goal 20)\n")


def measure_cached_toolchain() -> None:
    with_current = [TVMCI_EXECUTABLE, "run", "builtin:smoke"]
    with_release = [*with_current, "--toolchain", importlib.metadata.version("apache-tvm")]
    timers = {
        "smoke, current": lambda: time_commands(with_current),
        "smoke, cached release": lambda: time_commands(with_release),
    }
    for timer in timers.values():  # installs the release, and fills the cache
        timer()
    medians_s = time_in_alternation(timers, round_count=9)
    added_share = medians_s["smoke, cached release"] / medians_s["smoke, current"] - 1
    print(f"a cached toolchain adds {added_share:.1%} (goal 5%)\n")


if __name__ == "__main__":
    with enter_temporary_directory():
        measure_startup()
        measure_cached_toolchain()
