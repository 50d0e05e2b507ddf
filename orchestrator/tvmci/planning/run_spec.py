"""What the user's files say about a run, before a toolchain has validated its targets and pipelines.

These types travel to a cluster's head as JSON, so they hold only plain data.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from tvmci.model.comparison import ComparisonSpec
from tvmci.model.job import JobKey, JobKind, JobSettings, Pipeline, Workload
from tvmci.model.pytest_project import PytestProject
from tvmci.model.run import RunKind
from tvmci_worker.protocol.resources import Board
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.target_parser import TargetSpec


class KnownFailure(NamedTuple):
    """The status that the known-failures file expects of a workload, for one target and pipeline."""

    target: str  # the canonical text
    pipeline: str
    status: Status


@dataclass(frozen=True, kw_only=True)
class WorkloadEntry:
    """A workload that gets one job for each combination of its targets and pipelines."""

    workload: Workload
    settings: JobSettings  # a memory limit of 0 stands for the default, which depends on the workers
    target_keys: list[str]  # into `RunSpec.targets`
    pipeline_names: list[str]  # into `RunSpec.pipelines`
    known_failures: list[KnownFailure] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """All that `plan_builder.build_plan` needs from the user's files.

    The fields that it shares with `Plan` mean the same.
    """

    title: str
    entries: list[WorkloadEntry]
    targets: dict[str, TargetSpec]  # by a digest of the spec
    pipelines: dict[str, Pipeline]  # by name
    known_failures_path: str
    job_count: int  # an upper bound, without the tests

    kind: RunKind = RunKind.MANUAL
    request_key: str | None = None
    label: str | None = None
    repeat_command: list[str] = field(default_factory=list)
    selected_keys: frozenset[JobKey] | None = None  # None selects every job

    comparison: ComparisonSpec | None = None
    # In a comparison of targets or pipelines, the entries name the base's, and these replace it in the head.
    head_target_key: str | None = None
    head_pipeline_name: str | None = None

    project: PytestProject | None = None
    known_test_statuses: dict[str, Status] = field(default_factory=dict)  # by node id

    boards: dict[str, Board] = field(default_factory=dict)  # by `TargetSpec.board_name`
    # By `TargetSpec.label`: a better message than the toolchain's, should it reject that target.
    target_hints: dict[str, str] = field(default_factory=dict)
    # Headings of the known-failures file that are names from [targets], where canonical texts belong.
    suspect_headings: list[str] = field(default_factory=list)

    @property
    def selected_node_ids(self) -> frozenset[str] | None:
        """The tests among `selected_keys`, or None if every test is selected."""
        if self.selected_keys is None:
            return None
        return frozenset(key.workload for key in self.selected_keys if key.kind is JobKind.TEST)
