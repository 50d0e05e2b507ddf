"""What a backend can be asked to execute. The command line and the Python API build the same requests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainSource

if TYPE_CHECKING:  # a plain run needs none of these before TVM starts
    from tvmci.model.diagnosis import DiagnosisRequest, DiagnosisResponse  # noqa: F401
    from tvmci.model.nightly import NightlyOptions, NightlyReport  # noqa: F401
    from tvmci.planning.run_spec import RunSpec


@dataclass(frozen=True, kw_only=True)
class Request[Response]:
    """The base of all requests. `Response` is the type that executing one returns.

    A request's toolchain sources hold secrets, so it is never written to a disk.
    """

    max_slot_count: int | None  # of tasks at once; None allows one for each CPU


@dataclass(frozen=True, kw_only=True)
class RunRequest(Request[int]):
    """Plan, store and execute a new run. The response is the run's id.

    `read_spec` finds and hashes the workloads' files. It is a function so that TVM can start meanwhile.
    It blocks, and is called once.
    """

    sources: BySide[ToolchainSource]
    read_spec: Callable[[], RunSpec]


@dataclass(frozen=True, kw_only=True)
class ResumeRequest(Request[int]):
    """Execute the jobs of the stored run `run_id` that have no result. The response is `run_id`."""

    sources: BySide[ToolchainSource]
    run_id: int


@dataclass(frozen=True, kw_only=True)
class NightlyRequest(Request["NightlyReport"]):
    """Run the nights that are due on a track, with the jobs of `spec` on revisions of `source`."""

    source: ToolchainSource
    spec: RunSpec
    options: NightlyOptions


@dataclass(frozen=True, kw_only=True)
class DiagnoseRequest(Request["DiagnosisResponse"]):
    """Bisect, explain, reduce or reproduce one result.

    `spec` is the single job that is run first, or None if `diagnosis` names a stored result.
    """

    sources: BySide[ToolchainSource]
    spec: RunSpec | None
    diagnosis: DiagnosisRequest
