"""Resolves a parsed target into a target map, validating it against this toolchain's registry.

Each target of a map keeps only the attributes that change what TVM makes of it, so equivalent targets become
equal JSON. A "config" here is one target's table: its `kind` and its attributes.
"""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm.target import Target, TargetKind, codegen

from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.workload import ResolvedTargetMap, is_single_target
from tvmci_worker.runner.compat.targets import get_device_type


@dataclass(frozen=True)
class GpuArchAttribute:
    """The attribute that names a GPU's architecture. Without it, TVM picks one and only logs the choice."""

    name: str
    triple: str  # LLVM lists the valid values as the CPUs of this triple
    example: str


GPU_ARCH_ATTRIBUTES = {
    "cuda": GpuArchAttribute(name="arch", triple="nvptx64-nvidia-cuda", example="sm_90"),
    "nvptx": GpuArchAttribute(name="mcpu", triple="nvptx64-nvidia-cuda", example="sm_90"),
    "rocm": GpuArchAttribute(name="mcpu", triple="amdgcn-amd-amdhsa-hcc", example="gfx942"),
}
# Architectures that LLVM accepts in a triple but does not list.
_ARCH_ALIASES = re.compile(r"(arm|thumb)v[4-9][\w.]*|arm64e?|amd64|i[4-6]86|ppc(64)?(le)?")
_HOST_DEVICE_TYPES = ("cpu", "hexagon")
_SCALAR_TYPES = {"str": str, "int": int, "bool": bool}
_BOOLEAN_WORDS = {"1": True, "true": True, "0": False, "false": False}
_DERIVED_ATTRIBUTE_PREFIX = "feature."  # TVM computes these attributes, and prints them with a target


class TargetError(Exception):
    """This toolchain does not accept a target. The message does not name the target."""


def resolve_target_map(tree: Any) -> ResolvedTargetMap:
    """Validate and normalize `tree`, which is a `TargetSpec`'s. Raises `TargetError`."""
    builder = _TargetMapBuilder()
    if isinstance(tree, dict) and not is_single_target(tree):
        for key, entry in tree.items():
            builder.add_entry(key, entry)
    else:
        builder.add_target(tree)
    return builder.build_map()


def create_target(target_map: ResolvedTargetMap, device_type: str | None = None) -> Any:
    """Create TVM's target for `device_type`, which defaults to the map's primary device type."""
    config = target_map.devices[device_type or target_map.primary_device_type]
    return Target(config, host=target_map.host)


@dataclass
class _TargetMapBuilder:
    """Collects the targets and hosts that a tree names."""

    devices: dict[str, JsonObject] = field(default_factory=dict)
    hosts: list[JsonObject] = field(default_factory=list)

    def add_entry(self, key: str, tree: Any) -> None:
        """Add an entry of a table whose keys are `host`, device types or target kinds."""
        if key == "host":
            self.hosts.append(_resolve_host(tree))
            return
        known_types = _list_device_types()
        if key not in known_types and key not in Target.list_kinds():
            suggestion = _suggest_name(key, [*known_types, "kind"])
            raise TargetError(f"it has no `kind`, and {key!r} is no device type{suggestion}")
        added_types = self.add_target(tree)
        expected_type = key if key in known_types else _get_config_device_type({"kind": key})
        if added_types != [expected_type]:
            raise TargetError(f"the entry {key!r} holds a target for {' and '.join(added_types)}")

    def add_target(self, tree: Any) -> list[str]:
        """Add one target, or each member of a composite, and return their device types."""
        config = _expand_config(tree)
        if "host" in config:
            self.hosts.append(_resolve_host(config.pop("host")))
        if config["kind"] == "composite":
            members = config.pop("devices", None)
            if not isinstance(members, list) or not members or len(_minimize_config(config)) > 1:
                raise TargetError("a composite takes a list of `devices`, and a `host`")
            return [device_type for member in members for device_type in self.add_target(member)]
        config = _minimize_config(_validate_config(config))
        device_type = _get_config_device_type(config)
        if self.devices.setdefault(device_type, config) != config:
            raise TargetError(f"it names two different targets for {device_type}")
        return [device_type]

    def build_map(self) -> ResolvedTargetMap:
        """Return the map. The host and the CPU default to each other, and both to plain `llvm`."""
        if any(host != self.hosts[0] for host in self.hosts):
            raise TargetError("it names two different hosts")
        if not self.devices:
            raise TargetError("it names no device")
        host = self.hosts[0] if self.hosts else self.devices.get("cpu", {"kind": "llvm"})
        self.devices.setdefault("cpu", host)
        return ResolvedTargetMap(devices=dict(sorted(self.devices.items())), host=host)


