"""Installs one toolchain into an empty directory: as a virtual environment, or as an image."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from tvmci_worker.host.toolchains.install_keys import compute_image_tag
from tvmci_worker.host.toolchains.manifest import ToolchainManifest, write_manifest
from tvmci_worker.host.toolchains.packages import OWN_PYTHON_VERSION, PackageManager
from tvmci_worker.host.toolchains.repository import Repository
from tvmci_worker.host.toolchains.source_build import SourceBuild
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.toolchain import InstallSpec, Toolchain

if TYPE_CHECKING:
    from tvmci_worker.host.toolchains.images import ImageBuilder

LOCK_NAME = "lock.txt"
VENV_NAME = "venv"
IMAGE_PYTHON = "python3"  # the interpreter in any image

# Runs a tiny job in a toolchain, and returns its TVM's version. Raises `InfrastructureError` if that fails.
type VerifyToolchain = Callable[[Toolchain], Awaitable[str]]


@dataclass(frozen=True, kw_only=True)
class Installer:
    """The steps of one install. `ToolchainStore` provides the directory, and holds its lock."""

    spec: InstallSpec  # pinned to a release, a wheel or a commit
    directory: Path
    repository: Repository | None  # for a git revision
    build_image_id: str | None
    image_builder: ImageBuilder | None  # for a toolchain whose jobs run in containers

    async def install_toolchain(
        self, initial: Toolchain, verify: VerifyToolchain, rollback: contextlib.ExitStack
    ) -> Toolchain:
        """Install and verify the toolchain, and write its manifest last.

        Returns `initial` with its interpreter, image and commit. What must be undone outside the directory
        if the install fails is pushed onto `rollback`.
        """
        image_id = (
            await self.image_builder.build_system_image() if self.image_builder else self.build_image_id
        )
        packages = await self._create_package_manager(image_id)

        toolchain = initial
        wheels_directory = None
        if self.repository:
            build = SourceBuild(self.repository, self.spec, self.build_image_id or image_id, packages)
            wheels_path = await build.build_wheels()
            wheels_directory = str(wheels_path.relative_to(self.directory.parent))
            tvm_requirements = sorted(map(str, wheels_path.iterdir()))
            toolchain = replace(toolchain, commit=self.spec.revision)
        elif self.spec.kind == "wheel":
            tvm_requirements = [self.spec.source]
        else:
            tvm_requirements = [f"apache-tvm=={self.spec.source}"]

        lock = await packages.resolve_lock(tvm_requirements, self.spec.packages, self.directory)
        lock_path = self.directory / LOCK_NAME
        lock_path.write_text(lock)
        if self.image_builder:
            tag = compute_image_tag(
                self.image_builder.platform_key, lock, tvm_requirements + self.spec.packages
            )
            image_id = await self._find_or_build_image(self.image_builder, tag, packages, rollback)
            toolchain = replace(toolchain, python=IMAGE_PYTHON, image=image_id, tag=tag)
        else:
            python = await packages.create_venv(self.directory / VENV_NAME, lock_path)
            toolchain = replace(toolchain, python=str(python))
        lock_path.write_text(strip_credentials(lock))

        version = await verify(toolchain)
        self._commit_install(toolchain, version, wheels_directory)
        return toolchain

    async def _create_package_manager(self, image_id: str | None) -> PackageManager:
        """A toolchain that is built or run in an image uses that image's Python, and is not trusted."""
        if not image_id:
            return PackageManager(OWN_PYTHON_VERSION, self.spec.indexes, wheels_only=False)
        from tvmci_worker.host.containers import detect_python_version

        return PackageManager(await detect_python_version(image_id), self.spec.indexes, wheels_only=True)

    async def _find_or_build_image(
        self, builder: ImageBuilder, tag: str, packages: PackageManager, rollback: contextlib.ExitStack
    ) -> str:
        from tvmci_worker.host.containers import find_image
        from tvmci_worker.host.toolchains.images import discard_image

        if image_id := find_image(tag):
            return image_id
        image_id = await builder.build_toolchain_image(packages, self.directory / LOCK_NAME)
        rollback.callback(discard_image, image_id)
        return image_id

    def _commit_install(self, toolchain: Toolchain, version: str, wheels_directory: str | None) -> None:
        """Tag the image and write the manifest, which make the verified toolchain visible to other runs."""
        if toolchain.image and toolchain.tag:
            from tvmci_worker.host.toolchains.images import tag_image

            tag_image(toolchain.image, toolchain.tag)
        manifest = ToolchainManifest(
            id=self.directory.name,
            name=self.spec.name,
            version=version,
            commit=toolchain.commit,
            image_tag=toolchain.tag,
            wheels_directory=wheels_directory,
            installed_at=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        write_manifest(self.directory, manifest)
