"""The toolchains that tvmci has installed under its home directory. Any number of processes can share them.

    toolchains/ID/          toolchain.json, lock.txt and, unless the toolchain is an image, venv/
    toolchains/ID.lock      locked while ID is being installed
    toolchains/ID.use       locked, in shared mode, by each store that has handed ID out
    toolchains/sources/     clones of git repositories, with their build caches and wheels
    toolchains/shipped/     wheels that a cluster's clients sent

A directory counts as a toolchain only once it holds its manifest.
"""

import contextlib
import fcntl
import logging
import os
import shutil
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

from tvmci_worker.host.locks import hold_file_lock, try_lock
from tvmci_worker.host.toolchains.archives import load_image_archive, unpack_venv_archive
from tvmci_worker.host.toolchains.install_keys import compute_install_key, compute_short_key
from tvmci_worker.host.toolchains.installer import (
    IMAGE_PYTHON,
    LOCK_NAME,
    VENV_NAME,
    Installer,
    VerifyToolchain,
)
from tvmci_worker.host.toolchains.manifest import (
    MANIFEST_NAME,
    ToolchainManifest,
    ToolchainOrigin,
    read_manifest,
    write_manifest,
)
from tvmci_worker.host.toolchains.packages import OWN_PYTHON_VERSION
from tvmci_worker.host.toolchains.releases import convert_to_release
from tvmci_worker.host.toolchains.repository import Repository
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.toolchain import InstallSpec, Toolchain

_logger = logging.getLogger(__name__)


class ToolchainInUseError(UsageError):
    """A toolchain cannot be removed, because a run is using it."""


