"""Resolves the targets of the `target` and `dev` fixtures, in the same way as those of a run."""

from __future__ import annotations

import functools
import json
import os
import platform
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import tvm

from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.target_parser import parse_target, read_suite_targets
from tvmci_worker.protocol.workload import ResolvedTargetMap
from tvmci_worker.protocol.xdist_files import TARGETS_VARIABLE
from tvmci_worker.runner.target_requirements import get_target_requirements
from tvmci_worker.runner.targets import TargetError, create_target, resolve_target_map

_SUITE_FILE_NAME = "tvmci.toml"
_NO_TARGET_MESSAGE = (
    "no target was named: give --tvmci-target, [targets] in tvmci.toml, or @pytest.mark.tvmci_targets"
)


class SelectedTarget(NamedTuple):
    """One of the targets that a test is parametrized with. A board's counts as build-only."""

    target_map: ResolvedTargetMap
    is_build_only: bool


def create_target_parameters(metafunc: pytest.Metafunc) -> list[Any]:
    """Return a `pytest.param` for each target of a test.

    The targets are those of its marker; without one, of `--tvmci-target`; without that, of the suite file.

    Raises:
        pytest.Collector.CollectError: A target or the suite file is invalid.
    """
    config = metafunc.config
    marker = metafunc.definition.get_closest_marker("tvmci_targets")
    uses_device = "dev" in metafunc.fixturenames
    try:
        named_targets = _read_named_targets(config.rootpath)
        specs = marker.args if marker else config.getoption("tvmci_target") or named_targets
        return [_create_parameter(spec, named_targets, uses_device) for spec in specs]
    except UsageError as error:
        raise pytest.Collector.CollectError(str(error)) from None


def create_tvm_target(selected_target: SelectedTarget | None) -> Any:
    """Create the value of `target`. Without a `selected_target`, use TVM's current one, or fail the test."""
    if selected_target:
        return create_target(selected_target.target_map)
    return tvm.target.Target.current(allow_none=True) or pytest.fail(_NO_TARGET_MESSAGE, pytrace=False)


def skip_unless_runnable(selected_target: SelectedTarget) -> None:
    """Skip the test if `selected_target` is build-only, or needs another CPU than this machine's."""
    if selected_target.is_build_only:
        pytest.skip("the target is build-only, or a board's")
    requirements = get_target_requirements(selected_target.target_map)
    missing_features = set(requirements.cpu_features) - set(Path("/proc/cpuinfo").read_text().split())
    if missing_features or requirements.arch not in (None, platform.machine()):
        pytest.skip("this CPU cannot run the target's code")


def get_device(target: Any) -> Any:
    """Return the device of `target`, which may be a project's own string. Skip the test if there is none."""
    tvm_target = tvm.target.Target(target)
    device = tvm.device(tvm_target.get_target_device_type())
    if not device.exist:
        pytest.skip(f"there is no {tvm_target.kind.name} device")
    return device


def _create_parameter(spec: object, named_targets: JsonObject, uses_device: bool) -> Any:
    label = spec if isinstance(spec, str) else json.dumps(spec)
    selected_target = _resolve_target(json.dumps(named_targets.get(label, spec)), label)
    runs_on_gpu = "cuda" in selected_target.target_map.devices and not selected_target.is_build_only
    marks = [pytest.mark.gpu] if uses_device and runs_on_gpu else []
    return pytest.param(selected_target, id=label, marks=marks)


@functools.cache
def _read_named_targets(root: Path) -> JsonObject:
    """Return the [targets] that `tvmci test` has passed, or else those of the nearest suite file."""
    if encoded_targets := os.environ.get(TARGETS_VARIABLE):
        return dict(json.loads(encoded_targets))
    for directory in (root, *root.parents):
        if (directory / _SUITE_FILE_NAME).is_file():
            return read_suite_targets(directory / _SUITE_FILE_NAME)
    return {}


@functools.cache
def _resolve_target(encoded_spec: str, label: str) -> SelectedTarget:
    """Resolve a target, which is given as JSON so that it can be a cache key. Raises `UsageError`."""
    spec = parse_target(json.loads(encoded_spec), label)
    try:
        target_map = resolve_target_map(spec.tree)
    except TargetError as error:
        raise UsageError(f"target {label!r}: {error}") from None
    return SelectedTarget(target_map, is_build_only=spec.is_build_only or bool(spec.board_name))
