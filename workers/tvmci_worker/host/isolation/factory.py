"""Lays out a sandbox's directory, and chooses its isolation."""

from pathlib import Path

from tvmci_worker.host.isolation.base import LOG_NAME, Isolation
from tvmci_worker.host.isolation.process import ProcessIsolation
from tvmci_worker.protocol.messages import INPUT_DIRECTORY_NAME, WORK_DIRECTORY_NAME
from tvmci_worker.protocol.resources import Gpu
from tvmci_worker.protocol.toolchain import Toolchain


def create_isolation(toolchain: Toolchain | None, directory: Path, gpu: Gpu | None) -> Isolation:
    """Prepare the empty `directory` for a sandbox. Without a `toolchain`, it has tvmci's own environment."""
    (directory / INPUT_DIRECTORY_NAME).mkdir()
    (directory / WORK_DIRECTORY_NAME).mkdir()
    (directory / LOG_NAME).touch()
    if toolchain and toolchain.image:
        from tvmci_worker.host.isolation.container import ContainerIsolation  # imports the slow Docker SDK

        return ContainerIsolation(toolchain, directory, gpu)
    return ProcessIsolation(toolchain, directory)
