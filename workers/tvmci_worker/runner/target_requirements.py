"""Derives the architecture, CPU features and devices that a machine needs to run a target map's code."""

from __future__ import annotations

from tvm.target import Target, codegen

from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.toolchain_tasks import TargetRequirements
from tvmci_worker.protocol.workload import ResolvedTargetMap
from tvmci_worker.runner.targets import GPU_ARCH_ATTRIBUTES

# LLVM's features that change which instructions it emits, with their names in /proc/cpuinfo.
_CPUINFO_FLAGS = {
    **{name: name for name in ("ssse3", "sse4a", "avx", "avx2", "fma", "fma4", "f16c", "xop", "tbm", "bmi2")},
    **{name: name for name in ("popcnt", "movbe", "gfni", "sve", "sve2", "sme", "i8mm", "bf16")},
    **{f"avx512{name}": f"avx512{name}" for name in ("f", "cd", "dq", "bw", "vl", "ifma", "vbmi")},
    **{
        f"avx512{name}": f"avx512_{name}" for name in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "bf16", "fp16")
    },
    **{f"amx-{name}": f"amx_{name}" for name in ("tile", "int8", "bf16")},
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "avxvnni": "avx_vnni",
    "neon": "asimd",
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
}
# /proc/cpuinfo does not list these, so only LLVM's description of a CPU model shows that it has them.
_UNLISTED_FEATURES = {"avxifma", "avxneconvert", "avxvnniint8", "avxvnniint16", "avx10.2", "egpr", "ndd"}
_UNAME_ARCHES = {"arm64": "aarch64", "amd64": "x86_64"}


def get_target_requirements(target_map: ResolvedTargetMap) -> TargetRequirements:
    """Return what a worker needs for the host code, the CPU code and each device of `target_map`."""
    system_triple = str(codegen.llvm_get_system_triple())
    arches = set()
    enabled_features: set[str] = set()
    for config in target_map.host, target_map.devices["cpu"]:
        if config["kind"] == "llvm":
            arches.add(_get_worker_arch(config.get("mtriple", system_triple)))
            enabled_features.update(codegen.llvm_get_cpu_features(Target(config)))

    local_cpu = Target({"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())})
    local_features = set(codegen.llvm_get_cpu_features(local_cpu))
    unlisted_features = enabled_features & _UNLISTED_FEATURES
    required_flags = {_CPUINFO_FLAGS[name] for name in enabled_features if name in _CPUINFO_FLAGS}
    required_flags |= unlisted_features - local_features  # no worker lists these, so none matches
    return TargetRequirements(
        arch=" and ".join(sorted(arches)) or None,
        cpu_features=sorted(required_flags),
        devices={
            device_type: _get_device_arch(config)
            for device_type, config in target_map.devices.items()
            if device_type != "cpu"
        },
        requires_same_cpu_model=bool(unlisted_features & local_features),
    )


def _get_device_arch(config: JsonObject) -> str:
    attribute = GPU_ARCH_ATTRIBUTES.get(config["kind"])
    return str(config[attribute.name]) if attribute else ""


def _get_worker_arch(triple: str) -> str:
    """Return what `uname -m` prints; or all of `triple` if it is not Linux, so that no worker matches."""
    arch, *other_parts = triple.split("-")
    is_linux = "android" not in triple and ("linux" in other_parts or not other_parts)
    return _UNAME_ARCHES.get(arch, arch) if is_linux else triple
