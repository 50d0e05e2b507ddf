"""A head without a worker, two workers and a client, on four machines. Each test injects one fault.

The tests share the cluster, and `FaultCluster.repair_faults` restores it before each.
"""

import contextlib
import errno
import json
import os
import re
import subprocess

import psutil
import psycopg
import pytest

from tests.support.command_line import is_alive, wait_for_command, wait_until
from tests.support.postgres import find_binaries, run_private_server
from tests.support.samples import save_model, write_file, write_script
from tests.system.cluster.machines import HEAD_IP, join_in_parallel, wait_for_success
from tvmci.cluster.nodes import HeadOptions
from tvmci.cluster.processes import DRIVER_MODULE
from tvmci_worker.node.head_connection import HeadUnreachableError
from tvmci_worker.node.timeouts import ClusterTimeouts
from tvmci_worker.node.worker_status import WorkerState

JOB_COUNT = 6
SINGLE_SLOT_FLAGS = ("-j", 1)
TIMEOUTS = ClusterTimeouts(
    heartbeat_interval_s=0.5,
    heartbeat_timeout_s=8,
    status_timeout_s=2,
    ray_reconnect_timeout_s=8,
    restart_interval_s=0.2,
    process_stop_timeout_s=1,
    min_quarantine_s=900,  # outlasts any test, so that no test has to catch a quarantine in time
)


class FaultCluster:
    """Worker b's home is on a small file system, so that a test can fill it."""

    def __init__(self, network, postgres_server):
        self.network = network
        self.postgres_server = postgres_server
        self.database_url = postgres_server.create_database()
        self.head = network.head
        self.worker_a = network.add_machine("a")
        self.worker_b = network.add_machine("b")
        self.workers = [self.worker_a, self.worker_b]
        self.client = network.add_machine("client")

    def start_head(self):
        options = HeadOptions(
            database_url=self.database_url,
            listen=HEAD_IP,
            isolation="process",
            is_worker=False,
            worker_wait_timeout_s=5,
            timeouts=TIMEOUTS,
        )
        self.network.start_head_with_options(options)

    def get_worker_state(self, machine):
        with contextlib.suppress(HeadUnreachableError):
            if status := self.head.list_workers().get(machine.name):
                return status.state
        return WorkerState.GONE

    def wait_until_idle(self, machine):
        wait_until(lambda: self.get_worker_state(machine) is WorkerState.IDLE)

    def repair_faults(self):
        """Bring the cluster to a running head and two idle workers, from whatever state a test left."""
        self.client.kill_processes()
        if not self.head.list_processes():
            self.start_head()
        for worker in self.workers:
            worker.connect_uplink()
            if self.get_worker_state(worker) is WorkerState.QUARANTINED:
                worker.stop_nodes()
        join_in_parallel(
            [worker for worker in self.workers if not worker.list_processes()], *SINGLE_SLOT_FLAGS
        )
        for worker in self.workers:
            self.wait_until_idle(worker)

    def query_value(self, sql, *parameters):
        with psycopg.connect(self.database_url) as connection:
            [value] = connection.execute(sql, parameters).fetchone()
        return value


@pytest.fixture(scope="module")
def shared_cluster(shared_network, postgres_server):
    # A server of its own, since a test stops it. Asking for `postgres_server` checks that it is installed.
    with run_private_server(find_binaries()) as server:
        cluster = FaultCluster(shared_network, server)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64M", "tvmci", cluster.worker_b.home], check=True)
        yield cluster
        cluster.worker_b.power_off()
        cluster.worker_b.stop_nodes()
        subprocess.run(["umount", "--lazy", cluster.worker_b.home], check=True)


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.repair_faults()
    yield shared_cluster
    # Worker a is not checked: while it is disconnected, even the head is unroutable.
    for machine in shared_cluster.head, shared_cluster.worker_b, shared_cluster.client:
        assert machine.count_unroutable_packets() == 0, machine.name