def _resolve_host(tree: Any) -> JsonObject:
    config = _expand_config(tree)
    nested_host = config.pop("host", None)
    is_composite = config["kind"] == "composite"
    if not is_composite:
        config = _minimize_config(_validate_config(config))
    if is_composite or _get_config_device_type(config) not in _HOST_DEVICE_TYPES:
        raise TargetError(f"a host runs on a CPU, and {config['kind']!r} does not")
    if nested_host is not None and _resolve_host(nested_host) != config:
        raise TargetError("its host has a different host of its own")
    return config


def _expand_config(tree: Any) -> JsonObject:
    """Return a config with a known `kind` and typed attributes. A tag is replaced by its attributes."""
    if not isinstance(tree, str | dict):
        raise TargetError(f"{tree!r} is neither a name nor a table")
    attributes = {"kind": tree} if isinstance(tree, str) else dict(tree)
    kind = attributes.pop("kind", None)
    tag = attributes.pop("tag", None)
    name = kind or tag
    if not isinstance(name, str):
        raise TargetError(f"{tree!r} needs a `kind` or a `tag`")

    config: JsonObject
    if name in Target.list_kinds():
        config = {"kind": name}
    elif name in _get_tags():
        config = _to_json(_get_tags()[name])
    else:
        suggestion = _suggest_name(name, [*Target.list_kinds(), *_get_tags()])
        raise TargetError(f"{name!r} is no kind or tag of target{suggestion}")

    attribute_types = TargetKind.options_from_name(config["kind"])
    for key, value in attributes.items():
        if key.startswith(_DERIVED_ATTRIBUTE_PREFIX):
            continue
        if key not in attribute_types:
            raise TargetError(
                f"{config['kind']} has no attribute {key!r}{_suggest_name(key, attribute_types)}"
            )
        config[key] = _convert_attribute(key, value, str(attribute_types[key]))
    return config


def _convert_attribute(key: str, value: Any, type_name: str) -> Any:
    """Return `value` as the type that TVM calls `type_name`. Raises `TargetError` if it is not one."""
    if isinstance(value, dict) and set(value) == {"text"}:
        value = _parse_flag_text(value["text"], type_name)
    if type_name == "Array<str>":
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise TargetError(f"{key} takes a list of strings, not {value!r}")
    elif type_name == "bool" and type(value) is int and value in (0, 1):
        return bool(value)
    elif type_name in _SCALAR_TYPES and type(value) is not _SCALAR_TYPES[type_name]:
        article = "an" if type_name == "int" else "a"
        raise TargetError(f"{key} takes {article} {type_name}, not {value!r}")
    return value


def _parse_flag_text(text: str, type_name: str) -> Any:
    """Parse the value of a flag as `type_name`. Text that does not parse is returned unchanged."""
    if type_name.startswith("Array"):
        return text.split(",")
    if type_name == "bool":
        return _BOOLEAN_WORDS.get(text.lower(), text)
    if type_name == "int" and text.lstrip("-").isdecimal():
        return int(text)
    return text


def _validate_config(config: JsonObject) -> JsonObject:
    """Check the CPU, features and architecture of `config`, and return a normalized copy.

    TVM itself accepts any value for them, and then silently uses a generic one.
    """
    config = dict(config)
    kind = config["kind"]
    if "from_device" in config:
        raise TargetError("from_device would let the machine pick the architecture; name it instead")
    if attribute := GPU_ARCH_ATTRIBUTES.get(kind):
        if attribute.name not in config:
            example = f"{kind} -{attribute.name}={attribute.example}"
            raise TargetError(f"name the GPU's architecture, as in '{example}', or use a tag")
        _check_cpu(attribute.name, config[attribute.name], attribute.triple)
    elif kind == "llvm":
        system_triple = str(codegen.llvm_get_system_triple())
        triple = config.get("mtriple", system_triple)
        _check_triple(triple)
        if config.get("mcpu") == "native":
            config["mcpu"] = str(codegen.llvm_get_system_cpu())
        if "mcpu" in config:
            _check_cpu("mcpu", config["mcpu"], triple)
        if "mattr" in config:
            config["mattr"] = _validate_features(config["mattr"], triple)
        if triple == system_triple:
            config.pop("mtriple", None)
    if "libs" in config:
        config["libs"] = sorted(set(config["libs"]))
    return config


def _get_triple_arch(triple: str) -> str:
    return triple.partition("-")[0]


