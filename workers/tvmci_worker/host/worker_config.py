"""Reads worker.toml, where a worker's owner declares devices and permits boards. No job can add to it."""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.resources import Device

WORKER_CONFIG_NAME = "worker.toml"
_DETECTED_DEVICE_KINDS = ("cpu", "cuda")
_PER_JOB_DIRECTORIES = ("/tmp/", "/dev/shm/")


@dataclass(frozen=True)
class WorkerConfig:
    """The contents of worker.toml. The field names are the file's keys."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    devices: list[Device] = field(default_factory=list)
    trackers: list[str] = field(default_factory=list)  # the RPC trackers that jobs in containers may use
    deploys: list[str] = field(default_factory=list)  # the `deploy` commands that their boards may have


def read_worker_config(home: Path) -> WorkerConfig:
    """Read worker.toml in `home`. A missing file declares nothing.

    Raises `UsageError` if the file is unreadable or invalid.
    """
    path = home / WORKER_CONFIG_NAME
    if not path.exists():
        return WorkerConfig()
    from pydantic import TypeAdapter, ValidationError  # slow to import

    try:
        config = TypeAdapter(WorkerConfig).validate_python(tomllib.loads(path.read_text("utf-8-sig")))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
        raise UsageError(f"{path}: {'; '.join(problems)}") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from None
    for device in config.devices:
        if problem := _find_device_problem(device):
            raise UsageError(f"{path}: {problem}")
    return config


def _find_device_problem(device: Device) -> str | None:
    if device.kind in _DETECTED_DEVICE_KINDS or not re.fullmatch("[a-z_]+", device.kind):
        return "a device's kind is such as opencl or rocm; cpu and cuda are detected automatically"
    paths = device.nodes + device.mounts
    for path in paths:
        if not (path.startswith("/") and Path(path).exists()):
            return f"{path} is not the absolute path of anything on this machine"
    for path in paths:
        if f"{path}/".startswith(_PER_JOB_DIRECTORIES):
            return f"each job has a /tmp and /dev/shm of its own, so move {path}"
    return None
