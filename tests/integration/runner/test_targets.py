"""Resolving targets against the installed TVM's registry."""

import json

import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st

from tvmci_worker.protocol.target_parser import format_target_map, parse_target
from tvmci_worker.runner.target_requirements import get_target_requirements
from tvmci_worker.runner.targets import TargetError, create_target, resolve_target_map

X86 = "-mtriple=x86_64-linux-gnu"
TEXTS = st.text("ab ,'\"=-{", min_size=1, max_size=5)
CPU_TARGETS = st.fixed_dictionaries(
    {"kind": st.just("llvm")},
    optional={"num-cores": st.integers(-2, 9), "model": TEXTS, "libs": st.lists(TEXTS, max_size=2)},
)
GPU_TARGETS = st.sampled_from(["cuda -arch=sm_80", "nvidia/nvidia-h100"])
TARGET_TABLES = st.fixed_dictionaries(
    {"cpu": CPU_TARGETS}, optional={"cuda": GPU_TARGETS, "opencl": st.just("opencl"), "host": CPU_TARGETS}
)


def resolve_target(value):
    return resolve_target_map(parse_target(value, "label").tree)


def get_canonical_text(value):
    return format_target_map(resolve_target(value).to_json(), is_build_only=False)


@pytest.mark.parametrize(
    ("canonical_text", "equivalent_forms"),
    [
        (
            "llvm",
            [{"kind": "llvm"}, '{cpu = "llvm"}', "llvm -keys=cpu -host=llvm", str(tvm.target.Target("llvm"))],
        ),
        (f"llvm -mattr=+avx2,+fma {X86}", [f"llvm {X86} --mattr fma,+avx2,+fma"]),
        (
            "cuda -arch=sm_90",
            [
                "cuda -arch=sm_90 -max_num_threads=1024 -host=llvm",
                {"llvm": "llvm", "cuda": {"kind": "cuda", "arch": "sm_90"}},
                {"kind": "composite", "devices": ["cuda -arch=sm_90", "llvm"]},
            ],
        ),
        ("cuda -arch=sm_50", [{"kind": "cuda", "arch": "sm_50", "libs": []}]),
        (
            "cuda -arch=sm_90 -libs=cublas,cudnn",
            [{"kind": "cuda", "arch": "sm_90", "libs": ["cudnn", "cublas"]}],
        ),
        (
            "llvm -fast-math=true -num-cores=4",
            ["llvm -fast-math -num-cores 4", {"kind": "llvm", "num-cores": 4, "fast-math": 1}],
        ),
    ],
)
def test_equivalent_targets_have_the_same_text(canonical_text, equivalent_forms):
    for form in canonical_text, *equivalent_forms:
        assert get_canonical_text(form) == canonical_text


def test_every_tag_keeps_its_meaning_and_equals_its_json():
    for tag, expected_target in tvm.target.list_tags().items():
        if tag == "riscv/spacemit-k3":  # its CPU is newer than the LLVM in TVM's wheel
            continue
        text = get_canonical_text(str(tag))
        assert get_canonical_text(str(expected_target)) == text
        assert get_canonical_text(text) == text
        target = create_target(resolve_target_map(str(tag)))
        assert target.kind.name == expected_target.kind.name
        assert target.attrs.get("arch") == expected_target.attrs.get("arch")


@given(TARGET_TABLES, st.booleans())
def test_a_maps_text_reads_back_as_the_same_map(table, is_build_only):
    target_map = resolve_target(json.dumps(table))
    reparsed = parse_target(format_target_map(target_map.to_json(), is_build_only), "label")
    assert resolve_target_map(reparsed.tree) == target_map
    assert reparsed.is_build_only == is_build_only


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("lvm", "'llvm'"),
        ("nvidia/h100", "'nvidia/nvidia-h100'"),
        ("llvm -mcp=x", "'mcpu'"),
        (f"llvm {X86} -mcpu=haswel", "'haswell'"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=haswell", "unknown for aarch64"),
        ("llvm -mtriple=arch64-linux-gnu", "'aarch64'"),
        (f"llvm {X86} -mattr=+avx512", "'avx512f'"),
        ("llvm -num-cores=four", "takes an int"),
        ({"kind": "llvm", "num-cores": True}, "takes an int"),
        ({"kind": "llvm", "mattr": "+avx2"}, "list of strings"),
        ("cuda", "architecture"),
        ("rocm", "architecture"),
        ("cuda -arch=sm_91", "nearest"),
        ("vulkan -from_device=0", "from_device"),
        (f"cuda -arch=sm_90 -host='llvm {X86} -mcpu=skylak'", "'skylake'"),
        ({"kind": "composite", "devices": ["llvm", "cuda"]}, "architecture"),
        ({"kind": "composite", "devices": ["llvm", "c"]}, "two different targets"),
        ({"cuda": "llvm"}, "holds a target for cpu"),
        ({"kidn": "llvm"}, "'kind'"),
        ("llvm -host=opencl", "host runs on a CPU"),
        ({"cpu": "llvm -host=c", "host": "llvm"}, "two different hosts"),
        ({"host": "llvm"}, "names no device"),
        (5, "neither a name nor a table"),
    ],
)
def test_a_mistake_names_the_nearest_valid_choice(value, message):
    with pytest.raises(TargetError, match=message):
        resolve_target(value)


def test_requirements_cover_the_host_and_the_devices():
    target_map = resolve_target(f"cuda -arch=sm_90 -host='llvm {X86} -mcpu=skylake-avx512'")

    requirements = get_target_requirements(target_map)

    assert (requirements.arch, requirements.devices) == ("x86_64", {"cuda": "sm_90"})
    assert {"avx512f", "avx2", "sse4_1"} < set(requirements.cpu_features)
    assert "amx_tile" not in requirements.cpu_features


@pytest.mark.parametrize(
    ("triple", "expected_arch"),
    [("arm64-linux-gnu", "aarch64"), ("aarch64-linux-android", "aarch64-linux-android")],
)
def test_only_code_for_linux_has_a_workers_architecture(triple, expected_arch):
    assert get_target_requirements(resolve_target(f"llvm -mtriple={triple}")).arch == expected_arch
