"""Computes the names of toolchains' directories and images from all that determines their contents.

Changing what these functions return makes users install every toolchain again.
"""

import hashlib
import json
from collections.abc import Sequence

from tvmci_worker.host.toolchains.packages import is_wheel_file
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import compute_fingerprint
from tvmci_worker.protocol.toolchain import InstallSpec

_KEY_LENGTH = 12


def compute_short_key(*parts: object) -> str:
    """Return a fingerprint of `parts` that is short enough for a directory's name."""
    return compute_fingerprint(*parts)[:_KEY_LENGTH]


def compute_install_key(spec: InstallSpec, *, build_image_id: str | None, platform_key: str) -> str:
    """Return the id of the toolchain that the pinned `spec` installs.

    `platform_key` stands for what the packages are installed into: a Python version, or an image.
    Raises `UsageError` if a wheel file is unreadable.
    """
    contents = {
        "name": "",  # two names for the same contents share one install
        "kind": spec.kind,
        "source": "" if spec.kind == "wheel" else spec.source,  # a wheel counts by its digest, not its path
        "revision": spec.revision,
        "packages": spec.packages,
        "indexes": spec.indexes,
        "build": spec.build,
        "build_image": build_image_id,
        "build_env": spec.build_env,
        "isolation": spec.isolation,
        "base_image": None,  # its id is in `platform_key`
        "cuda": spec.cuda,
    }
    encoded_contents = strip_credentials(json.dumps(contents, sort_keys=True))
    return compute_short_key(encoded_contents, _hash_wheels([spec.source, *spec.packages]), platform_key)


def compute_image_tag(platform_key: str, lock: str, requirements: Sequence[str]) -> str:
    """Return the tag of the image with the packages in `lock`, which was resolved from `requirements`."""
    index_pins = [pin for pin in lock.splitlines() if "file://" not in pin]
    return "tvmci:" + compute_short_key(platform_key, index_pins, _hash_wheels(requirements))


def _hash_wheels(requirements: Sequence[str]) -> list[str]:
    """Hash the requirements that are wheel files, since a wheel can be rebuilt under the same name."""
    digests = []
    for path in filter(is_wheel_file, requirements):
        try:
            with open(path, "rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise UsageError(f"cannot read the wheel {path}: {error.strerror}") from None
    return digests
