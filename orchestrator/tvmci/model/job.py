"""Jobs, and the parts that a workload's job is made of."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar, Literal, NamedTuple

from tvmci.model.side import Side
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.resources import Board, Limits, ResourceRequest
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.workload import DataSetFiles

# What reports and the known-failures file show as a test's pipeline. Code asks for a `JobKind` instead.
TEST_PIPELINE_NAME = "pytest"


class JobKind(StrEnum):
    WORKLOAD = "workload"
    TEST = "test"


class DeviceClass(StrEnum):
    """What a test runs on. Reports show it as the test's target."""

    CPU = "cpu"
    GPU = "gpu"


class JobKey(NamedTuple):
    """Identifies a job across runs, by the names that reports show. A test's `workload` is its node id."""

    workload: str
    target: str
    pipeline: str
    kind: JobKind = JobKind.WORKLOAD

    @classmethod
    def for_test(cls, node_id: str, device_class: DeviceClass) -> JobKey:
        return cls(node_id, device_class.value, TEST_PIPELINE_NAME, JobKind.TEST)

    @property
    def names(self) -> tuple[str, str, str]:
        return self.workload, self.target, self.pipeline

    @property
    def is_collector(self) -> bool:
        """Whether this is a file of tests, which is a job only while it fails or skips at collection."""
        return self.kind is JobKind.TEST and is_collector_id(self.workload)


def is_collector_id(node_id: str) -> bool:
    """Return whether pytest's `node_id` names a file or directory, and not a test."""
    return "::" not in node_id


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model or program, with its inputs and any stored outputs.

    Its files are blobs. Those named `workload/...` make up the program, and `data/...`, `inputs` and
    `expected` check it.
    """

    name: str
    kind: Literal["onnx", "python", "pt2"]
    main_path: str  # among the program's files
    digests: dict[str, str]  # by blob name
    paths: dict[str, str]  # by blob name: where the planner read the file
    data_sets: list[DataSetFiles] = field(default_factory=list)
    dims: dict[str, int] = field(default_factory=dict)
    is_symbolic: bool = False  # if set, `dims` size the inputs and not the compiled model
    params: JsonObject = field(default_factory=dict)
    seed: int = 0
    read_error: str = ""  # why the files could not be read
    call_names: list[str] = field(default_factory=list)  # of all the calls of a model with state
    call_name: str | None = None  # the call that this workload stands for


@dataclass(frozen=True, kw_only=True)
class TargetMap:
    """A validated target for each device type, plus the host's, and what a worker needs to run them."""

    text: str  # the canonical form, which all equal targets share
    definition: JsonObject  # {"devices": {device type: target}, "host": target}
    is_build_only: bool
    resources: ResourceRequest
    board: Board | None = None


@dataclass(frozen=True)
class Pipeline:
    """How a workload is lowered. docs/pipelines.md describes the fields up to `files`.

    Relative paths start from `directory`. That is a path on the user's machine until the planner has read
    the pipeline's files, and a path among the blobs `pipeline/...` afterwards.
    """

    name: str
    passes: list[JsonObject] = field(default_factory=list)
    skip: list[str] = field(default_factory=list)
    then_default: bool = True
    exec_mode: Literal["bytecode", "compiled"] = "bytecode"
    imports: list[str] | None = None
    function: str | None = None
    args: JsonObject | None = None
    opt_level: int | None = None
    config: JsonObject | None = None
    database: str | None = None
    dlight: list[JsonObject] | None = None
    files: list[str] | None = None
    directory: str | None = None
    digests: dict[str, str] = field(default_factory=dict)  # by blob name
    paths: dict[str, str] = field(default_factory=dict)  # by blob name: where the planner read the file

    @property
    def runs_python(self) -> bool:
        return bool(self.imports or self.function)


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """How a workload's job is run and checked. A tolerance of None goes by the output's dtype."""

    limits: Limits
    thread_count: int = 1
    should_measure: bool = True
    use_cache: bool = True
    rtol: float | None = None
    atol: float | None = None
    worker_memory_bytes: int = 0
    worker_labels: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class _JobBase:
    number: int  # within its run, from 1
    known_status: Status | None = None  # the failure that the known-failures file expects
    side: Side | None = None
    peer_number: int | None = None  # of the other side's job, in a comparison


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkloadJob(_JobBase):
    """Compiles one workload for one target map with one pipeline, then runs, checks and times it."""

    kind: ClassVar[JobKind] = JobKind.WORKLOAD

    workload: Workload
    target: TargetMap
    pipeline: Pipeline
    settings: JobSettings

    @property
    def key(self) -> JobKey:
        return JobKey(self.workload.name, self.target.text, self.pipeline.name)


@dataclass(frozen=True, slots=True, kw_only=True)
class TestJob(_JobBase):
    """Runs one pytest test. Its settings are those of the run's `PytestProject`."""

    kind: ClassVar[JobKind] = JobKind.TEST

    project_name: str
    node_id: str
    device_class: DeviceClass

    @property
    def key(self) -> JobKey:
        return JobKey.for_test(self.node_id, self.device_class)


type Job = WorkloadJob | TestJob
