"""Lists TVM's releases or a branch's commits, and gives each its position on a track."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path

from tvmci.common.home import get_home
from tvmci.model.track import Revision
from tvmci.planning.install_specs import get_install_spec_at_revision
from tvmci_worker.host.commands import CommandError
from tvmci_worker.host.toolchains.packages import OWN_PYTHON_VERSION, PackageManager
from tvmci_worker.host.toolchains.repository import Commit
from tvmci_worker.host.toolchains.store import ToolchainStore
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.toolchain import InstallSpec

_FINAL_RELEASE = re.compile(r"(\d{1,3})\.(\d{1,3})\.(\d{1,3})(?:\.?post(\d{1,2}))?")
_VERSION_PART_BASE = 1_000
_MAX_RELEASE_COUNT = 1_000
_MAX_SUBJECT_LENGTH = 200


async def list_nightly_revisions(
    install_spec: InstallSpec, *, names: list[str], backfill_count: int, known: Sequence[Revision]
) -> list[Revision]:
    """Return the revisions in `names`; or without any, the newest and `backfill_count` earlier ones.

    `known` has the revisions of the track's nights, whose positions never change.
    Raises `UsageError` for a name that is not on the track's branch, or not a final release.
    """
    if install_spec.kind != "git":
        if not names:
            return await _list_releases(install_spec, max_count=backfill_count + 1)
        return [_parse_release(get_install_spec_at_revision(install_spec, name).source) for name in names]

    repository = ToolchainStore(get_home()).get_repository(install_spec)
    history = assign_positions(await repository.read_history(install_spec.revision), known)
    if not names:
        return select_daily_commits(history, backfill_count, known)
    revisions_by_hash = {revision.name: revision for revision in history}
    revisions = []
    for name in names:
        commit_hash = await repository.resolve_revision(
            get_install_spec_at_revision(install_spec, name).revision
        )
        if commit_hash not in revisions_by_hash:
            raise UsageError(f"{name} is not among the first parents of {install_spec.revision}")
        revisions.append(revisions_by_hash[commit_hash])
    return revisions


async def list_revisions_between(install_spec: InstallSpec, first: str, last: str) -> list[Revision]:
    """Return the revisions from `first` to `last`, both included. Commits follow first parents.

    Raises `UsageError` unless `first` comes before `last`.
    """
    if install_spec.kind == "git":
        repository = ToolchainStore(get_home()).get_repository(install_spec)
        history = assign_positions(await repository.read_history(last), known=[])
        rule = "GOOD must come before BAD, along first parents"
    else:
        releases = await _list_releases(
            replace(install_spec, source=last),
            max_count=_MAX_RELEASE_COUNT,
            oldest_position=_parse_release(first).position,
        )
        history = releases[::-1]
        rule = "GOOD must come before BAD"
    names = [revision.name for revision in history]
    if first not in names[:-1]:
        raise UsageError(f"{rule}, and {first} does not come before {last}")
    return history[names.index(first) :]


def assign_positions(history: Sequence[Commit], known: Sequence[Revision]) -> list[Revision]:
    """Number the commits of `history`, oldest first, around the positions of the `known` revisions.

    A commit comes one after its parent. After a history has been rewritten, the new commits come after every
    known revision, and a commit whose position a discarded one holds is left out.
    """
    known_positions = {revision.name: revision.position for revision in known}
    taken_positions = set(known_positions.values())
    known_indices = [index for index, commit in enumerate(history) if commit.hash in known_positions]
    first_new_index = max(known_indices, default=-1) + 1
    revisions = []
    position = 0
    for index, commit in enumerate(history):
        position = known_positions.get(commit.hash, position + 1)
        if index == first_new_index:
            position = max(position, max(taken_positions, default=0) + 1)
        if commit.hash in known_positions or position not in taken_positions:
            revision = Revision(
                position=position,
                name=commit.hash,
                committed_at=datetime.fromtimestamp(commit.timestamp_s, UTC),
                subject=commit.subject[:_MAX_SUBJECT_LENGTH],
            )
            revisions.append(revision)
    return revisions


def select_daily_commits(
    history: list[Revision], day_count: int, known: Sequence[Revision]
) -> list[Revision]:
    """Return the newest commit, then the last of each of the `day_count` earlier days that have commits.

    A day that has a `known` revision is represented by that one.
    """
    newest = history[-1]
    last_by_day = {_get_day(revision): revision for revision in history}
    del last_by_day[_get_day(newest)]
    earlier = sorted(last_by_day.values(), key=lambda revision: revision.position, reverse=True)
    known_by_day = {_get_day(revision): revision for revision in known}
    return [newest, *(known_by_day.get(_get_day(revision), revision) for revision in earlier[:day_count])]


def _get_day(revision: Revision) -> date | None:
    return revision.committed_at.date() if revision.committed_at else None


async def _list_releases(
    install_spec: InstallSpec, *, max_count: int, oldest_position: int = 0
) -> list[Revision]:
    """Return releases from the package index, newest first, from `install_spec.source` if it is set."""
    packages = PackageManager(OWN_PYTHON_VERSION, install_spec.indexes, wheels_only=True)
    version_bound = f"<={install_spec.source}" if install_spec.source else ""
    releases: list[Revision] = []
    with tempfile.TemporaryDirectory() as work_directory:
        while len(releases) < max_count:
            try:
                version = await packages.find_newest_release(version_bound, Path(work_directory))
            except UsageError:  # no release is within the bound
                if not releases:
                    raise
                break
            except CommandError as error:
                advice = "Without the index, `nightly --revision` can name a release."
                raise CommandError(f"{error}\n{advice}") from None
            releases.append(_parse_release(version))
            if releases[-1].position <= oldest_position:
                break
            version_bound = f"<{version}"
    return releases


def _parse_release(version: str) -> Revision:
    """A release's position follows from its version, so that a backfill needs no renumbering."""
    match = _FINAL_RELEASE.fullmatch(version)
    if not match:
        raise UsageError(f"nights follow final releases, and {version} is not one")
    major, minor, micro, post = match.groups()
    post_index = 0 if post is None else int(post) + 1
    position = 0
    for part in int(major), int(minor), int(micro), post_index:
        position = position * _VERSION_PART_BASE + part
    return Revision(position, version)
