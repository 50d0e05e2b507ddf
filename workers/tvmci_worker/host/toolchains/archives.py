"""Packs an installed toolchain into one file, which other workers unpack instead of installing it again."""

import asyncio
import shutil
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.protocol.toolchain import Toolchain


async def create_archive(toolchain: Toolchain, cache: BlobCache) -> str:
    """Add the image or the packages of `toolchain` to `cache` as a tar file, and return its digest."""
    if toolchain.image:
        return await asyncio.to_thread(_archive_image, toolchain.image, cache)
    venv_directory = Path(toolchain.python).parents[1]
    return await asyncio.to_thread(_archive_venv, venv_directory, cache)


async def load_image_archive(archive_path: str) -> None:
    """Load the archive of an image into the Docker engine."""
    from tvmci_worker.host.containers import get_docker_client, translate_docker_errors

    with translate_docker_errors("load the image"), open(archive_path, "rb") as archive:
        await asyncio.to_thread(get_docker_client().images.load, archive)


async def unpack_venv_archive(archive_path: str, venv_directory: Path) -> None:
    """Create a virtual environment with the archive's packages.

    It uses tvmci's own Python, which Ray requires to have one version across the cluster.
    """
    venv.create(venv_directory, symlinks=True)
    await asyncio.to_thread(shutil.unpack_archive, archive_path, _get_site_packages(venv_directory), "tar")


def copy_atomically(source: str, destination: Path) -> None:
    """Copy the file `source`, so that no reader sees a partial `destination`."""
    with tempfile.TemporaryDirectory(dir=destination.parent) as temporary_directory:
        Path(shutil.copy(source, temporary_directory)).rename(destination)


def _archive_image(image_id: str, cache: BlobCache) -> str:
    from tvmci_worker.host.containers import get_docker_client, translate_docker_errors

    with translate_docker_errors("save the image"):
        return cache.add_chunks(get_docker_client().api.get_image(image_id))


def _archive_venv(venv_directory: Path, cache: BlobCache) -> str:
    def exclude_bytecode(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if "__pycache__" in member.name else member

    with tempfile.NamedTemporaryFile(dir=venv_directory.parent) as file:
        with tarfile.open(file.name, "w", dereference=True) as archive:
            archive.add(_get_site_packages(venv_directory), ".", filter=exclude_bytecode)
        return cache.add_file(file.name)


def _get_site_packages(venv_directory: Path) -> str:
    return sysconfig.get_path("purelib", "venv", {"base": str(venv_directory)})