class ToolchainStore:
    """Installs, lists and removes toolchains. Those that it hands out cannot be removed until `close`."""

    def __init__(self, home: Path) -> None:
        self.root = home / "toolchains"
        self._use_locks: dict[Path, int] = {}  # descriptors, by a toolchain's directory
        self._directories: dict[str, Path] = {}  # by a toolchain's image or interpreter

    async def install_toolchain(
        self, spec: InstallSpec, initial: Toolchain, verify: VerifyToolchain
    ) -> Toolchain:
        """Return `initial` with the interpreter, image and commit of `spec`, installing it if necessary.

        Raises `UsageError` if `spec` names something that does not exist, and `InfrastructureError` if the
        install or `verify` fails.
        """
        if spec.kind == "python" and spec.isolation == "process":
            return replace(initial, python=spec.source)
        image_builder = None
        build_image_id = None
        if spec.isolation == "docker" or spec.build_image:
            from tvmci_worker.host.containers import require_image
            from tvmci_worker.host.toolchains.images import ImageBuilder

            if spec.kind == "docker":
                return replace(
                    initial, python=IMAGE_PYTHON, image=require_image(spec.source), tag=spec.source
                )
            image_builder = ImageBuilder(spec) if spec.isolation == "docker" else None
            build_image_id = spec.build_image and require_image(spec.build_image)

        spec = await self._pin_spec(spec)
        platform_key = image_builder.platform_key if image_builder else OWN_PYTHON_VERSION
        key = compute_install_key(spec, build_image_id=build_image_id, platform_key=platform_key)
        installer = Installer(
            spec=spec,
            directory=self.root / key,
            repository=self.get_repository(spec) if spec.kind == "git" else None,
            build_image_id=build_image_id,
            image_builder=image_builder,
        )
        toolchain = await self._find_or_install(installer, initial, verify)
        self._directories[toolchain.image or toolchain.python] = installer.directory
        return toolchain

    def get_origin(self, toolchain: Toolchain) -> ToolchainOrigin:
        """Describe `toolchain`, which `install_toolchain` returned, for another store's `adopt_toolchain`."""
        directory = self._directories.get(toolchain.image or toolchain.python)
        if not directory:
            return ToolchainOrigin(toolchain.image, manifest=None, lock="")
        manifest = replace(read_manifest(directory), wheels_directory=None)  # the wheels stay on this machine
        return ToolchainOrigin(toolchain.image, manifest, (directory / LOCK_NAME).read_text())

    async def adopt_toolchain(
        self, origin: ToolchainOrigin, initial: Toolchain, fetch_archive: Callable[[], Awaitable[str]]
    ) -> Toolchain:
        """Return `initial` as exactly the toolchain that another worker installed.

        `fetch_archive` returns the path of the toolchain's archive. It is called only if that is needed.
        """
        if origin.image:
            from tvmci_worker.host.containers import find_image

            if not find_image(origin.image):
                await load_image_archive(await fetch_archive())
        manifest = origin.manifest
        if not manifest:
            return replace(initial, python=IMAGE_PYTHON, image=origin.image)

        directory = self.root / manifest.id
        installed = _find_installed(directory, initial)
        if installed and (
            installed.image != origin.image or (directory / LOCK_NAME).read_text() != origin.lock
        ):
            # The same spec was resolved to other packages here, so keep both.
            directory = self.root / compute_short_key(manifest.id, origin.image, origin.lock)
        self._mark_in_use(directory)
        async with hold_file_lock(directory.with_suffix(".lock"), initial.name):
            if not _find_installed(directory, initial):
                with self._create_directory(directory):
                    if origin.image and manifest.image_tag:
                        from tvmci_worker.host.toolchains.images import tag_image

                        tag_image(origin.image, manifest.image_tag)
                    else:
                        await unpack_venv_archive(await fetch_archive(), directory / VENV_NAME)
                    (directory / LOCK_NAME).write_text(origin.lock)
                    write_manifest(directory, replace(manifest, id=directory.name))
        toolchain = _find_installed(directory, initial)
        assert toolchain
        return replace(toolchain, image=origin.image)

    def get_repository(self, spec: InstallSpec) -> Repository:
        """Return the clone of the repository that the git `spec` names."""
        return Repository(self.root / "sources", spec.source)

    def get_shipped_wheel_path(self, digest: str, file_name: str) -> Path:
        """Return where to keep a wheel that a client sent. Installers need its original `file_name`."""
        return self.root / "shipped" / digest / file_name

    def list_manifests(self) -> list[ToolchainManifest]:
        """Return the manifest of each installed toolchain, the oldest first."""
        self._remove_incomplete_installs()
        manifests = [read_manifest(path.parent) for path in self.root.glob(f"*/{MANIFEST_NAME}")]
        return sorted(manifests, key=lambda manifest: manifest.installed_at)

    def remove_toolchain(self, manifest: ToolchainManifest) -> None:
        """Remove a toolchain, with its image and wheels unless another has them too.

        Raises `ToolchainInUseError` if any store, this one included, has handed it out and is still open.
        """
        directory = self.root / manifest.id
        with open(directory.with_suffix(".use")) as use_file:
            if not try_lock(use_file.fileno(), exclusive=True):
                raise ToolchainInUseError(
                    f"a run is using the toolchain {manifest.name}; remove it when that has ended"
                )
            others = [other for other in self.list_manifests() if other != manifest]
            if manifest.image_tag and manifest.image_tag not in {other.image_tag for other in others}:
                from tvmci_worker.host.toolchains.images import remove_image

                remove_image(manifest.image_tag)
            wheels_directory = manifest.wheels_directory
            if wheels_directory and wheels_directory not in {other.wheels_directory for other in others}:
                shutil.rmtree(self.root / wheels_directory, ignore_errors=True)
            (directory / MANIFEST_NAME).unlink()
            shutil.rmtree(directory, ignore_errors=True)

    def release_commits(self, commits: Collection[str]) -> None:
        """Stop using the toolchains that `remove_commits(commits)` would remove."""
        for manifest in self._list_commit_manifests(commits):
            descriptor = self._use_locks.pop(self.root / manifest.id, None)
            if descriptor is not None:
                os.close(descriptor)

    def remove_commits(self, commits: Collection[str]) -> None:
        """Remove the toolchains that were installed as NAME@COMMIT for `commits`, except those in use."""
        for manifest in self._list_commit_manifests(commits):
            with contextlib.suppress(ToolchainInUseError):
                self.remove_toolchain(manifest)

    def remove_sources(self) -> None:
        """Remove the wheels that clients sent, and the clones and build caches that no build is using."""
        shutil.rmtree(self.root / "shipped", ignore_errors=True)
        for directory in _lock_idle_directories(self.root / "sources"):
            shutil.rmtree(directory, ignore_errors=True)

    def close(self) -> None:
        """Allow the toolchains that this store has handed out to be removed."""
        for descriptor in self._use_locks.values():
            os.close(descriptor)
        self._use_locks.clear()

    async def _pin_spec(self, spec: InstallSpec) -> InstallSpec:
        """Replace what can change its meaning: a branch by its commit, an interpreter by its release."""
        if spec.kind == "git":
            return replace(spec, revision=await self.get_repository(spec).resolve_revision(spec.revision))
        if spec.kind == "python":
            return await convert_to_release(spec)
        return spec

    async def _find_or_install(
        self, installer: Installer, initial: Toolchain, verify: VerifyToolchain
    ) -> Toolchain:
        directory = installer.directory
        self._mark_in_use(directory)
        if toolchain := _find_installed(directory, initial):
            return toolchain
        async with hold_file_lock(directory.with_suffix(".lock"), installer.spec.name):
            if toolchain := _find_installed(directory, initial):  # the lock's last holder installed it
                return toolchain
            destination = " in an image" if installer.image_builder else ""
            _logger.warning("Installing the toolchain %s%s", installer.spec.name, destination)
            with self._create_directory(directory) as rollback:
                return await installer.install_toolchain(initial, verify, rollback)

    def _mark_in_use(self, directory: Path) -> None:
        if directory not in self._use_locks:
            self.root.mkdir(parents=True, exist_ok=True)
            self._use_locks[directory] = os.open(directory.with_suffix(".use"), os.O_RDONLY | os.O_CREAT)
            fcntl.flock(self._use_locks[directory], fcntl.LOCK_SH)

    @contextlib.contextmanager
    def _create_directory(self, directory: Path) -> Iterator[contextlib.ExitStack]:
        """Create `directory`, empty. If the block fails, remove it and unwind the yielded stack."""
        self._remove_incomplete_installs()
        (directory / MANIFEST_NAME).unlink(missing_ok=True)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        with contextlib.ExitStack() as rollback:
            rollback.callback(shutil.rmtree, directory, ignore_errors=True)
            yield rollback
            rollback.pop_all()

    def _remove_incomplete_installs(self) -> None:
        """Remove what killed installs have left."""
        for directory in _lock_idle_directories(self.root):
            if not (directory / MANIFEST_NAME).exists():
                shutil.rmtree(directory, ignore_errors=True)

    def _list_commit_manifests(self, commits: Collection[str]) -> list[ToolchainManifest]:
        """A toolchain that the user installed under a branch's name is not included."""
        return [
            manifest
            for manifest in self.list_manifests()
            if manifest.commit in commits and manifest.name.endswith(f"@{manifest.commit}")
        ]


def _find_installed(directory: Path, initial: Toolchain) -> Toolchain | None:
    """Return `initial` as the toolchain in `directory`, if it is complete and has its image or Python."""
    if not (directory / MANIFEST_NAME).exists():
        return None
    manifest = read_manifest(directory)
    if manifest.image_tag:
        from tvmci_worker.host.containers import find_image

        image_id = find_image(manifest.image_tag)
        if not image_id:
            return None
        return replace(
            initial, python=IMAGE_PYTHON, image=image_id, tag=manifest.image_tag, commit=manifest.commit
        )
    python = directory / VENV_NAME / "bin/python"
    if not python.exists():  # it is a link, to a Python that may have been removed
        return None
    return replace(initial, python=str(python), commit=manifest.commit)


def _lock_idle_directories(parent: Path) -> Iterator[Path]:
    """Yield each directory in `parent` whose NAME.lock is free, and hold that lock until the next one."""
    for lock_path in parent.glob("*.lock"):
        with open(lock_path) as lock_file:
            if try_lock(lock_file.fileno(), exclusive=True):
                yield lock_path.with_suffix("")
