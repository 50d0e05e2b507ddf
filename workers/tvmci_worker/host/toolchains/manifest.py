"""The record of an installed toolchain, and its form in toolchain.json."""

import json
from dataclasses import dataclass
from pathlib import Path

from tvmci_worker.protocol.json_codec import JsonObject

MANIFEST_NAME = "toolchain.json"


@dataclass(frozen=True)
class ToolchainManifest:
    """Describes a toolchain that tvmci has installed and verified."""

    id: str  # the name of its directory
    name: str  # what the user called it at its first install
    version: str  # TVM's
    commit: str | None
    image_tag: str | None
    wheels_directory: str | None  # of a source build, relative to the store's root
    installed_at: str  # in ISO 8601


@dataclass(frozen=True)
class ToolchainOrigin:
    """Identifies one installation, so that another worker can adopt exactly that one."""

    image: str | None  # its id
    manifest: ToolchainManifest | None  # the user's own images and interpreters have none
    lock: str  # the pinned version of every package


def encode_manifest(manifest: ToolchainManifest) -> JsonObject:
    """Return `manifest` as it is stored, and as `tvmci toolchain list --json` shows it."""
    return {
        "id": manifest.id,
        "name": manifest.name,
        "version": manifest.version,
        "commit": manifest.commit,
        "image": manifest.image_tag,
        "wheels": manifest.wheels_directory,
        "installed_at": manifest.installed_at,
    }


def read_manifest(directory: Path) -> ToolchainManifest:
    """Read the manifest of the toolchain in `directory`. Raises `FileNotFoundError` if there is none."""
    stored = json.loads((directory / MANIFEST_NAME).read_text())
    return ToolchainManifest(
        id=stored["id"],
        name=stored["name"],
        version=stored["version"],
        commit=stored["commit"],
        image_tag=stored["image"],
        wheels_directory=stored["wheels"],
        installed_at=stored["installed_at"],
    )


def write_manifest(directory: Path, manifest: ToolchainManifest) -> None:
    """Write `manifest` atomically, since its presence marks the install in `directory` as complete."""
    partial_path = directory / "partial"
    partial_path.write_text(json.dumps(encode_manifest(manifest)))
    partial_path.rename(directory / MANIFEST_NAME)
