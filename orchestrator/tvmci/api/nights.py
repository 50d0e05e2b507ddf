"""Runs the nightly: compares the newest revision of a toolchain with the last, and raises alerts."""

import math
import os
from dataclasses import replace
from typing import Unpack

from tvmci.api.backend_options import open_selected_backend, read_max_slot_count
from tvmci.api.comparison_options import read_timing_options
from tvmci.api.job_options import JobOptions, get_repeat_args, read_job_options
from tvmci.api.option_reader import OptionReader, convert_paths
from tvmci.api.options import (
    DEFAULT_DIAGNOSIS_MINUTES,
    DEFAULT_INTERVAL_HOURS,
    MAX_BACKFILL_COUNT,
    PathArgument,
    RunNightlyOptions,
)
from tvmci.api.planners import create_planner
from tvmci.api.progress import execute_with_progress
from tvmci.backends.backend import Backend
from tvmci.model.nightly import NightlyOptions
from tvmci.model.progress import ProgressCallback
from tvmci.model.toolchain import ToolchainSpec
from tvmci.nightly.webhook import read_webhook
from tvmci.planning.install_specs import is_named_by_suite
from tvmci.planning.suite_paths import SUITE_FILE_NAME
from tvmci.planning.toolchains import create_source
from tvmci.reports.document_builder import create_nightly_document
from tvmci.reports.documents import NightlyDocument
from tvmci.workflows.requests import NightlyRequest
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import compute_fingerprint
from tvmci_worker.protocol.toolchain import InstallSpec

_RELEASES = "releases"
_CURRENT = "current"
_MAX_TRACK_LENGTH = 200
_MAX_DIAGNOSIS_MINUTES = 10**6  # keeps `--diagnose inf` a finite timeout


def run_nightly(
    *paths: PathArgument, on_progress: ProgressCallback | None = None, **options: Unpack[RunNightlyOptions]
) -> NightlyDocument:
    """Run the nights that are due for the workloads in `paths`, as `tvmci nightly` does.

    After an interruption, the same call continues where this one stopped.
    """
    reader = OptionReader.from_keywords("run_nightly", options, RunNightlyOptions.__optional_keys__)
    with open_selected_backend(reader) as backend:
        request = create_nightly_request(backend, convert_paths(paths), reader)
        return execute_nightly_request(backend, request, on_progress)


def execute_nightly_request(
    backend: Backend, request: NightlyRequest, on_progress: ProgressCallback | None
) -> NightlyDocument:
    """Execute `request` on `backend`, and return its public report."""
    return create_nightly_document(execute_with_progress(backend, request, on_progress))


def create_nightly_request(backend: Backend, paths: list[str], reader: OptionReader) -> NightlyRequest:
    """Validate `RunNightlyOptions`, and read the workloads. Raises `UsageError` for invalid input."""
    backfill_count = reader.read_integer("backfill", minimum=0, maximum=MAX_BACKFILL_COUNT) or 0
    revisions = reader.read_texts("revision")
    if backfill_count and revisions:
        raise UsageError("--backfill and --revision both choose revisions; give one of them")
    track = _read_track(reader)
    interval_s = _read_interval_s(reader)
    diagnosis_budget_s = _read_diagnosis_budget_s(reader)
    timing = read_timing_options(reader)
    options = read_job_options(paths, reader)

    planned_toolchain = _CURRENT if options.toolchain == _RELEASES else options.toolchain
    planner = create_planner(replace(options, toolchain=planned_toolchain), backend, repeat_args=[])
    spec = _get_followed_toolchain(planner.toolchain_specs.head, options.toolchain)
    nightly_options = NightlyOptions(
        track=track or create_default_track_name(options, spec.install),
        backfill_count=backfill_count,
        revisions=revisions,
        interval_s=interval_s,
        threshold=timing.threshold,
        budget_s=timing.budget_s,
        measures_all_builds=timing.measures_builds,
        repeat_args=get_repeat_args(replace(options, toolchain=None)),  # each night names its revisions
        timing_args=timing.repeat_args,
        webhook=read_webhook(),
        diagnosis_budget_s=diagnosis_budget_s,
    )
    return NightlyRequest(
        source=create_source(spec),
        spec=planner.read_spec(),
        options=nightly_options,
        max_slot_count=read_max_slot_count(reader),
    )


def _read_track(reader: OptionReader) -> str | None:
    track = reader.read_text("track")
    if track is None:
        return None
    if not (0 < len(track.strip()) <= _MAX_TRACK_LENGTH and track.isprintable()):
        raise UsageError(f"--track takes a name of up to {_MAX_TRACK_LENGTH} characters")
    return track.strip()


def _read_interval_s(reader: OptionReader) -> float:
    hours = reader.read_number("every", minimum=0)
    if hours is None:
        hours = DEFAULT_INTERVAL_HOURS
    if not math.isfinite(hours):
        raise UsageError("--every takes a number of hours")
    return hours * 3_600


def _read_diagnosis_budget_s(reader: OptionReader) -> float:
    minutes = reader.read_number("diagnose", minimum=0)
    if minutes is None:
        minutes = DEFAULT_DIAGNOSIS_MINUTES
    if math.isnan(minutes):
        raise UsageError("--diagnose takes a number of minutes")
    return min(minutes, _MAX_DIAGNOSIS_MINUTES) * 60


def _get_followed_toolchain(spec: ToolchainSpec, toolchain_option: str | None) -> ToolchainSpec:
    """Return `spec` if it has revisions. Where `current` is only the default, follow TVM's releases."""
    if spec.install.name == _CURRENT and toolchain_option != _CURRENT:
        releases = replace(spec.install, name=_RELEASES, kind="release", source="", build_env={})
        return replace(spec, install=releases)
    if spec.install.kind not in ("git", "release"):
        name = spec.install.name
        raise UsageError(f"the toolchain {name} has no revisions; follow releases or git:URL@BRANCH")
    return spec


def create_default_track_name(options: JobOptions, install_spec: InstallSpec) -> str:
    """Name a track after its jobs and what it follows.

    Other jobs make another track, or each call would find the other's jobs missing. Stored tracks are found
    by this name, so it must not change.
    """
    suite_names = sorted(map(_get_suite_name, options.paths or [SUITE_FILE_NAME]))
    selectors = [options.pattern, *options.targets, *options.pipelines, *options.dims]
    name = ", ".join(suite_names)
    if selection := ", ".join(filter(None, selectors)):
        name += f" ({selection})"
    name += f" on {_get_followed_name(install_spec)}"
    if len(name) <= _MAX_TRACK_LENGTH and name.isprintable():
        return name
    return f"{ascii(name)[1:100]}... {compute_fingerprint(name)[:8]}"


def _get_suite_name(path: str) -> str:
    directory, file_name = os.path.split(os.path.abspath(path))
    return os.path.basename(directory) if file_name == SUITE_FILE_NAME else file_name


def _get_followed_name(install_spec: InstallSpec) -> str:
    if is_named_by_suite(install_spec):
        return install_spec.name
    if install_spec.kind != "git":
        return _RELEASES
    url = strip_credentials(install_spec.source).rstrip("/").removesuffix(".git")
    owner_and_repository = "/".join(url.split("/")[-2:])
    return f"{owner_and_repository}@{install_spec.revision}"
