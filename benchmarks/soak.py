"""Many local jobs, while forks, sandboxes and drivers are killed: nothing may be lost, doubled or leaked.

Usage: python benchmarks/soak.py [JOBS]
"""

import contextlib
import json
import os
import random
import signal
import sqlite3
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import onnx
import psutil
from timing import TVMCI_EXECUTABLE, enter_temporary_directory


class Role(StrEnum):
    DRIVER = "driver"
    SANDBOX = "sandbox"
    FORK = "fork"  # the child of a sandbox that runs one task


class Gauge(NamedTuple):
    """One quantity of one process."""

    role: Role
    unit: str
    pid: int


class PlannedKill(NamedTuple):
    result_count: int  # it is due once there are more results than this
    role: Role


class Growth(NamedTuple):
    """The medians of a gauge over the second and the last fifth of its process's life."""

    increase: float
    early: float
    late: float


OPERATORS = ("Neg", "Abs", "Relu", "Sigmoid")
MAX_KILL_COUNTS = {Role.FORK: 200, Role.SANDBOX: 8, Role.DRIVER: 3}
MIN_JOBS_PER_KILL = 50  # each poll kills one process at most
# By unit. Each is above what a running task adds, and far below a leak in every job.
MAX_GROWTH = {"MB": 15, "descriptors": 8, "processes": 3, "temporary files": 12}
MIN_SAMPLE_COUNT = 30
POLL_INTERVAL_S = 0.1


def write_suite(job_count: int) -> None:
    for operator in OPERATORS:
        graph = f"(float[4] x) => (float[4] y) {{ y = {operator}(x) }}"
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> g {graph}')
        onnx.save(model, f"{operator}.onnx")
    with open("tvmci.toml", "w") as suite:
        for number in range(job_count):
            suite.write(
                f'[[workloads]]\npath = "{OPERATORS[number % len(OPERATORS)]}.onnx"\nname = "j{number}"\n'
            )


def query_rows(sql: str) -> list[tuple]:
    """Return no rows until the driver has created the tables."""
    try:
        with contextlib.closing(sqlite3.connect("file:home/tvmci.db?mode=ro", uri=True)) as database:
            return database.execute(sql).fetchall()
    except sqlite3.OperationalError:
        return []


