"""CI and benchmarks for Apache TVM. This is the Python API, which docs/python-api.md describes.

    report = tvmci.run("builtin:smoke", target="llvm")
    print(report.exit_code, report.results[0].status)

The package plans runs and stores their results; only its workers import TVM. Each name here is imported at
its first use, so that `import tvmci` and `tvmci --help` stay fast.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tvmci.api.cluster_status import ClusterReport, get_cluster_status
    from tvmci.api.clusters import (
        HeadNode,
        WorkerNode,
        join_cluster,
        start_cluster,
        stop_cluster,
    )
    from tvmci.api.databases import CopyReport, PruneReport, copy_database, prune_database
    from tvmci.api.diagnoses import bisect, explain, reduce, repro
    from tvmci.api.history import AcceptReport, accept, cancel, get_diagnosis, get_result, get_run, list_runs
    from tvmci.api.nights import run_nightly
    from tvmci.api.runs import compare, resume, run, run_tests
    from tvmci.api.toolchains import (
        DoctorReport,
        ImageReport,
        InstallReport,
        ToolchainDocument,
        build_image,
        doctor,
        install_toolchain,
        list_toolchains,
        remove_toolchains,
        run_shell,
    )
    from tvmci.common.errors import ExitCode
    from tvmci.dashboard.server import serve
    from tvmci.model.comparison import Verdict
    from tvmci.model.progress import ProgressEvent, RunEnded, RunProgressed, RunStarted
    from tvmci.model.run import RunState
    from tvmci.reports.diagnosis_documents import (
        BisectReport,
        DiagnosisDocument,
        ExplainReport,
        ReduceReport,
        ReproReport,
    )
    from tvmci.reports.documents import (
        AlertDocument,
        ComparisonDocument,
        CountedRunDocument,
        NightlyDocument,
        ResultDocument,
        RunDocument,
        RunReport,
    )
    from tvmci.workflows.interrupts import RunInterrupted
    from tvmci_worker.protocol.errors import InfrastructureError, UsageError
    from tvmci_worker.protocol.status import Status

    __version__: str

__all__ = [
    "AcceptReport",
    "AlertDocument",
    "BisectReport",
    "ClusterReport",
    "ComparisonDocument",
    "CopyReport",
    "CountedRunDocument",
    "DiagnosisDocument",
    "DoctorReport",
    "ExitCode",
    "ExplainReport",
    "HeadNode",
    "ImageReport",
    "InfrastructureError",
    "InstallReport",
    "NightlyDocument",
    "ProgressEvent",
    "PruneReport",
    "ReduceReport",
    "ReproReport",
    "ResultDocument",
    "RunDocument",
    "RunEnded",
    "RunInterrupted",
    "RunProgressed",
    "RunReport",
    "RunStarted",
    "RunState",
    "Status",
    "ToolchainDocument",
    "UsageError",
    "Verdict",
    "WorkerNode",
    "accept",
    "bisect",
    "build_image",
    "cancel",
    "compare",
    "copy_database",
    "doctor",
    "explain",
    "get_cluster_status",
    "get_diagnosis",
    "get_result",
    "get_run",
    "install_toolchain",
    "join_cluster",
    "list_runs",
    "list_toolchains",
    "prune_database",
    "reduce",
    "remove_toolchains",
    "repro",
    "resume",
    "run",
    "run_nightly",
    "run_shell",
    "run_tests",
    "serve",
    "start_cluster",
    "stop_cluster",
]

_NAMES_BY_MODULE = {
    "tvmci.api.cluster_status": ["ClusterReport", "get_cluster_status"],
    "tvmci.api.clusters": [
        "HeadNode",
        "WorkerNode",
        "join_cluster",
        "start_cluster",
        "stop_cluster",
    ],
    "tvmci.api.databases": ["CopyReport", "PruneReport", "copy_database", "prune_database"],
    "tvmci.api.diagnoses": ["bisect", "explain", "reduce", "repro"],
    "tvmci.api.history": [
        "AcceptReport",
        "accept",
        "cancel",
        "get_diagnosis",
        "get_result",
        "get_run",
        "list_runs",
    ],
    "tvmci.api.nights": ["run_nightly"],
    "tvmci.api.runs": ["compare", "resume", "run", "run_tests"],
    "tvmci.api.toolchains": [
        "DoctorReport",
        "ImageReport",
        "InstallReport",
        "ToolchainDocument",
        "build_image",
        "doctor",
        "install_toolchain",
        "list_toolchains",
        "remove_toolchains",
        "run_shell",
    ],
    "tvmci.common.errors": ["ExitCode"],
    "tvmci.dashboard.server": ["serve"],
    "tvmci.model.comparison": ["Verdict"],
    "tvmci.model.progress": ["ProgressEvent", "RunEnded", "RunProgressed", "RunStarted"],
    "tvmci.model.run": ["RunState"],
    "tvmci.reports.diagnosis_documents": [
        "BisectReport",
        "DiagnosisDocument",
        "ExplainReport",
        "ReduceReport",
        "ReproReport",
    ],
    "tvmci.reports.documents": [
        "AlertDocument",
        "ComparisonDocument",
        "CountedRunDocument",
        "NightlyDocument",
        "ResultDocument",
        "RunDocument",
        "RunReport",
    ],
    "tvmci.workflows.interrupts": ["RunInterrupted"],
    "tvmci_worker.protocol.errors": ["InfrastructureError", "UsageError"],
    "tvmci_worker.protocol.status": ["Status"],
}

if not TYPE_CHECKING:  # a type checker would take any misspelled name for a valid one

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("tvmci")
        for module_name, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = getattr(importlib.import_module(module_name), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