def _check_triple(triple: str) -> None:
    """Call this before any query about `triple`: LLVM aborts the process for one that it does not know."""
    arch = _get_triple_arch(triple)
    known_arches = [str(name) for name in codegen.llvm_get_targets()]
    if arch not in known_arches and not _ARCH_ALIASES.fullmatch(arch):
        suggestion = _suggest_name(arch, known_arches)
        raise TargetError(f"LLVM does not know the architecture of mtriple {triple!r}{suggestion}")


def _create_llvm_target(triple: str, **attributes: object) -> Any:
    return Target({"kind": "llvm", "mtriple": triple, **attributes})


def _list_cpus(triple: str) -> list[str]:
    return [str(cpu) for cpu in codegen.llvm_get_cpu_archlist(_create_llvm_target(triple))]


def _check_cpu(attribute_name: str, cpu: str, triple: str) -> None:
    if cpu != "generic" and not codegen.llvm_is_valid_cpu(cpu, triple):
        suggestion = _suggest_name(cpu, _list_cpus(triple))
        raise TargetError(f"{attribute_name} {cpu!r} is unknown for {_get_triple_arch(triple)}{suggestion}")


def _validate_features(entries: list[str], triple: str) -> list[str]:
    """Check the `entries` of mattr, and return one signed feature for each item."""
    items = [item.strip() for entry in entries for item in entry.split(",")]
    features = [item if item[0] in "+-" else f"+{item}" for item in items if item]
    # LLVM ignores an unknown feature, so enable them all and see which it reports.
    probe_target = _create_llvm_target(triple, mattr=[f"+{feature[1:]}" for feature in features])
    enabled_names = codegen.llvm_get_cpu_features(probe_target)
    for feature in features:
        if feature[1:] not in enabled_names:
            suggestion = _suggest_name(feature[1:], _list_features(triple))
            raise TargetError(f"mattr {feature!r} is unknown for {_get_triple_arch(triple)}{suggestion}")
    # Features imply one another, so their order matters once some are enabled and some disabled.
    signs = {feature[0] for feature in features}
    return sorted(set(features)) if len(signs) == 1 else features


def _list_features(triple: str) -> set[str]:
    names: set[str] = set()
    for cpu in _list_cpus(triple):
        names.update(codegen.llvm_get_cpu_features(_create_llvm_target(triple, mcpu=cpu)))
    return names


def _minimize_config(config: JsonObject) -> JsonObject:
    """Return `config` with sorted keys, and without the attributes that are empty or have their default."""
    try:
        effective_config = _to_json(Target(config))
    except Exception as error:
        raise TargetError(str(error).split(". Target creation from")[0]) from None
    required_keys = {"kind"}
    if attribute := GPU_ARCH_ATTRIBUTES.get(config["kind"]):
        required_keys.add(attribute.name)
    for key in sorted(set(config) - required_keys):
        smaller_config = {name: value for name, value in config.items() if name != key}
        smaller_effective_config = _to_json(Target(smaller_config))
        if config[key] in ("", []) or smaller_effective_config == effective_config:
            config = smaller_config
            effective_config = smaller_effective_config
    return dict(sorted(config.items()))


def _to_json(value: Any) -> Any:
    """Convert a target, or a value in one, to plain JSON without the tag and the derived attributes."""
    if isinstance(value, Target):
        return _to_json(value.export())
    if hasattr(value, "items"):
        return {
            str(key): _to_json(item)
            for key, item in value.items()
            if key != "tag" and not key.startswith(_DERIVED_ATTRIBUTE_PREFIX)
        }
    if isinstance(value, str):
        return str(value)  # it may be TVM's subclass
    if isinstance(value, bool | int):
        return value
    return [_to_json(item) for item in value]


def _get_config_device_type(config: JsonObject) -> str:
    if attribute := GPU_ARCH_ATTRIBUTES.get(config["kind"]):
        config = {attribute.name: attribute.example, **config}  # or TVM would look for a GPU to ask
    return get_device_type(Target(config))


def _list_device_types() -> set[str]:
    return {_get_config_device_type({"kind": kind}) for kind in Target.list_kinds()}


@functools.cache
def _get_tags() -> dict[str, Any]:
    return {str(name): target for name, target in tvm.target.list_tags().items()}


def _suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a clause that suggests the closest of `known_names`, or nothing if there are none."""
    candidates = sorted(str(known_name) for known_name in known_names)
    model_name = name.lower().rpartition("/")[2]  # users leave the vendor out of a tag
    tag_suffixes = (f"/{model_name}", f"-{model_name}")
    matches = [candidate for candidate in candidates if "/" in candidate and candidate.endswith(tag_suffixes)]
    matches += difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=0)
    return f"; the nearest is {matches[0]!r}" if matches else ""
