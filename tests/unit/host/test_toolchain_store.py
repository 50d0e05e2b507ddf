"""The toolchain store, on directories laid out as released versions of tvmci have left them."""

import json
from dataclasses import replace

import pytest

from tests.support.fake_clock import FakeClock
from tests.support.samples import write_file
from tvmci_worker.host.toolchains.install_keys import compute_install_key
from tvmci_worker.host.toolchains.manifest import encode_manifest
from tvmci_worker.host.toolchains.packages import OWN_PYTHON_VERSION, parse_package_name
from tvmci_worker.host.toolchains.source_build import read_build_requirements
from tvmci_worker.host.toolchains.store import ToolchainInUseError, ToolchainStore
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.toolchain import InstallSpec, Toolchain

COMMIT = "a" * 40
RELEASE_SPEC = InstallSpec("0.26.0", "release", "0.26.0")
GIT_SPEC = InstallSpec(
    name=f"fork@{COMMIT}",
    kind="git",
    source="https://example.org/tvm.git",
    revision=COMMIT,
    build="make",
    build_env={"B": "2", "A": "1"},
    base_image="base",
    cuda=True,
)


def compute_key(spec, python_version="3.14"):
    return compute_install_key(spec, build_image_id=None, platform_key=python_version)


def create_wheel_spec(path, content="wheel", password="secret"):
    wheel_path = write_file(path, content).absolute()
    index = f"https://me:{password}@example.org/simple"
    return InstallSpec("name", "wheel", str(wheel_path), packages=["torch"], indexes=[index])


def write_toolchain(home, spec, *, wheels_directory=None):
    """Write the files of an installed `spec`, and return its manifest as it is stored."""
    key = compute_key(spec, OWN_PYTHON_VERSION)
    stored_manifest = {
        "id": key,
        "name": spec.name,
        "version": "0.26.0",
        "commit": spec.revision or None,
        "image": None,
        "wheels": wheels_directory,
        "installed_at": "2027-01-01T00:00:00+00:00",
    }
    directory = home / "toolchains" / key
    write_file(directory / "toolchain.json", json.dumps(stored_manifest))
    write_file(directory / "lock.txt", "apache-tvm==0.26.0\n")
    write_file(directory / "venv/bin/python", "")
    write_file(directory.with_suffix(".use"), "")
    if wheels_directory:
        write_file(home / "toolchains" / wheels_directory / "tvm.whl", "")
    return stored_manifest


def use_toolchain(store, spec):
    """Get a toolchain that must already be installed."""
    return FakeClock().run(store.install_toolchain(spec, Toolchain(spec.name, ""), verify=None))


def list_names(store):
    return sorted(manifest.name for manifest in store.list_manifests())


def test_keys_are_those_of_the_first_release(tmp_path):
    assert compute_key(RELEASE_SPEC) == "51aa48a80f10"
    assert compute_key(create_wheel_spec("apache_tvm-1-py3-none-any.whl")) == "5f11b09009f2"
    assert compute_key(GIT_SPEC) == "5501a05c6fc1"
    assert ToolchainStore(tmp_path).get_repository(GIT_SPEC).directory.name == "7059ba725228"


def test_a_wheel_counts_by_its_contents_and_not_by_its_path_or_credentials():
    key = compute_key(create_wheel_spec("a/tvm.whl"))
    assert compute_key(create_wheel_spec("b/tvm.whl", password="other")) == key
    assert compute_key(create_wheel_spec("a/tvm.whl", content="rebuilt")) != key


def test_an_unreadable_wheel_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="cannot read the wheel"):
        compute_key(InstallSpec("name", "wheel", f"{tmp_path}/absent.whl"))


