"""Matching resource requests with workers."""

import pytest

from tests.support.fake_executor import create_inventory
from tvmci.execution.placement import (
    PlacementMismatchKind,
    check_worker,
    check_workers,
    format_worker_reasons,
)
from tvmci_worker.protocol.resources import ANY_GPU, Device, Gpu, ResourceRequest

WORKER = create_inventory(
    cores=[[0, 2], [1, 3]],
    memory_bytes=1 << 30,
    gpus=[Gpu("GPU-1", "A10", "sm_86")],
    devices=[Device("rocm", "MI210", "gfx90a")],
    labels=["quiet"],
)


@pytest.mark.parametrize(
    "resources",
    [
        ResourceRequest(threads=2, arch="x86_64", cpu_features=["avx2"], devices={"cuda": "sm_80"}),
        ResourceRequest(devices={"cuda": ANY_GPU, "rocm": "gfx90a"}),
        ResourceRequest(memory_bytes=1 << 30, labels=["quiet"], worker="worker", cpu_model="fake CPU"),
    ],
)
def test_a_worker_matches_what_it_offers(resources):
    assert check_worker(resources, WORKER) is None


@pytest.mark.parametrize(
    ("resources", "kind", "text"),
    [
        (ResourceRequest(arch="aarch64"), PlacementMismatchKind.ARCHITECTURE, "aarch64"),
        (
            ResourceRequest(cpu_features=["avx2", "avx512f"]),
            PlacementMismatchKind.CPU_FEATURES,
            "lacks avx512f",
        ),
        (ResourceRequest(cpu_model="other CPU"), PlacementMismatchKind.CPU_MODEL, "other CPU"),
        (ResourceRequest(devices={"cuda": "sm_89"}), PlacementMismatchKind.DEVICE, "has sm_86"),
        (ResourceRequest(devices={"cuda": "sm_75"}), PlacementMismatchKind.DEVICE, "has sm_86"),
        (ResourceRequest(devices={"cuda": "sm_80a"}), PlacementMismatchKind.DEVICE, "has sm_86"),
        (ResourceRequest(devices={"opencl": ""}), PlacementMismatchKind.DEVICE, "no opencl device in"),
        (
            ResourceRequest(devices={"rocm": "gfx1100"}),
            PlacementMismatchKind.DEVICE,
            "no rocm device for gfx1100",
        ),
        (ResourceRequest(threads=3), PlacementMismatchKind.CORE_COUNT, "offers 2"),
        (ResourceRequest(memory_bytes=2 << 30), PlacementMismatchKind.MEMORY, "needs 2 GiB"),
        (ResourceRequest(labels=["quiet", "fast"]), PlacementMismatchKind.LABELS, "the label fast"),
        (ResourceRequest(worker="other"), PlacementMismatchKind.WORKER_NAME, "for other"),
    ],
)
def test_a_mismatch_has_a_kind_and_names_the_value(resources, kind, text):
    mismatch = check_worker(resources, WORKER)
    assert mismatch.kind is kind
    assert text in mismatch.message


def test_a_test_that_needs_any_gpu_is_not_about_a_targets_hardware():
    mismatch = check_worker(ResourceRequest(devices={"cuda": ANY_GPU}), create_inventory())
    assert (mismatch.kind, mismatch.is_missing_hardware) == (PlacementMismatchKind.GPU, False)


def test_one_matching_worker_is_enough():
    assert check_workers(ResourceRequest(labels=["quiet"]), [create_inventory("plain"), WORKER]) is None


def test_missing_hardware_on_any_worker_decides_the_kind():
    workers = [create_inventory("a"), create_inventory("b", arch="aarch64"), create_inventory("c")]
    mismatch = check_workers(ResourceRequest(arch="x86_64", labels=["quiet"]), workers)
    assert mismatch.kind is PlacementMismatchKind.ARCHITECTURE
    assert mismatch.is_missing_hardware
    assert mismatch.message == (
        "on a, c, the machine lacks the label quiet; on b, the target is x86_64, and the machine is aarch64 Linux"
    )


def test_reasons_of_several_lines_start_on_their_own_line():
    assert format_worker_reasons({"b": "short", "a": "first\nsecond"}) == "on a, first\nsecond\non b, short"
