"""Resolves, lists and checks out revisions of a git repository."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tvmci_worker.host.commands import CommandError, run_command
from tvmci_worker.host.locks import hold_file_lock
from tvmci_worker.host.toolchains.install_keys import compute_short_key
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import UsageError

FFI_SUBMODULE = "3rdparty/tvm-ffi"
# Under a git hook these variables point at the caller's repository, and a forced checkout would go there.
_REPOSITORY_VARIABLE = re.compile(
    r"GIT_(DIR|\w*WORK_TREE|INDEX_FILE|COMMON_DIR|\w*OBJECT_DIRECTOR\w+|PREFIX|\w+_FILE|NAMESPACE)"
)
_CREDENTIAL_HELPER = (
    '!f() { printf "username=%s\\npassword=%s\\n" "$TVMCI_GIT_USER" "$TVMCI_GIT_PASSWORD"; }; f'
)
_FETCH_ALL_ARGUMENTS = ("--prune", "+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*")


@dataclass(frozen=True)
class Commit:
    """One entry of a repository's history."""

    hash: str
    timestamp_s: int  # the committer's date, since the epoch
    subject: str


def create_git_env() -> dict[str, str]:
    """Return an environment in which git neither prompts nor acts on the caller's repository."""
    env = {name: value for name, value in os.environ.items() if not _REPOSITORY_VARIABLE.fullmatch(name)}
    env["GIT_TERMINAL_PROMPT"] = "0"
    return env


async def find_checkout_commit(package_directory: Path) -> str | None:
    """Return the commit of the checkout that tracks the package, with `-dirty` if it is modified, or None."""
    env = create_git_env()
    check_tracked = ["git", "ls-files", "--error-unmatch", "__init__.py"]
    describe_head = ["git", "describe", "--always", "--dirty", "--exclude=*", "--abbrev=40"]
    try:
        await run_command(check_tracked, env=env, cwd=package_directory)
        return await run_command(describe_head, env=env, cwd=package_directory)
    except CommandError:
        return None