def count_temporary_files() -> int:
    """The cache's own files count too, since all jobs share a few builds."""
    return sum(
        len(directory_names) + len(file_names)
        for root in ("tmp", "leases", "home/cache", "home/spool")
        for _, directory_names, file_names in os.walk(root)
    )


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Soak:
    """Runs the suite to its end, resuming after each killed driver, and samples its processes meanwhile."""

    def __init__(self, job_count: int) -> None:
        self.kill_counts = Counter[Role]()
        self.samples: dict[Gauge, list[float]] = defaultdict(list)
        self._job_count = job_count
        self._rng = random.Random(0)
        self._planned_kills = self._plan_kills()
        self._stored_results: set[tuple] = set()  # those that earlier drivers left
        self._seen_processes: set[psutil.Process] = set()

    def run(self) -> None:
        arguments = ["run", "--no-measure"]
        while True:
            driver = psutil.Popen([TVMCI_EXECUTABLE, *arguments], stdout=subprocess.DEVNULL)
            while driver.poll() is None:
                time.sleep(POLL_INTERVAL_S)
                with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                    self._poll_driver(driver)
            stored_results = set(
                query_rows("SELECT job, status, finished_at FROM results WHERE status != 'lost'")
            )
            assert self._stored_results <= stored_results, "a result was lost or replaced"
            self._stored_results = stored_results
            if driver.returncode != -signal.SIGKILL:
                break
            arguments = ["resume"]
        assert driver.returncode in (0, 1), f"the driver exited with {driver.returncode}"
        survivors = list(filter(is_alive, self._seen_processes))
        assert not survivors, f"still alive: {survivors}"

    def _plan_kills(self) -> list[PlannedKill]:
        """The first kill comes after the tasks that all jobs share have been cached."""
        kills = []
        for role, max_count in MAX_KILL_COUNTS.items():
            for _ in range(min(max_count, self._job_count // MIN_JOBS_PER_KILL)):
                result_count = self._rng.randrange(self._job_count // 20, self._job_count * 19 // 20)
                kills.append(PlannedKill(result_count, role))
        return sorted(kills)

    def _poll_driver(self, driver: psutil.Popen) -> None:
        result_count = sum(count for (count,) in query_rows("SELECT count(*) FROM results"))
        descendants = driver.children(recursive=True)
        self._seen_processes = {*filter(is_alive, self._seen_processes), *descendants}
        if result_count <= len(self._stored_results):  # this driver is still starting
            return
        if result_count < self._job_count:
            self._take_samples(driver, len(descendants))
        if self._planned_kills and self._planned_kills[0].result_count < result_count:
            self._kill_process(driver)

    def _take_samples(self, driver: psutil.Process, descendant_count: int) -> None:
        self.samples[Gauge(Role.DRIVER, "processes", driver.pid)].append(descendant_count)
        self.samples[Gauge(Role.DRIVER, "temporary files", driver.pid)].append(count_temporary_files())
        self._sample_process(Role.DRIVER, driver)
        for sandbox in driver.children():
            # A sandbox grows while it imports TVM, so it counts from its first fork on.
            if Gauge(Role.SANDBOX, "MB", sandbox.pid) in self.samples or sandbox.children():
                self._sample_process(Role.SANDBOX, sandbox)

    def _sample_process(self, role: Role, process: psutil.Process) -> None:
        self.samples[Gauge(role, "MB", process.pid)].append(process.memory_info().rss / 1e6)
        # Only root may list a sandbox's descriptors. From Linux 6.2 on, the directory's size is their number.
        descriptor_count = os.stat(f"/proc/{process.pid}/fd").st_size or process.num_fds()
        self.samples[Gauge(role, "descriptors", process.pid)].append(descriptor_count)

    def _kill_process(self, driver: psutil.Popen) -> None:
        """Carry out the next planned kill, unless no process has its role at the moment."""
        role = self._planned_kills[0].role
        sandboxes = driver.children()
        candidates = {
            Role.DRIVER: [driver],
            Role.SANDBOX: sandboxes,
            Role.FORK: [fork for sandbox in sandboxes for fork in sandbox.children()],
        }[role]
        if not candidates:
            return
        self._rng.choice(candidates).kill()
        self._planned_kills.pop(0)
        self.kill_counts[role] += 1
        if role is Role.DRIVER:
            driver.wait()


def check_results(job_count: int, kill_counts: Counter[Role]) -> None:
    subprocess.run([TVMCI_EXECUTABLE, "show", "--json", "r.json"], stdout=subprocess.DEVNULL)
    results = json.loads(Path("r.json").read_text())["results"]
    outcome_counts = Counter((result["status"], result["signal"]) for result in results)
    retry_count = sum(result["attempts"] - 1 for result in results)
    print(f"results: {dict(outcome_counts)}; {retry_count} further attempts")
    assert sorted(result["workload"] for result in results) == sorted(
        f"j{number}" for number in range(job_count)
    )
    assert set(outcome_counts) <= {("pass", None), ("crash", "SIGKILL")}
    assert outcome_counts["crash", "SIGKILL"] <= kill_counts[Role.FORK]
    assert retry_count <= kill_counts[Role.SANDBOX]


def compute_growth(values: list[float]) -> Growth:
    fifth = len(values) // 5
    early = statistics.median(values[fifth : 2 * fifth])
    late = statistics.median(values[-fifth:])
    return Growth(late - early, early, late)


def check_growth(samples: dict[Gauge, list[float]]) -> None:
    """Print and check the process that grew most, for each role and unit."""
    growths_by_quantity = defaultdict(list)
    for gauge, values in samples.items():
        if len(values) >= MIN_SAMPLE_COUNT:
            growths_by_quantity[gauge.role, gauge.unit].append(compute_growth(values))
    assert growths_by_quantity, "too few jobs to see any growth"
    for (role, unit), growths in sorted(growths_by_quantity.items()):
        worst = max(growths)
        print(
            f"{role:<8}{unit:<16}{worst.early:7.1f} early {worst.late:7.1f} late "
            f"(the worst of {len(growths)})"
        )
    for (role, unit), growths in growths_by_quantity.items():
        assert max(growths).increase <= MAX_GROWTH[unit], f"a {role} leaks {unit}"


def check_no_temporary_files() -> None:
    patterns = ("tmp/*", "home/cache/scratch/*", "home/cache/blobs/.*", "home/spool/*")
    leftover_paths = [path for pattern in patterns for path in Path().glob(pattern)]
    assert not leftover_paths, f"left behind: {leftover_paths}"


def main(job_count: int) -> None:
    write_suite(job_count)
    soak = Soak(job_count)
    started_s = time.perf_counter()
    soak.run()
    kill_counts = {role.value: count for role, count in soak.kill_counts.items()}
    print(f"{job_count:,} jobs in {time.perf_counter() - started_s:.0f} s; killed: {kill_counts}")
    check_results(job_count, soak.kill_counts)
    check_growth(soak.samples)
    check_no_temporary_files()
    print("no process or temporary file is left")


if __name__ == "__main__":
    with enter_temporary_directory() as directory:
        os.mkdir("tmp")
        os.environ.update(TVMCI_LEASES=f"{directory}/leases", TMPDIR=f"{directory}/tmp")
        for name in "TVMCI_DB", "TVMCI_CLUSTER":
            os.environ.pop(name, None)
        main(int(sys.argv[1]) if sys.argv[1:] else 50_000)
