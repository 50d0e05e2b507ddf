"""Stores a pytest project's files as one blob, for containers and workers, which cannot see its directory."""

import contextlib
import glob
import itertools
import logging
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tvmci.common.home import get_cache_size_bytes, get_home
from tvmci.common.units import format_bytes
from tvmci.planning.pytest_project import PYTEST_CONFIG_MARKERS
from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.protocol.errors import UsageError

_MAX_FILE_COUNT = 200_000
_MAX_TOTAL_BYTES = 2 << 30
_ALLOWED_HIDDEN_NAMES = frozenset((*PYTEST_CONFIG_MARKERS, ".coveragerc"))
_FIXED_MODIFICATION_TIME = 10**9

_logger = logging.getLogger(__name__)


def create_snapshot(root: Path, test_paths: list[Path], include_patterns: list[Path]) -> str:
    """Store the files under `root` as a tar archive in the cache, and return its digest.

    Hidden files are left out, since they hold secrets. So is what git ignores, except under `test_paths`.
    Whatever matches `include_patterns` is added regardless.

    Raises:
        UsageError: `root` contains the user's home or is too large, or a pattern matches nothing in it.
    """
    if Path.home().is_relative_to(root):
        raise UsageError(
            f"that would copy all of {root}; put a pytest.ini in the directory that the tests need"
        )
    walks = [_walk_tree(root, _PathFilter(root, test_paths).should_include)]
    for pattern in include_patterns:
        walks.extend(_walk_tree(match, lambda path: True) for match in _expand_pattern(pattern, root))
    paths = _collect_within_limits(root, itertools.chain.from_iterable(walks))
    return _store_archive(root, sorted(paths))


class _PathFilter:
    """Decides which paths under `root` belong in a snapshot by default."""

    def __init__(self, root: Path, test_paths: list[Path]) -> None:
        self._root = root
        self._test_paths = [path for path in test_paths if path != root]
        self._tvmci_home = get_home()
        self._ignored_paths: dict[Path, set[Path]] = {}  # by the directory that they were looked up for

    def should_include(self, path: Path) -> bool:
        """Return whether to include `path`. A link is included only if its target would be."""
        if self._is_excluded(path):
            return False
        if not path.is_symlink():
            return True
        target = path.resolve()
        if not target.is_relative_to(self._root):
            _logger.warning(
                "The link %s leads out of the project, so it is not sent. --include sends it.", path
            )
            return False
        return not any(
            self._is_excluded(ancestor)
            for ancestor in (target, *target.parents)
            if self._root in ancestor.parents
        )

    def _is_excluded(self, path: Path) -> bool:
        is_hidden = path.name.startswith(".") and path.name not in _ALLOWED_HIDDEN_NAMES
        if is_hidden or path == self._tvmci_home:
            return True
        is_requested = any(
            path.is_relative_to(test_path) or test_path.is_relative_to(path) for test_path in self._test_paths
        )
        return not is_requested and path in self._get_ignored_paths(path.parent)

    def _get_ignored_paths(self, directory: Path) -> set[Path]:
        """Return what git ignores in the repository of `directory`. A submodule has its own rules."""
        if directory not in self._ignored_paths:
            if directory == self._root or (directory / ".git").exists():
                self._ignored_paths[directory] = _list_ignored_paths(directory)
            else:
                self._ignored_paths[directory] = self._get_ignored_paths(directory.parent)
        return self._ignored_paths[directory]


def _list_ignored_paths(directory: Path) -> set[Path]:
    """List what git ignores under `directory`. Raises `UsageError` if git fails."""
    if not any((ancestor / ".git").exists() for ancestor in (directory, *directory.parents)):
        return set()
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    process = subprocess.run(command, cwd=directory, capture_output=True)
    if process.returncode:
        reason = process.stderr.decode(errors="replace").strip()
        raise UsageError(f"cannot tell what git ignores in {directory}: {reason}")
    return {directory / os.fsdecode(name) for name in process.stdout.split(b"\0") if name}


def _expand_pattern(pattern: Path, root: Path) -> list[Path]:
    matches = [Path(os.path.abspath(match)) for match in glob.glob(str(pattern), recursive=True)]
    if not matches or not all(match.is_relative_to(root) for match in matches):
        raise UsageError(f"{pattern} is to be included, but matches nothing in {root}")
    return matches


def _walk_tree(
    path: Path, should_include: Callable[[Path], bool], ancestors: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Yield `path` and what is under it, without bytecode caches and virtual environments.

    Links are followed, unless they lead back to one of `ancestors`, the resolved directories above `path`.
    """
    if path.is_file():
        yield path
    elif path.is_dir():
        yield path
        resolved_path = path.resolve()
        if any(ancestor.is_relative_to(resolved_path) for ancestor in ancestors):
            return
        for child in path.iterdir():
            if child.name != "__pycache__" and should_include(child) and not (child / "pyvenv.cfg").exists():
                yield from _walk_tree(child, should_include, (*ancestors, resolved_path))


def _collect_within_limits(root: Path, paths: Iterable[Path]) -> set[Path]:
    """Collect `paths`, and raise `UsageError` as soon as they are too many or too large."""
    collected_paths = set()
    total_bytes = 0
    for path in paths:
        collected_paths.add(path)
        total_bytes += path.stat().st_size
        if total_bytes > _MAX_TOTAL_BYTES or len(collected_paths) > _MAX_FILE_COUNT:
            limits = f"{format_bytes(_MAX_TOTAL_BYTES)} or {_MAX_FILE_COUNT:,} files"
            raise UsageError(f"{root} holds more than {limits}; have git ignore what the tests do not need")
    return collected_paths


def _store_archive(root: Path, paths: list[Path]) -> str:
    home = get_home()
    with (
        contextlib.closing(BlobCache(home / "cache", get_cache_size_bytes())) as cache,
        tempfile.NamedTemporaryFile(dir=home) as file,
    ):
        with tarfile.open(file.name, "w", format=tarfile.GNU_FORMAT) as archive:
            for path in paths:
                _add_to_archive(archive, path, root)
        return cache.add_file(file.name)


def _add_to_archive(archive: tarfile.TarFile, path: Path, root: Path) -> None:
    """Add `path` without its times or owner, so that equal directories have equal digests."""
    member = tarfile.TarInfo(str(path.relative_to(root)))
    member.mode = 0o755 if os.access(path, os.X_OK) else 0o644
    member.mtime = _FIXED_MODIFICATION_TIME
    if path.is_dir():
        member.type = tarfile.DIRTYPE
        archive.addfile(member)
        return
    member.size = path.stat().st_size
    with open(path, "rb") as file:
        archive.addfile(member, file)
