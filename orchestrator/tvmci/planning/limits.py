"""The default limits of a job, and the limit on the size of a run."""

from tvmci_worker.protocol.resources import Limits

DEFAULT_TIMEOUT_S = 300.0
MAX_JOB_COUNT = 1_000_000


def get_default_limits(machine_memory_bytes: int) -> Limits:
    """Return the limits of a job that sets none: `DEFAULT_TIMEOUT_S`, and half of the machine's memory."""
    return Limits(timeout_s=DEFAULT_TIMEOUT_S, memory_bytes=machine_memory_bytes // 2)