def test_an_installed_toolchain_is_found_and_listed_with_its_stored_keys(tmp_path):
    stored_manifest = write_toolchain(tmp_path, GIT_SPEC, wheels_directory="sources/wheels")
    store = ToolchainStore(tmp_path)
    toolchain = use_toolchain(store, GIT_SPEC)

    assert toolchain.python == f"{tmp_path}/toolchains/{stored_manifest['id']}/venv/bin/python"
    assert toolchain.commit == COMMIT
    [manifest] = store.list_manifests()
    assert list(encode_manifest(manifest).items()) == list(stored_manifest.items())
    assert store.get_origin(toolchain).manifest == replace(manifest, wheels_directory=None)


def test_adopting_an_identical_installation_fetches_no_archive(tmp_path):
    stores = []
    for name in "source", "destination":
        write_toolchain(tmp_path / name, RELEASE_SPEC)
        stores.append(ToolchainStore(tmp_path / name))
    origin = stores[0].get_origin(use_toolchain(stores[0], RELEASE_SPEC))

    adopted = FakeClock().run(stores[1].adopt_toolchain(origin, Toolchain("name", ""), fetch_archive=None))
    assert adopted.python.startswith(f"{tmp_path}/destination/")


def test_a_toolchain_cannot_be_removed_until_its_user_closes(tmp_path):
    write_toolchain(tmp_path, RELEASE_SPEC)
    user = ToolchainStore(tmp_path)
    use_toolchain(user, RELEASE_SPEC)
    remover = ToolchainStore(tmp_path)
    [manifest] = remover.list_manifests()
    with pytest.raises(ToolchainInUseError):
        remover.remove_toolchain(manifest)

    user.close()
    remover.remove_toolchain(manifest)
    assert remover.list_manifests() == []


def test_shared_wheels_are_removed_with_the_last_toolchain_that_has_them(tmp_path):
    write_toolchain(tmp_path, GIT_SPEC, wheels_directory="sources/wheels")
    write_toolchain(tmp_path, replace(GIT_SPEC, packages=["torch"]), wheels_directory="sources/wheels")
    store = ToolchainStore(tmp_path)
    first, second = store.list_manifests()

    store.remove_toolchain(first)
    assert (store.root / "sources/wheels").exists()
    store.remove_toolchain(second)
    assert not (store.root / "sources/wheels").exists()


def test_removing_commits_spares_toolchains_in_use_and_those_named_after_a_branch(tmp_path):
    write_toolchain(tmp_path, GIT_SPEC)
    write_toolchain(tmp_path, replace(GIT_SPEC, name="fork@main", packages=["torch"]))
    store = ToolchainStore(tmp_path)
    use_toolchain(store, GIT_SPEC)

    store.remove_commits([COMMIT])
    assert list_names(store) == [GIT_SPEC.name, "fork@main"]
    store.release_commits([COMMIT])
    store.remove_commits([COMMIT])
    assert list_names(store) == ["fork@main"]


def test_listing_removes_what_a_killed_install_left(tmp_path):
    write_file(tmp_path / "toolchains/abc.lock", "")
    write_file(tmp_path / "toolchains/abc/lock.txt", "")
    assert ToolchainStore(tmp_path).list_manifests() == []
    assert not (tmp_path / "toolchains/abc").exists()


@pytest.mark.parametrize(
    "requirement",
    [
        "Apache_TVM",
        " apache.tvm[rpc]>=0.25",
        "/dist/apache_tvm-1-py3-none-any.whl",
        "file:///a-b/apache_tvm-1.whl",
    ],
)
def test_package_names_are_normalized(requirement):
    assert parse_package_name(requirement) == "apache-tvm"


def test_build_requirements_cover_the_ffi_and_exclude_options(tmp_path):
    write_file(tmp_path / "pyproject.toml", 'build-system.requires = ["scikit_build_core>=1", "--no-index"]')
    write_file(tmp_path / "3rdparty/tvm-ffi/setup.py", "")
    assert read_build_requirements(tmp_path) == ["scikit_build_core>=1", "setuptools", "cmake", "ninja"]
