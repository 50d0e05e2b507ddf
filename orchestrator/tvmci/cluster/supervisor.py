"""The background process that keeps one node running. Its output is the node's log.

It restarts Ray and the head's service when they exit. A worker joins again whenever its head is reachable.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from typing import NoReturn

from tvmci.cluster.admission import request_admission
from tvmci.cluster.processes import stop_supervised_processes
from tvmci.cluster.records import get_joined_marker_path
from tvmci_worker.node.head_connection import HeadConnection
from tvmci_worker.node.ray_node import build_ray_command, get_ray_session_directory, prepare_ray_environment
from tvmci_worker.node.settings import NodeSettings, initialize_node_process
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

_SERVICE_COMMAND = [sys.executable, "-P", "-m", "tvmci.cluster.service"]
_POLL_INTERVAL_S = 0.5


class Supervisor:
    def __init__(self, node: NodeSettings) -> None:
        self._node = node
        self._env = prepare_ray_environment(node)

    def run(self) -> NoReturn:
        while True:
            if self._node.is_head:
                self._run_head()
            else:
                self._run_worker()
            stop_supervised_processes(self._node)
            shutil.rmtree(get_ray_session_directory(self._node), ignore_errors=True)
            self._pause_before_restart()

    def _run_head(self) -> None:
        """Run Ray until it exits, and restart the service whenever that exits first."""
        ray = self._start_process(build_ray_command(self._node, self._node.ray_address))
        if get_joined_marker_path().exists():
            self._node.restart_marker_path.touch()
        while ray.poll() is None:
            service = self._start_process(_SERVICE_COMMAND)
            while service.poll() is None and ray.poll() is None:
                time.sleep(_POLL_INTERVAL_S)
            self._pause_before_restart()

    def _run_worker(self) -> None:
        """Run Ray until it exits, as it does when it loses the head."""
        self._start_process(build_ray_command(self._node, self._wait_for_admission())).wait()

    def _wait_for_admission(self) -> str:
        """Ask to join until the head agrees, and return the address of its Ray."""
        head = HeadConnection(self._node.head_address, self._node.token_path.read_text())
        logged_error = ""
        while True:
            try:
                return request_admission(head).ray_address
            except (InfrastructureError, UsageError) as error:
                if str(error) != logged_error:
                    logged_error = str(error)
                    print(f"tvmci: waiting for the head: {error}", flush=True)
            time.sleep(self._node.timeouts.restart_interval_s)

    def _start_process(self, command: list[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(command, env=self._env, cwd=self._node.runtime_directory)

    def _pause_before_restart(self) -> None:
        print(f"tvmci: starting again, at {time.ctime()}", flush=True)
        # A command that is waiting for the node to become ready gives up when it sees the marker.
        with contextlib.suppress(OSError):  # a full disk must not end the supervisor
            self._node.failure_marker_path.touch()
        time.sleep(self._node.timeouts.restart_interval_s)


def main() -> None:
    node = initialize_node_process()
    os.chdir(node.runtime_directory)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        # systemd-tmpfiles does not clean a locked directory. The descriptor stays open until the exit.
        fcntl.flock(os.open(node.runtime_directory, os.O_RDONLY), fcntl.LOCK_SH)
        Supervisor(node).run()
    finally:
        stop_supervised_processes(node)


if __name__ == "__main__":
    main()
