"""The planner's input: what the caller asks for, before any file is read."""

from dataclasses import dataclass, field
from pathlib import Path

from tvmci.model.comparison import ComparisonSpec
from tvmci.planning.pytest_project import PytestOptions


@dataclass(frozen=True, kw_only=True)
class ToolchainOptions:
    """The caller's choice of toolchain and isolation. What is unset comes from the suite file."""

    spec: str | None = None  # as for --toolchain
    isolation: str | None = None  # "process" or "docker"
    base_image: str | None = None
    use_cuda: bool = False
    env: list[str] = field(default_factory=list)  # NAME=VALUE, or NAME to pass on the caller's value
    packages: list[str] = field(default_factory=list)
    cluster_isolation: str | None = None  # the weakest that the cluster allows; None for a local run


@dataclass(frozen=True, kw_only=True)
class WorkloadOverrides:
    """The caller's options for all workloads. Each that is not None overrides the suite files."""

    dims: dict[str, list[int]] | None = None  # the sizes to run, by symbolic dimension
    inputs_path: str | None = None  # absolute
    should_measure: bool | None = None
    timeout_s: float | None = None
    memory_bytes: int | None = None
    thread_count: int | None = None
    worker_memory_bytes: int | None = None
    worker_labels: list[str] | None = None
    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    """Selects the jobs of a run. Relative paths start from the working directory."""

    paths: list[str]  # none stands for the suite file in the working directory
    targets: list[str] = field(default_factory=list)
    pipelines: list[str] = field(default_factory=list)
    pattern: str | None = None  # as for -k
    is_build_only: bool = False
    use_cache: bool = True
    toolchain: ToolchainOptions = field(default_factory=ToolchainOptions)
    known_failures_path: Path | None = None
    overrides: WorkloadOverrides = field(default_factory=WorkloadOverrides)
    label: str | None = None
    comparison: ComparisonSpec | None = None
    repeat_command: list[str] = field(default_factory=list)  # lacks only the choice of a job
    pytest_options: PytestOptions = field(default_factory=PytestOptions)
    is_tests_only: bool = False  # run the pytest suite, and no workload
