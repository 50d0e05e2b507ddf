"""The keyword options of the functions that run jobs. Each is named after its flag in docs/commands.md.

None stands for an option that is not given. The command line takes its lists of flags from these types.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Literal, TypedDict

type PathArgument = str | PathLike[str]
type ValueOrList[T] = T | Sequence[T]
type Isolation = Literal["process", "docker"]
type Size = str | int  # such as "4G", or a number of bytes
type Environment = (
    ValueOrList[str] | Mapping[str, str | None]
)  # "NAME[=VALUE]", or a value of None to pass NAME

DEFAULT_THRESHOLD = "1.5%"
DEFAULT_INTERVAL_HOURS = 24
DEFAULT_DIAGNOSIS_MINUTES = 30
DEFAULT_RUN_LIMIT = 20
DEFAULT_RETENTION_DAYS = 90
DEFAULT_LISTEN_ADDRESS = "127.0.0.1"
DEFAULT_HEAD_PORT = 8470
DEFAULT_WORKER_WAIT_TIMEOUT_S = 120

MAX_BACKFILL_COUNT = 5_000
MAX_RETRY_COUNT = 100
MAX_RUN_LIMIT = 10**9
MAX_RETENTION_DAYS = 100_000
MAX_HEAD_PORT = 65_534  # Ray takes the next one


class BackendOptions(TypedDict, total=False):
    """Where jobs run, and how many at once."""

    cluster: str | None
    db: PathArgument | None
    jobs: int | None


class ResumeOptions(BackendOptions, total=False):
    """The options of `resume`, which every function that returns a run's report has."""

    detach: bool
    json: PathArgument | None
    junit: PathArgument | None
    markdown: PathArgument | None


class _JobOptions(BackendOptions, total=False):
    """What workloads and tests have in common."""

    target: ValueOrList[str | Mapping[str, object]] | None
    k: str | None
    threads: int | None
    timeout: float | None
    memory: Size | None
    worker_label: ValueOrList[str] | None
    with_: ValueOrList[PathArgument] | None
    isolation: Isolation | None
    base_image: str | None
    cuda: bool
    env: Environment | None


class _WorkloadOptions(_JobOptions, total=False):
    pipeline: ValueOrList[str] | None
    dim: ValueOrList[str] | Mapping[str, ValueOrList[int]] | None
    inputs: PathArgument | None
    rtol: float | None
    atol: float | None
    build_only: bool
    no_measure: bool
    no_cache: bool
    worker_memory: Size | None


class _TimingOptions(TypedDict, total=False):
    threshold: str | float  # a percentage, such as "1.5%" or 5
    budget: float | None


class _NewRunOptions(ResumeOptions, total=False):
    toolchain: PathArgument | None
    known_failures: PathArgument | None
    label: str | None


class RunOptions(_WorkloadOptions, _NewRunOptions, total=False):
    """The options of `run`."""


class CompareOptions(RunOptions, _TimingOptions, total=False):
    """The options of `compare`."""

    measure_builds: bool


class RunTestsOptions(_JobOptions, _NewRunOptions, total=False):
    """The options of `run_tests`."""

    retries: int | None
    against: int | str | None
    include: ValueOrList[PathArgument] | None
    pytest_args: ValueOrList[PathArgument] | None  # what follows `--` on the command line


class BisectOptions(_WorkloadOptions, _TimingOptions, total=False):
    """The options of `bisect`."""


class ExplainOptions(_WorkloadOptions, total=False):
    """The options of `explain`."""

    toolchain: PathArgument | None


class ReduceOptions(ExplainOptions, total=False):
    """The options of `reduce` and `repro`."""

    output: PathArgument | None


class RunNightlyOptions(_WorkloadOptions, _TimingOptions, total=False):
    """The options of `run_nightly`."""

    toolchain: PathArgument | None
    known_failures: PathArgument | None
    backfill: int
    revision: ValueOrList[str] | None
    track: str | None
    every: float
    measure_builds: bool
    diagnose: float
