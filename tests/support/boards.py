"""TVM's real RPC tracker and servers, on loopback."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

import psutil

from tests.support.command_line import wait_until
from tvmci_worker.host.trackers import UnreachableError, list_servers

_TRACKER_SOURCE = """
import sys, tvm.rpc.tracker
port = int(sys.argv[1])
tvm.rpc.tracker.PopenTrackerServerState("127.0.0.1", port, port + 1, True).thread.join()
"""
_SERVER_SOURCE = """
import multiprocessing, os, sys, time, tvm.rpc
multiprocessing.set_start_method("fork")  # so that each session has on_board
@tvm.register_global_func("on_board")
def on_board(x):
    exec(open(os.environ["ON_BOARD"]).read())
    return x
tracker_port, port, key = sys.argv[1:]
tracker = ("127.0.0.1", int(tracker_port)) if tracker_port else None
tvm.rpc.server.PopenRPCServerState("127.0.0.1", int(port), 65535, tracker_addr=tracker, key=key, silent=True).thread.join()
"""
# TVM's server in C++ outlives a session that crashes. This makes the one in Python do so.
_CRASH_SURVIVAL_SOURCE = """
import contextlib, os, tvm.rpc
def serve_session(sock, *args, serve=tvm.rpc.server._serving):
    with contextlib.suppress(RuntimeError), sock:
        os.chdir("/")
        serve(sock, *args)
tvm.rpc.server._serving = serve_session
"""


@dataclass(frozen=True)
class BoardServer:
    process: subprocess.Popen
    port: int


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def kill_server(process):
    """Kill a tracker's or a server's process, with its sessions."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class BoardFarm(contextlib.ExitStack):
    """A tracker, and the servers added to it. Leaving the context kills them.

    A server runs the code in the file `hook_path` when a workload calls the function `on_board`.
    """

    def __init__(self, directory):
        super().__init__()
        self._directory = directory
        self._tracker_port = find_free_port()
        self.tracker_address = f"127.0.0.1:{self._tracker_port}"
        self.hook_path = directory / "on_board"
        self.hook_path.touch()
        self._start_python(_TRACKER_SOURCE, self._tracker_port)

    def add_boards(self, key, count=1, *, survives_crashes=False, is_tracked=True):
        """Start `count` servers under `key`, and return them once they accept sessions."""
        wait_until(lambda: self._count_servers(key) is not None)
        source = _CRASH_SURVIVAL_SOURCE + _SERVER_SOURCE if survives_crashes else _SERVER_SOURCE
        tracker_port = self._tracker_port if is_tracked else ""
        servers = []
        for _ in range(count):
            port = find_free_port()
            servers.append(BoardServer(self._start_python(source, tracker_port, port, key), port))
        if is_tracked:
            wait_until(lambda: self._count_servers(key) == count)
        else:
            wait_until(lambda: all(_is_listening(server.port) for server in servers))
        return servers

    def _start_python(self, source, *arguments):
        env = {"TVM_USE_RUNTIME_LIB": "1", "ON_BOARD": str(self.hook_path), "TMPDIR": str(self._directory)}
        process = subprocess.Popen(
            [sys.executable, "-c", source, *map(str, arguments)],
            env=os.environ | env,
            cwd=self._directory,
            start_new_session=True,
        )
        self.callback(kill_server, process)
        return process

    def _count_servers(self, key):
        """Return None while the tracker is still starting."""
        try:
            servers_by_key = asyncio.run(list_servers(self.tracker_address))
        except UnreachableError:
            return None
        return len(servers_by_key.get(key, ()))


def _is_listening(port):
    return any(
        connection.status == "LISTEN" and connection.laddr.port == port
        for connection in psutil.net_connections()
    )
