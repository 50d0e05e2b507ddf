"""A run's toolchains: what was asked for, and what the installation turned out to contain."""

from dataclasses import dataclass, field

from tvmci_worker.protocol.toolchain import InstallSpec, Toolchain


@dataclass(frozen=True)
class ToolchainSpec:
    """How to install a toolchain, and the environment of its jobs. It is stored, so it holds no secret."""

    install: InstallSpec
    env: dict[str, str] = field(default_factory=dict)
    pass_env: list[str] = field(default_factory=list)  # variables whose values are read at each request
    is_for_cluster: bool = False


@dataclass(frozen=True)
class ToolchainSource:
    """A spec, with all that is known of its toolchain before the install.

    `initial` has the environment as it was read where the request was made, secrets included, so a source is
    never stored. `planning.toolchains.create_source` makes one from a spec.
    """

    spec: ToolchainSpec
    initial: Toolchain

    @property
    def name(self) -> str:
        return self.initial.name


@dataclass(frozen=True)
class ToolchainInfo:
    """What inspecting an installed toolchain found."""

    name: str
    version: str  # TVM's
    code_digest: str  # of the TVM that it loads
    python_version: str
    lock: dict[str, str]  # the version of each package
    commit: str | None = None
    image: str | None = None  # the id of the image that its jobs ran in
