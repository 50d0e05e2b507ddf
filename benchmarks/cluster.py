"""A cluster on this machine, with PostgreSQL: beside local mode, behind a large run, and with empty jobs.

Usage: unshare --net sh -c 'ip link set lo up && python benchmarks/cluster.py [suite|shared|empty]...'
$JOBS sets the number of empty jobs.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import onnx
import psutil
import psycopg
from timing import (
    REPOSITORY_ROOT,
    TVMCI_EXECUTABLE,
    enter_temporary_directory,
    run_sections,
    start_silently,
    time_commands,
    time_in_alternation,
)

sys.path.append(str(REPOSITORY_ROOT))
from tests.support.postgres import find_binaries, run_private_server

EMPTY_TASKS_DIRECTORY = Path(__file__).absolute().with_name("empty_tasks")
CLUSTER_FLAGS = ("--cluster", "localhost")
NODE_SUITE_COMMAND = (TVMCI_EXECUTABLE, "run", "builtin:onnx-node", "--no-measure")
EMPTY_JOB_COUNT = int(os.environ.get("JOBS", 100_000))
CACHE_STATES = ("nothing cached", "second run")
POLL_INTERVAL_S = 0.2


@dataclass(frozen=True)
class RunTimes:
    planned_at: datetime
    first_result_at: datetime
    last_result_at: datetime


@dataclass(frozen=True)
class ProcessUsage:
    cpu_s: float
    peak_bytes: int


@contextlib.contextmanager
def run_cluster(**env: str) -> Iterator[None]:
    """Start a head that is its own worker, with the extra environment `env`."""
    command = [TVMCI_EXECUTABLE, "cluster", "start", "--isolation", "process"]
    subprocess.run(command, env=os.environ | env, check=True, stdout=subprocess.DEVNULL)
    try:
        yield
    finally:
        subprocess.run([TVMCI_EXECUTABLE, "cluster", "stop"], check=True, stdout=subprocess.DEVNULL)


def clear_cache() -> None:
    """Remove only the files, since a running head keeps using the directories."""
    for path in [*Path("home/cache/blobs").glob("*"), *Path("home/cache/outcomes").glob("*")]:
        path.unlink()


def query_row(sql: str) -> tuple | None:
    with psycopg.connect(os.environ["TVMCI_DB"]) as connection:
        return connection.execute(sql).fetchone()


def read_last_run_times() -> RunTimes:
    row = query_row(
        "SELECT started_at, min(finished_at), max(finished_at) FROM runs JOIN results ON run_id = id "
        "GROUP BY id ORDER BY id DESC LIMIT 1"
    )
    return RunTimes(*row)


def measure_node_suite() -> None:
    """Time the suite from its stored plan to its last result. Ray is stopped while local mode runs."""
    command_durations_s: dict[str, list[float]] = defaultdict(list)

    def generate_durations(mode: str) -> Iterator[float]:
        """Yield a duration for each of `CACHE_STATES` in turn, without end."""
        is_cluster = mode == "cluster"
        command = [*NODE_SUITE_COMMAND, *CLUSTER_FLAGS] if is_cluster else NODE_SUITE_COMMAND
        while True:
            durations_s = []
            with run_cluster() if is_cluster else contextlib.nullcontext():
                clear_cache()
                for cache_state in CACHE_STATES:
                    command_durations_s[f"{mode}, {cache_state}"].append(round(time_commands(command), 1))
                    times = read_last_run_times()
                    durations_s.append((times.last_result_at - times.planned_at).total_seconds())
            yield from durations_s

    time_commands([*NODE_SUITE_COMMAND, "-k", "test_abs"])  # generates the suite
    timers = {}
    for mode in "local", "cluster":
        durations = generate_durations(mode)
        for cache_state in CACHE_STATES:
            timers[f"{mode}, {cache_state}"] = durations.__next__
    medians_s = time_in_alternation(timers, round_count=3)
    for cache_state in CACHE_STATES:
        ratio = medians_s[f"cluster, {cache_state}"] / medians_s[f"local, {cache_state}"]
        print(f"{cache_state}: the cluster takes {ratio:.2f} times as long (goal 1.15)")
    print("whole commands:", dict(command_durations_s))


def measure_shared_cluster() -> None:
    """Time small runs while a large one keeps the worker busy."""
    small_command = [TVMCI_EXECUTABLE, "run", "builtin:smoke", "--no-cache", *CLUSTER_FLAGS]
    large_command = [
        *NODE_SUITE_COMMAND,
        "--no-cache",
        "--pipeline=default",
        "--pipeline=fused",
        *CLUSTER_FLAGS,
    ]
    with run_cluster():
        time_commands(small_command)
        large_run_id = subprocess.check_output(
            [*large_command, "--detach"], text=True, stderr=subprocess.DEVNULL
        )
        for _ in range(5):
            started_at = datetime.now(UTC)
            duration_s = time_commands(small_command)
            first_result_s = (read_last_run_times().first_result_at - started_at).total_seconds()
            print(
                f"a small run's first result after {first_result_s:.1f} s (goal 10), "
                f"its end after {duration_s:.1f} s"
            )
        show_command = [TVMCI_EXECUTABLE, "show", large_run_id.strip(), "--json=-", *CLUSTER_FLAGS]
        large_run = json.loads(subprocess.check_output(show_command, stderr=subprocess.DEVNULL))
        assert large_run["state"] == "running", "the large run ended too early to compete"


def wait_for_driver(client: subprocess.Popen[bytes]) -> psutil.Process:
    while True:
        row = query_row("SELECT driver FROM runs WHERE driver IS NOT NULL")
        if row:
            return psutil.Process(json.loads(row[0])[1])
        assert client.poll() is None, "the client exited before its run began"
        time.sleep(POLL_INTERVAL_S)


def watch_process(process: psutil.Process) -> ProcessUsage:
    """Wait until `process` exits, and return its last observed usage."""
    usage = ProcessUsage(cpu_s=0, peak_bytes=0)
    with contextlib.suppress(OSError, psutil.Error):
        # A zombie has no VmHWM.
        while peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
            cpu_times = process.cpu_times()
            usage = ProcessUsage(cpu_s=cpu_times.user + cpu_times.system, peak_bytes=int(peak[1]) * 1024)
            time.sleep(POLL_INTERVAL_S)
    return usage


def measure_empty_jobs() -> None:
    """Each job has a workload of its own. It sends three tasks in the first run, and one in the second."""
    graph = '<ir_version: 9, opset_import: ["" : 18]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(graph), "m.onnx")
    sizes = list(range(1, EMPTY_JOB_COUNT + 1))
    Path("tvmci.toml").write_text(f'[[workloads]]\npath = "m.onnx"\ndims.n = {sizes}')
    with run_cluster(PYTHONPATH=str(EMPTY_TASKS_DIRECTORY)):
        for title in "three tasks each", "one task each":
            client = start_silently([TVMCI_EXECUTABLE, "run", "--no-measure", *CLUSTER_FLAGS])
            usage = watch_process(wait_for_driver(client))
            assert client.wait() == 0
            times = read_last_run_times()
            rate = EMPTY_JOB_COUNT / (times.last_result_at - times.first_result_at).total_seconds()
            print(f"{EMPTY_JOB_COUNT:,} empty jobs, {title}: {rate:,.0f} a second (goal 1,000)")
            print(
                f"  the driver used {usage.cpu_s / EMPTY_JOB_COUNT * 1e3:.2f} ms for each, "
                f"and {usage.peak_bytes / 1e6:.0f} MB (goal 500)"
            )


if __name__ == "__main__":
    with enter_temporary_directory(), run_private_server(find_binaries()) as server:
        os.environ["TVMCI_DB"] = server.create_database()
        run_sections(
            {"suite": measure_node_suite, "shared": measure_shared_cluster, "empty": measure_empty_jobs}
        )
