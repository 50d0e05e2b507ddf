"""Builds, tags and removes toolchains' images. Importing this module imports the Docker SDK."""

import asyncio
import contextlib
import logging
import os
import re
import shutil
import tempfile
from pathlib import Path

from tvmci_worker.host.containers import (
    IMAGE_FILES_DIRECTORY,
    find_image,
    get_docker_client,
    require_image,
    translate_docker_errors,
)
from tvmci_worker.host.toolchains.packages import PackageManager
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.json_codec import compute_fingerprint
from tvmci_worker.protocol.toolchain import InstallSpec

_MAX_LOG_LENGTH = 2_000
_logger = logging.getLogger(__name__)


class ImageBuilder:
    """Builds the image of `spec` from the files in docker/.

    `platform_key` stands for everything in the image but the toolchain's packages. It covers the bytes of
    those files, so any edit to them rebuilds every user's images. Methods raise `InfrastructureError`.
    """

    def __init__(self, spec: InstallSpec) -> None:
        self._dockerfile_name = "cuda.Dockerfile" if spec.cuda else "cpu.Dockerfile"
        self._file_names = (self._dockerfile_name, "entrypoint.py", "install.sh")
        contents_by_name = {name: (IMAGE_FILES_DIRECTORY / name).read_text() for name in self._file_names}
        [default_base_image] = re.findall("ARG BASE_IMAGE=(.*)", contents_by_name[self._dockerfile_name])
        base_image = spec.base_image or os.environ.get("TVMCI_BASE_IMAGE") or default_base_image
        self._base_image_id = require_image(base_image)
        self.platform_key = compute_fingerprint(self._base_image_id, contents_by_name)

    async def build_system_image(self) -> str:
        """Build the image as it is before the packages go in, and return its id."""
        with tempfile.TemporaryDirectory() as context_directory:
            return await asyncio.to_thread(self._run_build, Path(context_directory), {}, stage="system")

    async def build_toolchain_image(self, packages: PackageManager, lock_path: Path) -> str:
        """Build the image with the packages in `lock_path`, and return its id. It has no tag yet."""
        _logger.warning("Building its image, which takes half a minute or more")
        with tempfile.TemporaryDirectory(dir=lock_path.parent) as context_directory:
            site_directory = Path(context_directory, "site")
            await packages.install_packages(site_directory, ["--no-deps", "--requirements", lock_path])
            build_arguments = {"PYTHON_VERSION": packages.python_version}
            return await asyncio.to_thread(self._run_build, Path(context_directory), build_arguments)

    def _run_build(
        self, context_directory: Path, build_arguments: dict[str, str], stage: str | None = None
    ) -> str:
        for name in self._file_names:
            shutil.copy(IMAGE_FILES_DIRECTORY / name, context_directory)
        log = ""
        image_id = ""
        with translate_docker_errors("build the image"):
            events = get_docker_client().api.build(
                path=str(context_directory),
                dockerfile=self._dockerfile_name,
                buildargs={"BASE_IMAGE": self._base_image_id, **build_arguments},
                target=stage,
                rm=True,
                forcerm=True,
                decode=True,
                use_config_proxy=False,  # a proxy's URL can hold a password
            )
            for event in events:
                log += event.get("stream", "")
                image_id = event.get("aux", {}).get("ID", image_id)
                if "error" in event:
                    log_tail = log[-_MAX_LOG_LENGTH:]
                    raise InfrastructureError(f"cannot build the image: {event['error']}\n{log_tail}")
        return image_id


def tag_image(image_id: str, tag: str) -> None:
    """Give the image `tag`, which has the form REPOSITORY:VERSION."""
    with translate_docker_errors("tag the image"):
        get_docker_client().api.tag(image_id, *tag.split(":"))


def remove_image(tag: str) -> None:
    """Remove the image `tag`, if the engine has it."""
    if find_image(tag):
        with translate_docker_errors(f"remove the image {tag}"):
            get_docker_client().images.remove(tag)


def discard_image(image_id: str) -> None:
    """Remove an image that failed verification: by force, since its container may still be stopping."""
    with contextlib.suppress(InfrastructureError), translate_docker_errors("remove the image"):
        get_docker_client().images.remove(image_id, force=True)
