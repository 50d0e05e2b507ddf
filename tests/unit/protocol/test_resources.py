"""Which code runs on which device, and which workers have comparable timings."""

import pytest

from tvmci_worker.protocol.resources import ANY_GPU, Device, Gpu, Inventory, ResourceRequest


@pytest.mark.parametrize(
    ("gpu_arch", "code_arch", "is_supported"),
    [
        ("sm_86", "sm_80", True),
        ("sm_80", "sm_86", False),
        ("sm_90", "sm_80", False),
        ("sm_90", "sm_90a", True),
        ("sm_103", "sm_100a", False),
        ("sm_103", "sm_100f", True),
        ("sm_75", ANY_GPU, True),
    ],
)
def test_a_gpu_runs_code_for_earlier_minor_versions(gpu_arch, code_arch, is_supported):
    assert Gpu("uuid", "name", gpu_arch).supports_arch(code_arch) is is_supported


@pytest.mark.parametrize(
    ("device_arch", "code_arch", "is_supported"),
    [("gfx942", "gfx942", True), ("gfx942", "gfx90a", False), ("", "gfx90a", True), ("gfx942", "", True)],
)
def test_a_declared_device_needs_an_equal_or_empty_architecture(device_arch, code_arch, is_supported):
    assert Device("rocm", "name", device_arch).supports_arch(code_arch) is is_supported


def test_a_declared_device_is_in_the_hardware_class_only_for_tasks_that_use_it():
    gpus = [Gpu("a", "H100", "sm_90"), Gpu("b", "H100", "sm_90")]
    inventory = Inventory("worker", "x86_64", "Xeon", [], [[0]], 1, gpus, devices=[Device("vulkan", "Arc")])
    assert inventory.get_hardware_class(ResourceRequest()) == "x86_64, Xeon, H100"
    assert inventory.get_hardware_class(ResourceRequest(devices={"vulkan": ""})) == "x86_64, Xeon, H100, Arc"
