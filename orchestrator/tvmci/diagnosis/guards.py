"""Checks that a diagnosis applies to its subject, before anything is installed or run."""

from collections.abc import Iterable

from tvmci.model.job import Workload
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainSource
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.workload import WorkloadKind

_CURRENT_TOOLCHAIN_NAME = "current"


def is_reducible(workload: Workload) -> bool:
    """Return whether `reduce` can extract subgraphs from `workload`."""
    return WorkloadKind(workload.kind) is WorkloadKind.ONNX


def check_reducible(workloads: Iterable[Workload]) -> None:
    """Raise `UsageError` unless all of `workloads` can be reduced."""
    if not all(is_reducible(workload) for workload in workloads):
        raise UsageError("only an ONNX model can be reduced")


def get_bisection_source(sources: BySide[ToolchainSource]) -> ToolchainSource:
    """Return the one of the good and bad `sources` whose spec also installs the revisions between them.

    Raises `UsageError` unless they are two releases, or two revisions of one repository. `current` can stand
    for one of the releases.
    """
    if sources.base is None:
        raise UsageError("that result is not from a comparison; name GOOD BAD PATH")
    good = sources.base.spec.install
    bad = sources.head.spec.install
    if good.kind == bad.kind == "git" and good.source == bad.source:
        return sources.head
    named_sources = [source for source in sources if source.name != _CURRENT_TOOLCHAIN_NAME]
    if named_sources and all(source.spec.install.kind == "release" for source in named_sources):
        return named_sources[-1]
    raise UsageError("GOOD and BAD must be two releases, or two revisions of one git: toolchain")
