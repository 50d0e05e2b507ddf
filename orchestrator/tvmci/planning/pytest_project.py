"""Finds a pytest suite's root directory, and combines the settings for running it.

Nothing here imports the suite's code.
"""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tvmci.common.errors import suggest_name
from tvmci.model.pytest_project import PytestProject
from tvmci.planning.limits import DEFAULT_TIMEOUT_S
from tvmci.planning.suite_paths import SUITE_FILE_NAME
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import compute_fingerprint

if TYPE_CHECKING:
    from tvmci.planning.suite_file import Suite

# pytest's configuration files. One that other tools share counts only if it contains these bytes.
PYTEST_CONFIG_MARKERS = {
    "pytest.toml": b"",
    ".pytest.toml": b"",
    "pytest.ini": b"",
    ".pytest.ini": b"",
    "pyproject.toml": b"[tool.pytest",
    "tox.ini": b"[pytest]",
    "setup.cfg": b"[tool:pytest]",
}
# What marks a root directory, by precedence: any ancestor with the first outranks one with the second.
_ROOT_MARKERS = (PYTEST_CONFIG_MARKERS, {"pyproject.toml": b""}, {"setup.py": b""}, {SUITE_FILE_NAME: b""})
_SELECTION_DIGEST_LENGTH = 32


@dataclass(frozen=True, kw_only=True)
class PytestOptions:
    """What a request says about its tests. A setting that is None is left to the suite file."""

    paths: list[str] = field(default_factory=list)  # files, directories or node ids
    args: list[str] = field(default_factory=list)  # pytest's own
    targets: list[str] | None = None
    retry_count: int | None = None
    include_patterns: list[str] | None = None  # for hidden or ignored files that a snapshot must have
    thread_count: int | None = None
    timeout_s: float | None = None
    memory_bytes: int | None = None
    worker_labels: list[str] | None = None
    baseline_run_id: int | None = None  # the run that shows which tests are gone or newly skipped
    repeat_args: list[str] = field(default_factory=list)  # the flags that a command needs to repeat one test


class _TestPath(NamedTuple):
    """An absolute file or directory, and the rest of a node id, such as `::test_add`."""

    path: Path
    node_suffix: str

    def format_relative(self, directory: Path) -> str:
        return os.path.relpath(self.path, directory) + self.node_suffix


def create_pytest_project(
    options: PytestOptions, suite: Suite | None, suite_path: Path | None, *, is_in_place: bool
) -> PytestProject:
    """Combine `options`, the [tests] table of `suite`, and its top-level keys, in that order of precedence.

    Unless `is_in_place`, the project's files are stored as a blob, for containers and workers.

    Raises:
        UsageError: A path does not exist, an argument holds a password, or the files cannot be copied.
    """
    suite_directory = (suite_path.parent if suite_path else Path()).resolve()
    table = suite.tests if suite else None
    defaults = _read_suite_options(suite) if suite else PytestOptions()
    cwd = suite_directory if table and not options.paths else Path.cwd()
    given_paths = [_locate_test_path(cwd, text) for text in options.paths or defaults.paths]
    given_root = find_root_directory(cwd, [test_path.path for test_path in given_paths])
    # Links are resolved up to the root only. Those inside the project are part of the tests' node ids.
    root = given_root.resolve()
    test_paths = [_TestPath(root / path.relative_to(given_root), suffix) for path, suffix in given_paths]
    if not cwd.is_relative_to(root):
        cwd = root
    pytest_args = _list_pytest_args(options, defaults)

    snapshot_digest = None
    if not is_in_place:
        from tvmci.planning.snapshot import create_snapshot

        include_patterns = [suite_directory / pattern for pattern in defaults.include_patterns or ()]
        include_patterns += [Path.cwd() / pattern for pattern in options.include_patterns or ()]
        snapshot_digest = create_snapshot(root, [path for path, _ in test_paths], include_patterns)

    name = table.name if table and table.name else root.name
    selected_paths = sorted(test_path.format_relative(root) for test_path in test_paths)
    selection_digest = compute_fingerprint(name, selected_paths or os.path.relpath(cwd, root), pytest_args)
    repeat_args = [*options.repeat_args, "--", *options.args] if options.args else options.repeat_args
    return PytestProject(
        name=name,
        root=str(root),
        cwd=str(cwd),
        args=[test_path.format_relative(cwd) for test_path in test_paths] + pytest_args,
        snapshot_digest=snapshot_digest,
        targets=suite.targets if suite else {},
        retry_count=_choose_setting(options.retry_count, defaults.retry_count, default=0),
        timeout_s=_choose_setting(options.timeout_s, defaults.timeout_s, default=DEFAULT_TIMEOUT_S),
        memory_bytes=_choose_setting(options.memory_bytes, defaults.memory_bytes, default=0),
        thread_count=_choose_setting(options.thread_count, defaults.thread_count, default=1),
        worker_labels=_choose_setting(options.worker_labels, defaults.worker_labels, default=[]),
        selection_digest=selection_digest[:_SELECTION_DIGEST_LENGTH],
        baseline_run_id=options.baseline_run_id,
        path_prefix="" if root == Path.cwd() else os.path.relpath(root) + "/",
        repeat_args=repeat_args,
    )


