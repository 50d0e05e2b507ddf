"""Makes a submission independent of the client's file system, by uploading the files that it names."""

import logging
import os
import re
from dataclasses import dataclass, replace

from tvmci.cluster.submission import Submission
from tvmci.common.home import get_blob_path
from tvmci.common.text import format_count
from tvmci.common.units import format_bytes
from tvmci.model.job import Pipeline, Workload
from tvmci.model.toolchain import ToolchainSource
from tvmci.planning.run_spec import RunSpec
from tvmci.planning.workload_files import compute_file_digest
from tvmci.workflows.event_loop import run_in_private_loop
from tvmci_worker.host.toolchains.packages import is_wheel_file
from tvmci_worker.host.toolchains.releases import convert_to_release
from tvmci_worker.node.head_connection import BlobStoreName, HeadConnection
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.toolchain import InstallSpec

_LOCAL_LOCATION_PATTERN = re.compile("/|file:")
_MIN_REPORTED_UPLOAD_BYTES = 50 << 20
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PortableInstallSpec:
    """An install spec that names nothing on this machine, and the paths of its wheels by their digests."""

    spec: InstallSpec
    wheel_paths: dict[str, str]


def upload_submission_files(head: HeadConnection, submission: Submission) -> Submission:
    """Upload the files of `submission` that the head lacks, and return it with portable toolchains.

    One without a spec refers to a stored run, whose files and toolchains the head has already.

    Raises `UsageError` if a toolchain cannot be sent.
    """
    if not submission.spec:
        return submission
    paths_by_digest = _list_spec_files(submission.spec)

    def make_source_portable(source: ToolchainSource) -> ToolchainSource:
        portable = make_install_spec_portable(source.spec.install)
        paths_by_digest.update(portable.wheel_paths)
        return replace(source, spec=replace(source.spec, install=portable.spec))

    sources = submission.sources.map_values(make_source_portable)
    missing_paths = head.find_missing_blobs(BlobStoreName.UPLOADS, paths_by_digest)
    total_bytes = sum(map(os.path.getsize, missing_paths.values()))
    if total_bytes > _MIN_REPORTED_UPLOAD_BYTES:
        _logger.warning("Sending %s, %s", format_count(len(missing_paths), "file"), format_bytes(total_bytes))
    head.upload_blobs(BlobStoreName.UPLOADS, missing_paths)
    return replace(submission, sources=sources)


def make_install_spec_portable(spec: InstallSpec) -> PortableInstallSpec:
    """Replace the toolchain `current` with its release, and each wheel's path with its digest.

    Raises `UsageError` if `spec` needs any other local path, or a wheel is unreadable.
    """
    check_install_spec_portable(spec)
    if spec.kind == "python":
        current_spec = spec
        spec = run_in_private_loop(lambda _: convert_to_release(current_spec))
    wheel_paths = {}

    def replace_wheel_path(requirement: str) -> str:
        if not is_wheel_file(requirement):
            return requirement
        if not os.access(requirement, os.R_OK):
            raise UsageError(f"cannot read the wheel {requirement}")
        digest = compute_file_digest(requirement)
        wheel_paths[digest] = requirement
        return f"blob:{digest}/{os.path.basename(requirement)}"  # a worker parses UPLOADED_WHEEL_PATTERN

    source = replace_wheel_path(spec.source)
    packages = [replace_wheel_path(package) for package in spec.packages]
    return PortableInstallSpec(replace(spec, source=source, packages=packages), wheel_paths)


def check_install_spec_portable(spec: InstallSpec) -> None:
    """Raise `UsageError` if `spec` needs a local interpreter, repository or package index."""

    def create_error(path: str, advice: str) -> UsageError:
        return UsageError(
            f"the toolchain {spec.name} needs {path}, which is a path on this machine; {advice}"
        )

    if spec.kind == "python" and spec.name != "current":
        advice = "to send it, build a wheel and name that, or use git:URL@REV, docker:IMAGE or a release"
        raise create_error(spec.source, advice)
    if spec.kind == "git" and _LOCAL_LOCATION_PATTERN.match(spec.source):
        raise create_error(spec.source, "push it and name its URL, or build a wheel and name that")
    for index in spec.indexes:
        if _LOCAL_LOCATION_PATTERN.match(index):
            raise create_error(index, "list its wheels under `packages`, and they are sent")


def _list_spec_files(spec: RunSpec) -> dict[str, str]:
    """Return the paths of the workloads' and pipelines' files and of the pytest snapshot, by digest."""
    owners: list[Workload | Pipeline] = [entry.workload for entry in spec.entries]
    owners += spec.pipelines.values()
    paths_by_digest = {owner.digests[name]: path for owner in owners for name, path in owner.paths.items()}
    if spec.project and spec.project.snapshot_digest:
        paths_by_digest[spec.project.snapshot_digest] = get_blob_path(spec.project.snapshot_digest)
    return paths_by_digest