class Gate:
    """Blocks the processes that run `wait_code`, until it is opened."""

    def __init__(self, directory):
        self._pid_directory = directory / "pids"
        self._pid_directory.mkdir()
        self._open_path = directory / "gate-is-open"
        self.wait_code = (
            f"open('{self._pid_directory}/%d' % os.getpid(), 'w').close()\n"
            f"while not os.path.exists('{self._open_path}'): time.sleep(0.05)"
        )

    def open(self):
        self._open_path.touch()

    def list_arrived_pids(self):
        return [int(path.name) for path in self._pid_directory.iterdir()]

    def wait_for_process(self, machine):
        """Return a process on `machine` that has reached the gate."""

        def find_process():
            arrived_pids = self.list_arrived_pids()
            return next(
                (process for process in machine.list_processes() if process.pid in arrived_pids), None
            )

        return wait_until(find_process)


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


class BlockedRun:
    """A run whose jobs block at `gate`, inside their compiled code. Each worker has one such job."""

    def __init__(self, cluster, gate):
        self._cluster = cluster
        self.gate = gate
        for number in range(JOB_COUNT):
            write_script(f"blocked/w{number}.py", f"# {number}", when_run=gate.wait_code)
        self.client = cluster.client.start_process("run", "blocked", "--no-measure", "--json", "-")
        first_line = self.client.stderr.readline()
        match = re.match(r"Run (\d+):", first_line)
        assert match, first_line
        self.id = int(match[1])
        _, driver_pid, *_ = json.loads(cluster.query_value("SELECT driver FROM runs WHERE id = %s", self.id))
        self.driver = psutil.Process(driver_pid)
        self.job_processes = {worker.name: gate.wait_for_process(worker) for worker in cluster.workers}

    def finish_run(self):
        """Open the gate, and return the client's result once it has shown that no job was lost."""
        self.gate.open()
        return self._check_completion(wait_for_command(self.client))

    def resume_run(self):
        """Like `finish_run`, for a run whose client has ended."""
        self.gate.open()
        return self._check_completion(self._cluster.client("resume", self.id, "--json", "-"))

    def _check_completion(self, result):
        """Assert that every job has exactly one result, and that no job's process or driver is left."""
        assert result.exit_code == 0, result.stderr
        assert list(result.statuses.values()) == ["pass"] * JOB_COUNT
        assert (
            self._cluster.query_value("SELECT count(*) FROM results WHERE run_id = %s", self.id) == JOB_COUNT
        )
        wait_until(lambda: not any(map(is_pid_alive, self.gate.list_arrived_pids())))
        wait_until(lambda: not is_alive(self.driver))
        return result


def is_pid_alive(pid):
    try:
        return is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def run(cluster, gate):
    return BlockedRun(cluster, gate)


def test_a_run_survives_a_dead_worker_and_uses_one_that_joins(cluster, run):
    cluster.worker_a.power_off()
    new_worker = cluster.network.add_machine("new")
    try:
        new_worker.join_cluster(*SINGLE_SLOT_FLAGS)
        run.gate.wait_for_process(new_worker)
        result = run.finish_run()
    finally:
        new_worker.stop_nodes()
    assert max(job["attempts"] for job in result.results) == 2

    dead_node = cluster.worker_a.read_node_settings("a")
    cluster.worker_a.join_cluster(*SINGLE_SLOT_FLAGS)  # cleans up the dead node, and takes its name
    assert not dead_node.runtime_directory.exists()


def test_a_killed_sandbox_is_retried_elsewhere_but_a_crash_of_tvm_is_not(cluster, run):
    run.job_processes["a"].parent().kill()
    retried_jobs = [job for job in run.finish_run().results if job["attempts"] > 1]
    assert [job["worker"] for job in retried_jobs] == ["b"]

    crashed_job = cluster.client.run(write_script("crash.py", when_run="os.abort()"))["crash"]
    assert crashed_job["status"] == "crash"
    assert crashed_job["attempts"] == 1


def test_pytest_jobs_use_both_workers_and_survive_a_killed_session(cluster, gate):
    write_file(".env", "not to be sent")
    wait_code = gate.wait_code.replace("\n", "\n            ")
    write_file(
        "test_it.py",
        f"""
        import os, time, pytest
        @pytest.mark.parametrize("number", range(12))
        def test_blocked(number):
            assert not os.path.exists(".env")
            {wait_code}
        """,
    )
    client = cluster.client.start_process("test", "--json=-")
    test_process = gate.wait_for_process(cluster.worker_a)
    gate.wait_for_process(cluster.worker_b)
    test_process.parent().parent().kill()
    wait_until(lambda: not is_alive(test_process))
    gate.open()

    result = wait_for_success(client)
    assert result.json["counts"] == {"pass": 12}
    assert sum(job["attempts"] for job in result.results) == 13


