"""Describes a toolchain, which is one installation of TVM: how to install it, start it and identify it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.resources import Device

# The environment variables that locate compilers. Under process isolation, a job inherits its worker's.
TOOL_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "CC", "CXX", "CUDA_HOME", "CUDA_PATH", "TVM_CUDA_COMPILE_MODE")

# A requirement in an InstallSpec that names a wheel uploaded to a cluster: its digest and its file name.
UPLOADED_WHEEL_PATTERN = re.compile(r"blob:([0-9a-f]{64})/([^/]+\.whl)")

InstallKind = Literal["python", "release", "wheel", "git", "docker"]
IsolationKind = Literal["process", "docker"]


@dataclass(frozen=True)
class InstallSpec:
    """How to obtain a toolchain.

    Attributes:
        source: Depending on `kind`: an interpreter's path, a version, a wheel, a git URL or an image.
        revision: The git revision to build.
        packages: Additional requirements to install.
        indexes: The URLs of additional package indexes.
        build: The script that builds a git checkout, if not the default one.
        cuda: Whether the image is built from the CUDA Dockerfile.
    """

    name: str
    kind: InstallKind
    source: str
    revision: str = ""
    packages: list[str] = field(default_factory=list)
    indexes: list[str] = field(default_factory=list)
    build: str | None = None
    build_image: str | None = None
    build_env: dict[str, str] = field(default_factory=dict)
    isolation: IsolationKind = "process"
    base_image: str | None = None
    cuda: bool = False


@dataclass(frozen=True)
class Toolchain:
    """How to start an installed toolchain.

    Attributes:
        python: The path of its interpreter.
        image: The id of the Docker image that it runs in, or None under process isolation.
        tag: The tag of `image`.
        secrets: The names in `env` whose values must never be recorded.
        devices: The declared devices of a task's lease, which the host adds.
    """

    name: str
    python: str
    image: str | None = None
    tag: str | None = None
    commit: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)


@dataclass(frozen=True)
class ToolchainInspection:
    """What a toolchain contains. The `inspect` task reports it, and the host adds `image` and `commit`.

    Attributes:
        version: TVM's version.
        code_digest: Covers the Python files and libraries of the TVM that the interpreter loads.
        runtime_digest: Covers the libraries that a running artifact can call.
        packages_digest: Covers the files of all installed packages.
        lock: The version of each installed package, by normalized name.
        tool_digests: The digest of `linker`, `c_compiler` and `nvcc`; None for one that is not installed.
    """

    version: str
    code_digest: str
    runtime_digest: str
    packages_digest: str
    python_version: str
    lock: dict[str, str]
    tool_digests: dict[str, str | None]
    has_cuda_runtime: bool
    image: str | None = None
    commit: str | None = None

    def to_json(self) -> JsonObject:
        """Return the object that `--json` prints and that a toolchain's manifest stores."""
        return {
            "version": self.version,
            "code": self.code_digest,
            "runtime": self.runtime_digest,
            "packages": self.packages_digest,
            "python": self.python_version,
            "lock": self.lock,
            "tools": self.tool_digests,
            "cuda_runtime": self.has_cuda_runtime,
            "image": self.image,
            "commit": self.commit,
        }