class Repository:
    """tvmci's clone of the repository at `url`, in a directory under `root`.

    Git works only in `checkout`, which no build in a container can write to: builds get a copy.
    Methods raise `CommandError` if git fails.
    """

    def __init__(self, root: Path, url: str) -> None:
        self.url = strip_credentials(url)
        self.directory = root / compute_short_key(self.url)
        self.checkout = self.directory / "checkout"
        self._env = create_git_env()
        if url != self.url:
            self._configure_credentials(url)

    def hold_lock(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Keep other tasks and processes out of the clone for the duration of a block."""
        return hold_file_lock(self.directory.with_suffix(".lock"), self.url)

    async def resolve_revision(self, revision: str) -> str:
        """Return the commit that a branch, tag, ref or hash stands for now. Raises `UsageError` if none."""
        if re.fullmatch("[0-9a-f]{40}", revision):
            return revision
        local_path = self.url.removeprefix("file://")
        if os.path.isdir(local_path):
            await self._run_git("rev-parse", "--git-dir", cwd=Path(local_path))  # fails unless a repository
            commit = await self._find_commit(revision, cwd=Path(local_path))
        else:
            commit = await self._find_remote_ref(revision) or await self._find_in_clone(revision)
        if not commit:
            raise UsageError(f"{self.url} has no revision {revision!r}")
        return commit

    async def read_history(self, revision: str) -> list[Commit]:
        """Return the commits along the first parents of `revision`, the oldest first."""
        newest_commit = await self.resolve_revision(revision)
        # The period keeps an empty subject's separator from being stripped as whitespace.
        options = ["--first-parent", "--reverse", "--no-show-signature", "--format=%H %ct %s."]
        async with self.hold_lock():
            await self._fetch_commit(newest_commit)
            log = await self._run_git("log", *options, newest_commit)
        commits = []
        for line in log.split("\n"):
            commit_hash, timestamp, subject = line.split(" ", 2)
            commits.append(Commit(commit_hash, int(timestamp), subject.removesuffix(".")))
        return commits

    async def check_out_commit(self, commit: str, *, with_all_submodules: bool) -> None:
        """Make `checkout` hold exactly `commit`. The caller must be inside `hold_lock`."""
        await self._fetch_commit(commit)
        with contextlib.suppress(CommandError):  # a build may have rewritten the index for its copy
            await self._run_git("update-index", "-q", "--refresh")
        await self._run_git("checkout", "--quiet", "--force", "--detach", commit)
        await self._run_git("clean", "-ffdxq")
        # apache/tvm's other submodules are large, and only its optional backends use them.
        needs_only_ffi = not with_all_submodules and (self.checkout / FFI_SUBMODULE).is_dir()
        submodules = [FFI_SUBMODULE] if needs_only_ffi else []
        await self._run_git("submodule", "--quiet", "sync", "--recursive")
        await self._run_git("submodule", "--quiet", "update", "--init", "--recursive", *submodules)
        # This updates those that other builds have initialized.
        await self._run_git("submodule", "--quiet", "update", "--recursive")

    def _configure_credentials(self, url_with_credentials: str) -> None:
        """Pass the URL's user and password through a helper, so that they reach neither `ps` nor a file."""
        url_parts = urlsplit(url_with_credentials)
        config_key = f"credential.{url_parts.scheme}://{urlsplit(self.url).netloc}.helper"
        self._add_config(config_key, "")  # switches the user's own helpers off
        self._add_config(config_key, _CREDENTIAL_HELPER)
        self._env["TVMCI_GIT_USER"] = unquote(url_parts.username or "")
        self._env["TVMCI_GIT_PASSWORD"] = unquote(url_parts.password or "")

    def _add_config(self, key: str, value: str) -> None:
        index = int(self._env.get("GIT_CONFIG_COUNT", 0))
        self._env[f"GIT_CONFIG_KEY_{index}"] = key
        self._env[f"GIT_CONFIG_VALUE_{index}"] = value
        self._env["GIT_CONFIG_COUNT"] = str(index + 1)

    async def _find_remote_ref(self, revision: str) -> str | None:
        """Look `revision` up among the remote's refs, in git's order of precedence, without fetching."""
        listing = await self._run_git("ls-remote", self.url, revision, f"{revision}^{{}}", cwd=Path("/"))
        commit_by_ref = {}
        for line in listing.splitlines():
            commit, ref, *_ = line.split()
            commit_by_ref[ref] = commit
        for prefix in "", "refs/", "refs/tags/", "refs/heads/":
            for suffix in "^{}", "":  # an annotated tag's commit is listed with the first
                ref = prefix + revision + suffix
                if ref in commit_by_ref:
                    return commit_by_ref[ref]
        return None

    async def _find_in_clone(self, revision: str) -> str | None:
        """Fetch, and resolve what is not a ref, such as `main~1` or an abbreviated hash."""
        candidates = [f"refs/tags/{revision}", f"origin/{revision}"]
        if re.match("[0-9a-f]{4}", revision):
            candidates.append(revision)
        async with self.hold_lock():
            await self._fetch_refs(*_FETCH_ALL_ARGUMENTS)
            for candidate in candidates:
                if commit := await self._find_commit(candidate):
                    return commit
        return None

    async def _find_commit(self, revision: str, cwd: Path | None = None) -> str | None:
        try:
            return await self._run_git("rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}", cwd=cwd)
        except CommandError:
            return None

    async def _fetch_commit(self, commit: str) -> None:
        await self._fetch_refs(*_FETCH_ALL_ARGUMENTS)
        if await self._find_commit(commit):
            return
        try:
            await self._fetch_refs(commit)  # a pull request's head is on no branch
        except CommandError:
            raise UsageError(f"{self.url} has no commit {commit}") from None

    async def _fetch_refs(self, *arguments: str) -> None:
        if not (self.checkout / ".git/HEAD").exists():
            self.checkout.mkdir(parents=True, exist_ok=True)
            await self._run_git("init", "--quiet")
        # The caller holds the clone's lock, so any lock of git's was left by a git that was killed.
        for stale_lock in self.checkout.glob(".git/**/*.lock"):
            stale_lock.unlink()
        await self._run_git("config", "remote.origin.url", self.url)
        await self._run_git("fetch", "--quiet", "--no-recurse-submodules", "origin", *arguments)
        with contextlib.suppress(CommandError):
            await self._run_git("remote", "set-head", "origin", "--auto")

    async def _run_git(self, subcommand: str, *arguments: str, cwd: Path | None = None) -> str:
        return await run_command(
            ["git", subcommand, *arguments],
            error_message=f"git {subcommand} failed for {self.url}",
            env=self._env,
            cwd=cwd or self.checkout,
        )
