"""Turns a variant into a `Workload` by listing and hashing its files."""

import os
from dataclasses import dataclass, replace

from tvmci.model.job import Workload
from tvmci.planning.discovery import DiscoveredWorkload
from tvmci.planning.onnx_scanning import find_external_data
from tvmci.planning.python_scanning import find_dependencies
from tvmci.planning.variants import Variant
from tvmci.planning.workload_files import (
    CaseTolerances,
    compute_file_digest,
    list_data_sets,
    read_case_tolerances,
)
from tvmci_worker.protocol.errors import UsageError


@dataclass(frozen=True)
class LoadedWorkload:
    """A workload, and the tolerances that its test case gives."""

    workload: Workload
    tolerances: CaseTolerances


class WorkloadReader:
    """Reads each file once, however many variants share it."""

    def __init__(self) -> None:
        self._digests_by_path: dict[str, str] = {}
        self._program_paths_by_main_path: dict[str, set[str]] = {}

    def read_variant(self, variant: Variant) -> LoadedWorkload:
        """Hash the files of `variant`. If they are unreadable, the workload has a `read_error` instead.

        Raises `UsageError` for an option that does not apply to this kind of workload.
        """
        source = variant.source
        _check_options_apply(source)
        workload = Workload(
            name=variant.name,
            kind=source.kind,
            main_path=os.path.basename(source.main_path),
            digests={},
            paths={},
            dims=variant.dims,
            is_symbolic=bool(source.scope.options.is_symbolic),
            params=variant.params,
            seed=source.scope.options.seed or 0,
            call_names=variant.call_names,
            call_name=variant.call_name,
        )
        try:
            workload = self._add_files(workload, source)
            tolerances = read_case_tolerances(source.path) if source.is_test_case else CaseTolerances()
        except (OSError, ValueError) as error:
            workload = replace(workload, read_error=f"cannot read the workload: {error}")
            tolerances = CaseTolerances()
        return LoadedWorkload(workload, tolerances)

    def _add_files(self, workload: Workload, source: DiscoveredWorkload) -> Workload:
        options = source.scope.options
        program_paths = self._find_program_paths(source).union(options.extra_paths or ())
        common_directory = os.path.commonpath([os.path.dirname(path) for path in program_paths])
        prefix = common_directory.rstrip("/") + "/"
        paths = {f"workload/{path.removeprefix(prefix)}": path for path in sorted(program_paths)}
        if options.inputs_path:
            paths["inputs"] = options.inputs_path
        if options.expected_path:
            paths["expected"] = options.expected_path
        data_sets = list_data_sets(source.path) if source.is_test_case else []
        for data_set in data_sets:
            for name in (*data_set.inputs, *data_set.outputs):
                paths[f"data/{name}"] = f"{source.path}/{name}"
        return replace(
            workload,
            main_path=source.main_path.removeprefix(prefix),
            digests={blob_name: self._get_digest(path) for blob_name, path in paths.items()},
            paths=paths,
            data_sets=data_sets,
        )

    def _find_program_paths(self, source: DiscoveredWorkload) -> set[str]:
        main_path = source.main_path
        if main_path in self._program_paths_by_main_path:
            return self._program_paths_by_main_path[main_path]
        if not os.path.isfile(main_path):
            raise ValueError(f"{main_path} is missing, or not a regular file")
        if not os.path.getsize(main_path):
            raise ValueError(f"{main_path} is empty")
        paths = {main_path}
        if source.kind == "python":
            paths |= find_dependencies(main_path)
        elif source.kind == "onnx":
            paths |= find_external_data(main_path)
        self._program_paths_by_main_path[main_path] = paths
        return paths

    def _get_digest(self, path: str) -> str:
        if path not in self._digests_by_path:
            self._digests_by_path[path] = compute_file_digest(path)
        return self._digests_by_path[path]


def _check_options_apply(source: DiscoveredWorkload) -> None:
    options = source.scope.options
    file_kind = None if source.is_test_case else source.kind
    if options.params and file_kind != "python":
        raise UsageError(f"`params` is for Python workloads, and {source.path} is not one")
    if options.inputs_path and file_kind not in ("onnx", "pt2"):
        raise UsageError(f"`inputs` is for .onnx and .pt2 files, and {source.path} is not one")
    if options.expected_path and file_kind != "onnx":
        raise UsageError(f"`expected` is for .onnx files, and {source.path} is not one")
