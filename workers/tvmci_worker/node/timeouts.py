"""The timeouts and intervals of a cluster."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ClusterTimeouts:
    """Set when the head starts. A worker takes the head's when it joins, so that both ends agree.

    Attributes:
        heartbeat_interval_s: The longest that a worker holds a driver's request before it replies.
        heartbeat_timeout_s: A driver and a worker each treat the other as gone after this long without a
            message.
        status_timeout_s: A worker that takes longer to report its status is listed as gone.
        ray_reconnect_timeout_s: A Ray node exits after this long without its head. Its supervisor then
            joins again.
        head_retry_timeout_s: How long a worker repeats a request while the head's service is unreachable.
        first_worker_timeout_s: How long a driver waits in a cluster that has no worker.
        rejoin_timeout_s: For this long after a head restarts, a job that no worker matches waits for one.
        install_retry_interval_s: The pause after a worker first fails to get a toolchain. It doubles.
        min_quarantine_s: The duration of a worker's first quarantine. It doubles at each further one.
        max_quarantine_s: The limit of that doubling.
        idle_timeout_s: A worker without a driver stops its sandboxes and unlocks its toolchains after this.
        restart_interval_s: The supervisor's pause before it restarts a process or asks to join again.
        node_start_timeout_s: For a new node to become ready.
        node_stop_timeout_s: For a supervisor to stop its node.
        driver_stop_timeout_s: For a driver to store its results when the head stops.
        process_stop_timeout_s: For any other process of a node to exit after a signal.
    """

    heartbeat_interval_s: float = 2
    heartbeat_timeout_s: float = 20
    status_timeout_s: float = 4
    ray_reconnect_timeout_s: int = 20
    head_retry_timeout_s: float = 30
    first_worker_timeout_s: float = 60
    rejoin_timeout_s: float = 60
    install_retry_interval_s: float = 10
    min_quarantine_s: float = 30
    max_quarantine_s: float = 900
    idle_timeout_s: float = 600
    restart_interval_s: float = 2
    node_start_timeout_s: float = 120
    node_stop_timeout_s: float = 60
    driver_stop_timeout_s: float = 15
    process_stop_timeout_s: float = 3
