"""Finds and stops the processes of a node.

Ray's processes leave their parent's process group and outlive it, so their environment identifies them.
"""

import contextlib
import signal
import time
from collections.abc import Sequence

import psutil

from tvmci_worker.node.ray_node import RAY_DIRECTORY_VARIABLE
from tvmci_worker.node.settings import SETTINGS_VARIABLE, NodeSettings, decode_node_settings

DRIVER_MODULE = "tvmci.cluster.driver_job"

# The second is the driver of a node that an earlier release started.
_DRIVER_MODULES = frozenset((DRIVER_MODULE, "orchestrator.cluster.ray_job"))
_POLL_INTERVAL_S = 0.02


def stop_supervisor(node: NodeSettings) -> None:
    """Ask the node's supervisor to stop the node, and wait until it has exited."""
    supervisors = [process for process in _list_processes() if _is_supervisor(process, node)]
    _signal_and_wait(supervisors, signal.SIGTERM, node.timeouts.node_stop_timeout_s)


def stop_supervised_processes(node: NodeSettings) -> None:
    """Stop Ray, the head's service and all that they started. Sandboxes exit with their host."""
    timeouts = node.timeouts
    # Drivers go first, so that they can still store their results.
    drivers = [process for process in _list_supervised_processes(node) if _is_driver(process)]
    _signal_and_wait(drivers, signal.SIGTERM, timeouts.driver_stop_timeout_s)
    _signal_and_wait(_list_supervised_processes(node), signal.SIGTERM, timeouts.process_stop_timeout_s)
    while survivors := _list_supervised_processes(node):
        _signal_and_wait(survivors, signal.SIGKILL, timeouts.process_stop_timeout_s)


def _list_processes() -> list[psutil.Process]:
    return list(psutil.process_iter(["environ", "cmdline"]))


def _get_environment(process: psutil.Process) -> dict[str, str]:
    """Return an empty dict for a zombie, or another user's process."""
    return process.info["environ"] or {}


def _list_supervised_processes(node: NodeSettings) -> list[psutil.Process]:
    directory = str(node.runtime_directory)
    return [
        process
        for process in _list_processes()
        if _get_environment(process).get(RAY_DIRECTORY_VARIABLE) == directory
    ]


def _is_supervisor(process: psutil.Process, node: NodeSettings) -> bool:
    """Of the processes with the node's settings, only the supervisor lacks Ray's environment."""
    environment = _get_environment(process)
    if SETTINGS_VARIABLE not in environment or RAY_DIRECTORY_VARIABLE in environment:
        return False
    try:
        return decode_node_settings(environment[SETTINGS_VARIABLE]) == node
    except ValueError, KeyError, TypeError:  # an unrelated program's variable of that name
        return False


def _is_driver(process: psutil.Process) -> bool:
    return not _DRIVER_MODULES.isdisjoint(process.info["cmdline"] or ())


def _signal_and_wait(processes: Sequence[psutil.Process], signal_number: int, timeout_s: float) -> None:
    """Wait up to `timeout_s` until each process is gone, or is a zombie that its parent has yet to reap."""
    deadline_s = time.monotonic() + timeout_s
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal_number)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline_s:
                time.sleep(_POLL_INTERVAL_S)
