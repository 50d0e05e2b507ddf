"""Simulated machines for a cluster: network namespaces in a star around the head, with no route out."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.support.command_line import TvmciCommand, is_alive, wait_for_command, wait_until
from tvmci.cluster.client import HeadClient
from tvmci_worker.node.head_connection import HeadConnection
from tvmci_worker.node.settings import decode_node_settings

HEAD_IP = "10.77.0.1"
HEAD_ADDRESS = f"http://{HEAD_IP}:8470"
TOKEN = "a-token-for-tests-only"

_START_HEAD_SCRIPT = """
from tvmci.cluster.nodes import HeadOptions, WorkerOptions, start_head
from tvmci.store.database import Database
from tvmci_worker.node.timeouts import ClusterTimeouts
options = {options!r}
Database(options.database_url).close()
start_head(options, WorkerOptions(name="head"))
"""


class Machine(TvmciCommand):
    """Runs tvmci in its own network namespace, with its own home."""

    def __init__(self, name, directory, ip):
        self.name = name
        self.ip = ip
        self.home = directory / name
        self.home.mkdir()
        # The namespace lasts as long as this process, which prints a line once it is inside.
        self._namespace_owner = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._namespace_owner.stdout.readline()
        self.pid = self._namespace_owner.pid
        self._namespace_path = f"/proc/{self.pid}/ns/net"
        super().__init__(["nsenter", f"--net={self._namespace_path}"], TVMCI_HOME=str(self.home))
        # A network namespace belongs to a thread, so the test's own requests are sent from this one.
        self._network_thread = ThreadPoolExecutor(1, initializer=self._enter_namespace)
        self.run_shell("ip link set lo up")

    def _enter_namespace(self):
        with open(self._namespace_path) as namespace:
            os.setns(namespace, os.CLONE_NEWNET)

    def run_shell(self, command):
        return subprocess.check_output([*self.prefix, "sh", "-ec", command], text=True)

    def fetch_url(self, url):
        """Send a GET request without a token from this machine."""
        return self._network_thread.submit(httpx.get, url, trust_env=False, timeout=60).result()

    def list_workers(self, address=HEAD_ADDRESS, token=TOKEN):
        """Return the `WorkerStatus` of each worker by name. This is cheap enough for polling."""

        def ask_head():
            with HeadClient(HeadConnection(address, token)) as client:
                return {worker.name: worker for worker in client.list_workers()}

        return self._network_thread.submit(ask_head).result()

    def read_node_settings(self, node_name):
        return decode_node_settings((self.home / f"cluster/{node_name}.node").read_text())

    def list_processes(self):
        """Return the live processes in this namespace, which only the tests can have started."""
        namespace = os.readlink(self._namespace_path)
        processes = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                is_inside = os.readlink(f"/proc/{process.pid}/ns/net") == namespace
                if is_inside and process.pid != self.pid and is_alive(process):
                    processes.append(process)
        return processes

    def find_processes(self, text):
        """Return the processes whose command line contains `text`."""
        matches = []
        for process in self.list_processes():
            with contextlib.suppress(psutil.Error):
                if text in " ".join(process.cmdline()):
                    matches.append(process)
        return matches

    def power_off(self):
        """Kill every process at once: all are stopped first, so that none reacts to another's death."""

        def kill_all_processes():
            for signal_number in signal.SIGSTOP, signal.SIGKILL:
                for process in self.list_processes():
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(signal_number)
            return not self.list_processes()

        wait_until(kill_all_processes)

    def count_unroutable_packets(self):
        """Return how often a process here has tried to reach an address outside the star."""
        header, values = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()[:2]
        ip_counters = dict(zip(header.split(), values.split(), strict=True))
        return int(ip_counters["OutNoRoutes"])

    def connect_uplink(self):
        self.run_shell(f"ip link set uplink up; ip route replace {HEAD_IP} dev uplink")

    def disconnect_uplink(self):
        self.run_shell("ip link set uplink down")

    def start_joining(self, *flags, **env):
        return self.start_process("cluster", "join", HEAD_ADDRESS, "--name", self.name, *flags, **env)

    def join_cluster(self, *flags, **env):
        wait_for_success(self.start_joining(*flags, **env))

    def stop_nodes(self):
        wait_for_success(self.start_process("cluster", "stop"))

    def close(self):
        self.power_off()
        if list(self.home.glob("cluster/*.node")):
            self.stop_nodes()  # removes their runtime directories
        self.kill_processes()
        self._network_thread.shutdown()
        self._namespace_owner.communicate()


class Network(contextlib.ExitStack):
    """A head machine, and the machines that are linked to it."""

    def __init__(self, directory):
        super().__init__()
        self._directory = directory
        self._host_numbers = itertools.count(2)
        self.head = Machine("head", directory, HEAD_IP)
        self.callback(self.head.close)
        self.head.run_shell(f"ip address add {HEAD_IP}/32 dev lo")

    def add_machine(self, name):
        """Return a machine whose environment names the cluster and its token."""
        number = next(self._host_numbers)
        machine = Machine(name, self._directory, f"10.77.0.{number}")
        self.callback(machine.close)
        self.head.run_shell(f"""
            ip link add to{number} type veth peer name uplink netns {machine.pid}
            ip link set to{number} up
            ip route add {machine.ip} dev to{number} src {HEAD_IP}
        """)
        machine.run_shell(f"ip address add {machine.ip}/32 dev uplink")
        machine.connect_uplink()
        machine.env.update(TVMCI_TOKEN=TOKEN, TVMCI_CLUSTER=HEAD_ADDRESS)
        return machine

    def start_head(self, *flags):
        """Start the head as a user does, with production timeouts."""
        arguments = ["cluster", "start", "--listen", HEAD_IP, "--name", "head", *flags]
        wait_for_success(self.head.start_process(*arguments, TVMCI_TOKEN=TOKEN))

    def start_head_with_options(self, options):
        """Start the head with `HeadOptions`, which can hold timeouts that no flag sets."""
        env = os.environ | self.head.env
        env["TVMCI_TOKEN"] = TOKEN
        script = _START_HEAD_SCRIPT.format(options=options)
        subprocess.run([*self.head.prefix, sys.executable, "-c", script], env=env, check=True)


def wait_for_success(process):
    result = wait_for_command(process)
    assert result.exit_code == 0, result.stderr
    return result


def join_in_parallel(machines, *flags):
    for process in [machine.start_joining(*flags) for machine in machines]:
        wait_for_success(process)


def list_task_descriptions(worker):
    """Return what the `WorkerStatus` `worker` is running, such as `execute mlp`."""
    return [task.description for task in worker.details.tasks] if worker.details else []
