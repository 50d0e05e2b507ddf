"""The decisions of `tvmci doctor` and `tvmci toolchain remove`."""

from dataclasses import replace

import pytest

from tvmci.workflows.doctor import check_toolchain_contents
from tvmci.workflows.toolchains import list_toolchains, remove_toolchains
from tvmci_worker.host.toolchains.manifest import ToolchainManifest, write_manifest
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.resources import Gpu, Inventory
from tvmci_worker.protocol.toolchain import ToolchainInspection

MACHINE = Inventory("name", "x86_64", "cpu", cpu_features=[], cores=[[0]], memory_bytes=1, gpus=[])
BARE_INSPECTION = ToolchainInspection(
    version="0.27.0",
    code_digest="",
    runtime_digest="",
    packages_digest="",
    python_version="3.14.0",
    lock={},
    tool_digests={"linker": None, "c_compiler": None, "nvcc": None},
    has_cuda_runtime=False,
)


@pytest.fixture
def installed_toolchains(private_home):
    for toolchain_id, name in ("id1", "0.26.0"), ("id2", "git:https://host/tvm@main"):
        directory = private_home / "toolchains" / toolchain_id
        directory.mkdir(parents=True)
        directory.with_suffix(".use").touch()
        manifest = ToolchainManifest(
            toolchain_id,
            name,
            "0.26.0",
            commit=None,
            image_tag=None,
            wheels_directory=None,
            installed_at=toolchain_id,
        )
        write_manifest(directory, manifest)


def test_only_a_missing_linker_fails_the_doctor():
    checks = check_toolchain_contents(BARE_INSPECTION, MACHINE)
    failed_checks = {check.name: check.required for check in checks if not check.ok}
    assert failed_checks == {
        "linker": True,
        "C compiler": False,
        "CUDA compiler": False,
        "GPU": False,
        "PyTorch": False,
    }


def test_a_gpu_adds_the_runtime_check_and_nvrtc_counts_as_a_compiler():
    inspection = replace(BARE_INSPECTION, lock={"cuda-bindings": "13.0"})
    machine = replace(MACHINE, gpus=[Gpu("GPU-a", "H100", "sm_90")])
    checks = {check.name: check for check in check_toolchain_contents(inspection, machine)}
    assert checks["GPU"].detail == "H100 (sm_90)"
    assert checks["CUDA compiler"].ok
    assert not checks["CUDA runtime"].ok


@pytest.mark.parametrize(
    ("names", "remove_all", "removed_ids"),
    [
        (["id1"], False, ["id1"]),
        (["git:https://me:secret@host/tvm@main"], False, ["id2"]),
        ([], True, ["id1", "id2"]),
    ],
)
def test_toolchains_are_removed_by_id_by_name_or_all_at_once(
    installed_toolchains, names, remove_all, removed_ids
):
    assert [manifest.id for manifest in remove_toolchains(names, remove_all=remove_all)] == removed_ids
    assert {manifest.id for manifest in list_toolchains()} == {"id1", "id2"} - set(removed_ids)


@pytest.mark.parametrize(
    ("names", "expected_message"), [([], "pass --all"), (["id1", "id3"], "'id3' is no name")]
)
def test_a_wrong_selection_removes_nothing(installed_toolchains, names, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        remove_toolchains(names, remove_all=False)
    assert len(list_toolchains()) == 2
