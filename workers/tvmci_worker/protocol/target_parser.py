"""Parses and formats the syntax of targets, without TVM.

Only a toolchain knows which kinds and attributes exist, so `runner/targets.py` validates the parsed tree.
"""

from __future__ import annotations

import contextlib
import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.workload import is_single_target

if sys.version_info >= (3, 11):
    import tomllib
else:  # only the pytest plugin gets here, and pytest depends on tomli
    import tomli as tomllib

_MAX_DEPTH = 8
_MAX_TEXT_LENGTH = 65_536
_BUILD_ONLY_KEYS = ("build_only", "build-only")
_DEFAULT_HOST = {"kind": "llvm"}


@dataclass(frozen=True)
class TargetSpec:
    """A target as the user wrote it: parsed, but not yet validated by a toolchain.

    `tree` is one target's table, or a table of targets by device type. An attribute that was written as a
    flag has no type yet, and appears in it as `{"text": ...}`.
    """

    label: str  # what the user calls the target
    tree: Any
    is_build_only: bool
    board_name: str | None = None  # a name from the suite's [boards], or KEY@HOST:PORT


def parse_target(value: Any, label: str) -> TargetSpec:
    """Parse `value`: a string of flags, JSON, an inline TOML table, or a table that is already parsed.

    Raises `UsageError`, which names `label`, if the syntax is wrong.
    """
    try:
        tree = _parse_tree(value, depth=0)
        is_build_only = _pop_build_only(tree)
        board_name = _pop_board_name(tree)
        json.dumps(tree, allow_nan=False)  # rejects what cannot reach a worker, such as a TOML date
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"target {label!r}: {error}") from None
    return TargetSpec(label=label, tree=tree, is_build_only=is_build_only, board_name=board_name)


def read_suite_targets(path: Path) -> JsonObject:
    """Return the unparsed [targets] table of the suite file at `path`. Raises `UsageError`."""
    try:
        suite = tomllib.loads(path.read_text("utf-8-sig"))
        return dict(suite.get("targets", {}))
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None


def format_target_map(target_map: JsonObject, is_build_only: bool, board_name: str | None = None) -> str:
    """Return the canonical text of a validated `target_map`, which `parse_target` reads back.

    The text is part of a job's stored identity, so its form must not change.
    """
    devices = target_map["devices"]
    host = target_map["host"]
    own_attributes: JsonObject = {}
    if is_build_only:
        own_attributes["build_only"] = True
    elif board_name:
        own_attributes["board"] = board_name

    accelerators = [target for device_type, target in devices.items() if device_type != "cpu"]
    if len(accelerators) > 1 or (accelerators and host != devices["cpu"]):
        return json.dumps({**devices, "host": host, **own_attributes})

    target = dict(accelerators[0] if accelerators else devices["cpu"])
    implied_host = _DEFAULT_HOST if accelerators else target
    if host != implied_host:
        target["host"] = _format_target(host)
    target.update(own_attributes)
    return _format_target(target)


def _pop_build_only(tree: Any) -> bool:
    if not isinstance(tree, dict):
        return False
    flags = [tree.pop(key) for key in _BUILD_ONLY_KEYS if key in tree]
    if any(not isinstance(flag, bool) and flag != {"text": "true"} for flag in flags):
        raise ValueError("build_only takes true or false")
    return any(flags)


def _pop_board_name(tree: Any) -> str | None:
    if not isinstance(tree, dict):
        return None
    board_name = tree.pop("board", None)
    if isinstance(board_name, dict):
        board_name = board_name.get("text", board_name)
    if board_name == "" or not isinstance(board_name, str | None):
        raise ValueError("board takes a name from [boards], or KEY@HOST:PORT")
    return board_name


def _parse_tree(value: Any, depth: int) -> Any:
    """Parse `value` and the targets nested in it. What is neither text nor a table is left to the runner."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"it nests more than {_MAX_DEPTH} deep")
    if isinstance(value, str):
        value = _parse_text(value)
    if not isinstance(value, dict):
        return value

    tree = dict(value)
    if not is_single_target(tree):
        for key, entry in value.items():
            if not key.startswith(("build", "board")):
                tree[key] = _parse_tree(entry, depth + 1)
        return tree
    if "host" in tree:
        tree["host"] = _parse_tree(tree["host"], depth + 1)
    if isinstance(tree.get("devices"), list):
        tree["devices"] = [_parse_tree(device, depth + 1) for device in tree["devices"]]
    return tree


def _parse_text(text: str) -> Any:
    if len(text) > _MAX_TEXT_LENGTH:
        raise ValueError(f"it is longer than {_MAX_TEXT_LENGTH:,} characters")
    if not text.lstrip().startswith("{"):
        return _parse_flags(text)
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"target = {text}")["target"]
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is neither JSON nor a TOML table: {error}") from None


def _parse_flags(text: str) -> JsonObject:
    """Parse the form `llvm -mcpu=haswell -num-cores 4 -fast-math`."""
    words = shlex.split(text)
    if not words:
        raise ValueError("it is empty")
    table: JsonObject = {"kind": words.pop(0)}
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            raise ValueError(f"{word!r} should look like -name=value")
        key, separator, value = word.lstrip("-").partition("=")
        if not separator:
            has_value = words and not words[0].startswith("-")
            value = words.pop(0) if has_value else "true"
        if key in table:
            raise ValueError(f"it sets {key} twice")
        table[key] = value if key in ("host", "tag") else {"text": value}
    return table


def _format_target(target: JsonObject) -> str:
    """Format one target as flags, or as JSON if a list item contains the comma that flags split on."""
    words = [target["kind"]]
    for key, value in target.items():
        if isinstance(value, list) and any("," in item for item in value):
            return json.dumps(target)
        if key == "build_only":
            words.append("-build-only")
        elif key != "kind":
            words.append(f"-{key}={shlex.quote(_format_attribute(value))}")
    return " ".join(words)


def _format_attribute(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(value)
    if isinstance(value, str):
        return value
    return json.dumps(value)