def test_a_disconnected_worker_cancels_its_tasks_and_is_used_again_when_it_returns(cluster, run):
    cluster.worker_a.disconnect_uplink()
    wait_until(lambda: not is_alive(run.job_processes["a"]))
    assert cluster.get_worker_state(cluster.worker_a) is WorkerState.GONE

    cluster.worker_a.connect_uplink()
    cluster.wait_until_idle(cluster.worker_a)
    cluster.worker_b.stop_nodes()  # so that only worker a can finish the run
    assert "The worker a has stopped answering" in run.finish_run().stderr


def test_results_are_spooled_while_the_database_is_down(cluster, run):
    def count_spooled_results():
        return sum(path.read_text().count('"finished_at"') for path in cluster.head.home.glob("spool/*"))

    cluster.postgres_server.stop()
    try:
        run.gate.open()
        wait_until(lambda: count_spooled_results() == JOB_COUNT)
        assert cluster.client("runs").exit_code == 3
    finally:
        cluster.postgres_server.start()
    assert "The database is back" in run.finish_run().stderr
    assert not list(cluster.head.home.glob("spool/*"))


def test_the_run_of_a_killed_driver_can_be_resumed(cluster, run):
    for driver in cluster.head.find_processes(f"-m {DRIVER_MODULE}"):  # the standby driver too
        driver.kill()
    result = wait_for_command(run.client)
    assert result.exit_code == 3
    assert f"tvmci resume {run.id}" in result.stderr
    run.resume_run()


def test_the_run_of_a_killed_head_can_be_resumed_after_a_restart(cluster, run):
    cluster.head.power_off()
    cluster.start_head()
    result = wait_for_command(run.client)
    assert result.exit_code == 3
    # Which advice the client gives depends on whether the head returned before it gave up.
    assert re.search(rf"tvmci (resume {run.id}|show {run.id} --wait)", result.stderr)

    wait_until(lambda: not any(map(is_alive, run.job_processes.values())))
    run.resume_run()


@contextlib.contextmanager
def fill_file_system(directory):
    filler_path = directory / "filler"
    try:
        with open(filler_path, "wb", buffering=0) as file, pytest.raises(OSError) as caught:
            while True:
                file.write(os.urandom(1 << 16))
        assert caught.value.errno == errno.ENOSPC
        yield
    finally:
        filler_path.unlink()


def test_a_worker_with_a_full_disk_is_quarantined_and_loses_no_job(cluster, run):
    with fill_file_system(cluster.worker_b.home):
        run.finish_run()
        # A quarantine takes failures in four workloads, and a run may give worker b fewer than that.
        for batch in range(5):
            for size in range(12 * batch + 1, 12 * batch + 13):
                save_model(
                    f"batch{batch}/m{size}.onnx", f"(float[{size}] x) => (float[{size}] y) {{ y = Neg(x) }}"
                )
            result = cluster.client.run(f"batch{batch}")
            assert result.exit_code == 0, result.stderr
            assert {job["worker"] for job in result.results} == {"a"}
            if cluster.get_worker_state(cluster.worker_b) is WorkerState.QUARANTINED:
                break
        status_text = wait_until(
            lambda: re.search("b is set aside.*", cluster.client("cluster", "status").stdout), 30
        )
    assert "No space left on device" in status_text[0]


def test_jobs_are_unschedulable_once_all_their_workers_have_left(cluster, run):
    for process in [worker.start_process("cluster", "stop") for worker in cluster.workers]:
        wait_for_success(process)
    wait_until(lambda: not any(worker.list_processes() for worker in cluster.workers))
    result = wait_for_command(run.client)
    assert result.exit_code == 3
    assert {job["status"] for job in result.results} == {"unschedulable"}
    assert "no matching worker is left: on a, b" in result.results[0]["message"]

    join_in_parallel(cluster.workers, *SINGLE_SLOT_FLAGS)
    run.resume_run()
