"""Finds the workloads that paths, globs and suite files name, each with the scope that applies to it."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tvmci.common.errors import suggest_name
from tvmci.planning.builtin_suites import get_builtin_directory
from tvmci.planning.known_failures import read_known_failures
from tvmci.planning.python_scanning import defines_module
from tvmci.planning.scope import Scope
from tvmci.planning.suite_paths import SUITE_FILE_NAME, get_known_failures_path, load_suite
from tvmci_worker.protocol.errors import UsageError

_BUILTIN_PREFIX = "builtin:"
_MODEL_SUFFIXES = (".onnx", ".pt2")

type _DirectoryIdentity = tuple[int, int]  # st_dev and st_ino


@dataclass(frozen=True)
class DiscoveredWorkload:
    """A workload's file or test-case directory, before it is named or read."""

    path: str
    scope: Scope
    is_test_case: bool = False

    @property
    def main_path(self) -> str:
        return f"{self.path}/model.onnx" if self.is_test_case else self.path

    @property
    def kind(self) -> Literal["onnx", "python", "pt2"]:
        suffix = os.path.splitext(self.main_path)[1].lower()
        if suffix == ".py":
            return "python"
        return "pt2" if suffix == ".pt2" else "onnx"


def discover_workloads(pattern: str, base_directory: Path, scope: Scope) -> list[DiscoveredWorkload]:
    """Return the workloads of `pattern`: `builtin:NAME`, or a path or glob relative to `base_directory`.

    Raises `UsageError` if there are none, or if a suite file on the way is wrong.
    """
    expanded_pattern = os.path.expanduser(pattern)
    path = os.path.join(base_directory, expanded_pattern)
    if pattern.startswith(_BUILTIN_PREFIX):
        builtin_directory = get_builtin_directory(pattern.removeprefix(_BUILTIN_PREFIX))
        workloads = list(_walk_path(str(builtin_directory), scope, visited=set()))
    elif os.path.lexists(path):
        workloads = list(_open_named_path(os.path.abspath(path), scope))
    elif matches := glob.glob(expanded_pattern, root_dir=base_directory, recursive=True):
        matching_paths = [os.path.abspath(base_directory / match) for match in sorted(matches)]
        workloads = _walk_glob_matches(matching_paths, scope)
    else:
        raise UsageError(f"nothing matches {pattern!r}{_suggest_sibling(path)}")
    if not workloads:
        raise UsageError(
            f"{pattern} holds no workload: no .onnx or .pt2 file, test-case directory or TVMScript .py file"
        )
    return workloads


def _suggest_sibling(missing_path: str) -> str:
    directory, name = os.path.split(missing_path)
    if not os.path.isdir(directory):
        return ""
    return suggest_name(name, os.listdir(directory), list_all=False)


def _walk_glob_matches(paths: list[str], scope: Scope) -> list[DiscoveredWorkload]:
    visited: set[_DirectoryIdentity] = set()
    workloads = [workload for path in paths for workload in _walk_path(path, scope, visited)]
    # `**` matches a test case's directory, and then its model as well.
    case_directories = {workload.path for workload in workloads if workload.is_test_case}
    return [
        workload
        for workload in workloads
        if workload.is_test_case or os.path.dirname(workload.path) not in case_directories
    ]


def _open_named_path(path: str, scope: Scope) -> Iterator[DiscoveredWorkload]:
    """Yield the workloads of a path that the user named. Unlike `_walk_path`, this skips no file."""
    suffix = os.path.splitext(path)[1].lower()
    if os.path.isdir(path):
        yield from _walk_path(path, scope, visited=set())
    elif suffix == ".toml":
        yield from _walk_suite(Path(path), scope)
    elif suffix in (*_MODEL_SUFFIXES, ".py"):
        yield DiscoveredWorkload(path, scope)
    else:
        raise UsageError(
            f"{path} is not a .toml suite, an .onnx or .pt2 model, a .py workload or a directory"
        )


def _walk_path(path: str, scope: Scope, visited: set[_DirectoryIdentity]) -> Iterator[DiscoveredWorkload]:
    """Yield the workloads at or under `path`, skipping whatever is plainly not a workload."""
    if not os.path.isdir(path):
        if _is_workload_file(path):
            yield DiscoveredWorkload(path, scope)
        return
    try:
        names = sorted(os.listdir(path))
        stat = os.stat(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    identity = (stat.st_dev, stat.st_ino)
    if identity in visited:  # symbolic links can form a cycle
        return
    visited.add(identity)

    if any(name.startswith("test_data_set_") for name in names):
        yield DiscoveredWorkload(path, scope, is_test_case=True)
        return
    if SUITE_FILE_NAME in names:
        suite_path = Path(path, SUITE_FILE_NAME)
        if suite_path.resolve() not in scope.open_suite_paths:
            yield from _walk_suite(suite_path, scope)
            return
    for name in names:
        child_path = f"{path}/{name}"
        if not name.startswith((".", "__")) and not _is_virtual_environment(child_path):
            yield from _walk_path(child_path, scope, visited)


def _is_workload_file(path: str) -> bool:
    name = os.path.basename(path)
    if name.lower().endswith(_MODEL_SUFFIXES):
        return True
    return name.endswith(".py") and not name.startswith("_") and defines_module(path)


def _is_virtual_environment(path: str) -> bool:
    return os.path.exists(f"{path}/pyvenv.cfg")


def _walk_suite(suite_path: Path, outer_scope: Scope) -> Iterator[DiscoveredWorkload]:
    """Yield the workloads of each entry. A tvmci.toml with no entries or tests covers its directory."""
    resolved_path = suite_path.resolve()
    if resolved_path in outer_scope.open_suite_paths:
        raise UsageError(f"{suite_path} includes itself")
    suite = load_suite(suite_path)
    scope = outer_scope.enter_suite(suite, suite_path)
    scope = replace(scope, open_suite_paths=(*scope.open_suite_paths, resolved_path))
    if resolved_path != scope.project_suite_path:
        own_statuses = read_known_failures(get_known_failures_path(suite, suite_path))
        scope = replace(scope, known_statuses=own_statuses | scope.known_statuses)

    if not suite.workloads and not suite.tests and suite_path.name == SUITE_FILE_NAME:
        yield from _walk_path(str(suite_path.parent), scope, visited=set())
    for index, table in enumerate(suite.workloads):
        try:
            entry_scope = scope.enter_entry(table, suite_path.parent)
            for pattern in table.path:
                yield from discover_workloads(pattern, suite_path.parent, entry_scope)
        except UsageError as error:
            raise UsageError(f"{os.path.relpath(suite_path)}: workloads[{index}]: {error}") from None
