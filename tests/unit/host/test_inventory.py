"""Describing the machine, and reading worker.toml."""

import pytest

from tests.support.samples import write_file
from tvmci_worker.host.inventory import format_cpu_model, parse_cpu_info, select_visible_gpus
from tvmci_worker.host.worker_config import WorkerConfig, read_worker_config
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.resources import Device, Gpu

GPUS = [Gpu("GPU-aa", "H100", "sm_90"), Gpu("GPU-bb", "H100", "sm_90")]


@pytest.mark.parametrize(
    ("cpu_info", "expected_model"),
    [
        ("cpu family\t: 6\nmodel\t\t: 85\nmodel name\t: Xeon: Gold\n\nmodel\t: 1\n", "Xeon: Gold (6/85)"),
        ("CPU implementer\t: 0x41\nCPU part\t: 0xd0c\n", "CPU (0x41/0xd0c)"),
    ],
)
def test_the_cpu_model_has_the_first_cpus_name_and_numbers(cpu_info, expected_model):
    assert format_cpu_model(parse_cpu_info(cpu_info)) == expected_model


@pytest.mark.parametrize(
    ("visible_devices", "expected_gpus"),
    [(None, GPUS), ("", []), ("-1", []), ("1", GPUS[1:]), ("GPU-a", GPUS[:1]), ("0, GPU-bb,", GPUS)],
)
def test_cuda_visible_devices_selects_by_index_or_uuid_prefix(visible_devices, expected_gpus):
    assert select_visible_gpus(GPUS, visible_devices) == expected_gpus


def test_worker_toml_is_optional_and_declares_devices(tmp_path):
    assert read_worker_config(tmp_path) == WorkerConfig()
    write_file(tmp_path / "worker.toml", 'devices = [{ kind = "rocm", name = "MI", nodes = ["/dev/null"] }]')
    assert read_worker_config(tmp_path).devices == [Device("rocm", "MI", nodes=["/dev/null"])]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("devices = [", "worker.toml: "),
        ("tracker = []", "worker.toml: tracker: "),
        ('devices = [{ kind = "cuda", name = "H100" }]', "detected automatically"),
        ('devices = [{ kind = "../up", name = "NPU" }]', "such as opencl or rocm"),
        ('devices = [{ kind = "rocm", name = "MI", nodes = ["null"] }]', "null is not the absolute path"),
        ('devices = [{ kind = "rocm", name = "MI", mounts = ["/tmp"] }]', "so move /tmp"),
    ],
)
def test_an_invalid_worker_toml_is_a_usage_error(tmp_path, text, expected_message):
    write_file(tmp_path / "worker.toml", text)
    with pytest.raises(UsageError, match=expected_message):
        read_worker_config(tmp_path)
