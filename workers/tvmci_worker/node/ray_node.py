"""Starts Ray so that it requires the token, contacts no outside address, and opens no unused port.

`python -m tvmci_worker.node.ray_node ARGUMENTS` runs `ray start ARGUMENTS` with the patches that this needs.
"""

import json
import os
import site
import sys
from pathlib import Path
from typing import Any

from tvmci_worker.node.settings import USER_HOME_VARIABLE, NodeSettings

WORKER_LABEL = "tvmci-worker"  # the Ray label whose value is a worker's name
RAY_DIRECTORY_VARIABLE = "RAY_TMPDIR"

_OBJECT_STORE_BYTES = 256 << 20
_RAY_VARIABLES = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise an agent asks the kernel for a route to 8.8.8.8
    "DASHBOARD_METRIC_PORT": "-1",  # the metrics server would not require the token
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # the host leases GPUs itself
    "RAY_JOB_STOP_WAIT_TIME_S": "30",  # lets a stopped driver store its results
    "RAY_memory_monitor_refresh_ms": "0",  # the monitor would kill the actor for a job's memory use
    "RAY_worker_niceness": "0",
    "SPT_NOENV": "1",  # setproctitle must keep /proc/PID/environ, which identifies a node's processes
    "no_grpc_proxy": "*",
    "RAY_max_direct_call_object_size": str(8 << 20),  # keeps batches of calls out of the object store
    # Nothing reads these metrics and events, and collecting them takes CPU time from jobs.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
}


def prepare_ray_environment(settings: NodeSettings) -> dict[str, str]:
    """Set up Ray's private HOME, and return the environment of Ray and of the processes that use it."""
    runtime_directory = str(settings.runtime_directory)
    # Without this file in its HOME, Ray queries the cloud providers' metadata servers.
    Path(runtime_directory, "ray_bootstrap_config.yaml").write_text("{}")

    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # each of Ray's many processes would compile all of Ray
    env.update(_RAY_VARIABLES)
    env["RAY_gcs_rpc_server_reconnect_timeout_s"] = str(settings.timeouts.ray_reconnect_timeout_s)
    env["RAY_AUTH_TOKEN_PATH"] = str(settings.token_path)
    env[RAY_DIRECTORY_VARIABLE] = runtime_directory  # Ray allows 32 bytes at most
    env["TMPDIR"] = os.environ.get("TMPDIR") or runtime_directory
    env["HOME"] = runtime_directory
    env[USER_HOME_VARIABLE] = str(Path.home())
    env["PYTHONUSERBASE"] = site.getuserbase()  # its default is under HOME
    user_no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    env["no_proxy"] = f"{settings.ip},127.0.0.1,{user_no_proxy}"
    return env


def get_ray_session_directory(settings: NodeSettings) -> Path:
    """Return the directory of Ray's sockets and logs."""
    return settings.runtime_directory / "ray"


def build_ray_command(settings: NodeSettings, ray_address: str) -> list[str]:
    """Return the command that runs the node's Ray in the foreground. A worker joins `ray_address`."""
    command = [sys.executable, "-P", "-m", __name__, "--block", "--node-ip-address", settings.ip]
    if settings.is_head:
        command += ["--head", "--port", str(settings.ray_port), "--no-monitor"]
        # The dashboard serves the Jobs API.
        command += ["--include-dashboard", "true", "--dashboard-host", "127.0.0.1"]
        command += ["--dashboard-port", str(settings.jobs_api_port)]
    else:
        command += ["--address", ray_address]
    command += ["--temp-dir", str(get_ray_session_directory(settings))]
    command += ["--object-store-memory", str(_OBJECT_STORE_BYTES)]
    # Hosts lease the CPUs and GPUs, so Ray has none to schedule.
    command += ["--num-cpus", "0", "--num-gpus", "0"]
    # Otherwise Ray would ask a metadata server for a TPU's type.
    command += ["--resources", json.dumps({"TPU": 0})]
    command += ["--min-worker-port", "0", "--max-worker-port", "0", "--dashboard-agent-listen-port", "0"]
    command += ["--include-log-monitor", "false"]
    if settings.is_worker:
        command += ["--labels", f"{WORKER_LABEL}={settings.name}"]
    return command


def connect_to_ray(settings: NodeSettings) -> None:
    """Make this process, which runs on the head, a Ray driver."""
    import ray

    ray.init(settings.ray_address, _node_ip_address=settings.ip, log_to_driver=False, logging_level="error")


def main(arguments: list[str]) -> None:
    """Patch Ray where it has no option, and run `ray start`.

    pyproject.toml pins Ray's version for these private names, and a system test covers each patch.
    """
    from ray._private import node, ray_constants, services
    from ray.scripts import scripts

    ip = arguments[arguments.index("--node-ip-address") + 1]
    list_dead_processes = node.Node.dead_processes

    def exit_if_any_process_died(ray_node: Any) -> list[Any]:
        # A raylet that has lost the head may exit with 0, after which --block would keep waiting.
        if list_dead_processes(ray_node):
            os._exit(1)
        return []

    scripts.get_ray_client_dependency_error = ImportError  # disables the Ray Client server
    ray_constants.ENABLE_RAY_CLUSTER = True  # which RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 turned off
    services.get_node_ip_address = lambda *_: ip
    node.Node.dead_processes = exit_if_any_process_died
    scripts.start.main(arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
