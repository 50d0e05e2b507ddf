"""This installation beside another, such as the last release: start-up, a cold run and a cached run.

Usage: python benchmarks/baseline.py OTHER_TVMCI [--rounds N] [-k PATTERN]

The two alternate, each with its own home. A cold run starts from an empty cache, so it also verifies the
toolchain. The built-in suites are generated, and the databases created, before any timing.
"""

import argparse
import os
import shutil
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from timing import TVMCI_EXECUTABLE, enter_temporary_directory, time_commands

# About a tenth of the node cases, of which some pass and some do not import.
DEFAULT_PATTERN = "test_reduce or test_arg or test_conv or test_add"
DEFAULT_ROUND_COUNT = 4
STARTUP_REPEAT_COUNT = 5  # of the short commands, in each round
STARTUP_COMMANDS = ("--help", "runs")


@dataclass(frozen=True)
class Installation:
    executable: Path
    home: Path

    def time_command(self, *arguments: str) -> float:
        env = dict(os.environ, TVMCI_HOME=str(self.home))
        return time_commands([self.executable, *arguments], env=env)

    def clear_cache(self) -> None:
        shutil.rmtree(self.home / "cache", ignore_errors=True)


# By the title of a measurement, and then by installation.
type Samples = dict[str, dict[Installation, list[float]]]


def measure_round(
    installations: list[Installation], suites: dict[str, list[str]], samples_s: Samples
) -> None:
    """Add one round to `samples_s`. `suites` has the arguments of `tvmci run`, by title."""
    for command in STARTUP_COMMANDS:
        for _ in range(STARTUP_REPEAT_COUNT):
            for installation in installations:
                samples_s[command][installation].append(installation.time_command(command))
    for title, arguments in suites.items():
        for installation in installations:
            installation.clear_cache()
        for state in "cold", "cached":
            for installation in installations:
                duration_s = installation.time_command("run", *arguments)
                samples_s[f"{title}, {state}"][installation].append(duration_s)


def format_samples(samples_s: list[float]) -> str:
    return f"{statistics.median(samples_s):7.3f} s ({min(samples_s):.3f} to {max(samples_s):.3f})"


def print_table(samples_s: Samples, other: Installation, current: Installation) -> None:
    print(f"other: {other.executable}\nthis:  {current.executable}")
    print(f"{'':<20}{'other':<32}{'this':<32}this over other")
    for title, samples in samples_s.items():
        ratio = statistics.median(samples[current]) / statistics.median(samples[other])
        print(
            f"{title:<20}{format_samples(samples[other]):<32}{format_samples(samples[current]):<32}{ratio:.2f}"
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("other", type=Path, help="the other installation's tvmci executable")
    parser.add_argument("--rounds", type=int, default=DEFAULT_ROUND_COUNT, help="default: %(default)s")
    parser.add_argument(
        "-k", dest="pattern", default=DEFAULT_PATTERN, help="the node cases; default: %(default)s"
    )
    arguments = parser.parse_args()
    if not (arguments.other.is_file() and os.access(arguments.other, os.X_OK)):
        parser.error(f"{arguments.other} is not an executable")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    other_executable = arguments.other.absolute()
    for name in "TVMCI_DB", "TVMCI_CLUSTER", "PYTHONDONTWRITEBYTECODE":
        os.environ.pop(name, None)
    suites = {
        "smoke": ["builtin:smoke", "--no-measure"],
        "onnx-node": ["builtin:onnx-node", "--no-measure", "-k", arguments.pattern],
    }
    with enter_temporary_directory() as directory:
        other = Installation(other_executable, directory / "other")
        current = Installation(TVMCI_EXECUTABLE, directory / "this")
        installations = [other, current]
        for installation in installations:
            installation.time_command("run", *suites["smoke"])
            installation.time_command("run", "builtin:onnx-node", "--no-measure", "-k", "test_abs")
        samples_s: Samples = defaultdict(lambda: defaultdict(list))
        for _ in range(arguments.rounds):
            measure_round(installations, suites, samples_s)
            installations.reverse()  # so that neither always goes first
    print_table(samples_s, other, current)


if __name__ == "__main__":
    main()