def find_root_directory(cwd: Path, paths: list[Path]) -> Path:
    """Find the root directory of the tests at `paths`, or else in `cwd`, as pytest finds its rootdir."""
    directories = [path if path.is_dir() else path.parent for path in paths or [cwd]]
    common_directory = Path(os.path.commonpath(directories))
    for markers in _ROOT_MARKERS:
        for directory in (common_directory, *common_directory.parents):
            if any(_contains_marker(directory / name, marker) for name, marker in markers.items()):
                return directory
    return cwd if common_directory.is_relative_to(cwd) else common_directory


def find_parent_suite_file() -> str | None:
    """Return the relative path of the nearest suite file above the working directory, within the project.

    Returns None if the working directory has a suite file of its own.
    """
    cwd = Path.cwd()
    if (cwd / SUITE_FILE_NAME).is_file():
        return None
    root = find_root_directory(cwd, [])
    for directory in cwd.parents:
        suite_path = directory / SUITE_FILE_NAME
        if directory.is_relative_to(root) and suite_path.is_file():
            return os.path.relpath(suite_path)
    return None


def _contains_marker(path: Path, marker: bytes) -> bool:
    return path.is_file() and marker in path.read_bytes()


def _read_suite_options(suite: Suite) -> PytestOptions:
    """Return the settings of the [tests] table. The limits and labels default to the top-level keys."""
    table = suite.tests
    if table is None:
        return PytestOptions(
            timeout_s=suite.timeout, memory_bytes=suite.memory, worker_labels=suite.worker_labels
        )
    return PytestOptions(
        paths=table.path or [],
        args=table.args,
        targets=table.targets,
        retry_count=table.retries,
        include_patterns=table.include,
        thread_count=table.threads,
        timeout_s=table.timeout or suite.timeout,
        memory_bytes=table.memory or suite.memory,
        worker_labels=table.worker_labels or suite.worker_labels,
    )


def _choose_setting[T](requested: T | None, from_suite: T | None, *, default: T) -> T:
    """Return the first value that is not None."""
    if requested is not None:
        return requested
    return default if from_suite is None else from_suite


def _list_pytest_args(options: PytestOptions, defaults: PytestOptions) -> list[str]:
    """List pytest's arguments, apart from the paths. They are stored with the run."""
    targets: list[str] = _choose_setting(options.targets, defaults.targets, default=[])
    args = [
        *shlex.split(os.environ.get("PYTEST_ADDOPTS", "")),
        *defaults.args,
        *(f"--tvmci-target={target}" for target in targets),
        *options.args,
    ]
    if any(strip_credentials(argument) != argument for argument in args):
        raise UsageError(
            "one of pytest's arguments holds a password and would be stored; pass it with --env NAME"
        )
    return args


def _locate_test_path(cwd: Path, text: str) -> _TestPath:
    """Parse a path or a node id that is relative to `cwd`. Raises `UsageError` if its file does not exist."""
    name, separator, test_name = text.partition("::")
    path = Path(os.path.abspath(cwd / os.path.expanduser(name)))
    if not path.exists():
        sibling_names = os.listdir(path.parent) if path.parent.is_dir() else []
        suggestion = suggest_name(path.name, sibling_names, list_all=False)
        raise UsageError(f"there is no file or directory {name!r}{suggestion}")
    return _TestPath(path, separator + test_name)
