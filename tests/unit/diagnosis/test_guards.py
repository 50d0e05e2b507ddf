"""Which toolchains can be bisected, and which workloads can be reduced."""

import pytest

from tests.support.fake_executor import create_source, create_toolchain, create_workload
from tvmci.diagnosis.guards import check_reducible, get_bisection_source
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainSource, ToolchainSpec
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.toolchain import InstallSpec


def create_other_source(name, kind, location):
    return ToolchainSource(ToolchainSpec(InstallSpec(name, kind, location)), create_toolchain(name))


OLD_RELEASE = create_source("0.1.0")
NEW_RELEASE = create_source("0.2.0")
CURRENT = create_other_source("current", "python", "/usr/bin/python")
OLD_COMMIT = create_other_source("fork@a", "git", "/fork")
NEW_COMMIT = create_other_source("fork@b", "git", "/fork")
FOREIGN_COMMIT = create_other_source("other@b", "git", "/other")


@pytest.mark.parametrize(
    ("good", "bad", "expected"),
    [
        (OLD_RELEASE, NEW_RELEASE, NEW_RELEASE),
        (OLD_RELEASE, CURRENT, OLD_RELEASE),
        (CURRENT, NEW_RELEASE, NEW_RELEASE),
        (OLD_COMMIT, NEW_COMMIT, NEW_COMMIT),
    ],
)
def test_the_revisions_between_are_installed_like_one_end(good, bad, expected):
    assert get_bisection_source(BySide(base=good, head=bad)) == expected


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (None, NEW_RELEASE, "not from a comparison"),
        (CURRENT, CURRENT, "two releases"),
        (CURRENT, NEW_COMMIT, "two releases"),
        (OLD_RELEASE, NEW_COMMIT, "two releases"),
        (OLD_COMMIT, FOREIGN_COMMIT, "two releases"),
    ],
)
def test_ends_without_a_common_history_are_rejected(good, bad, message):
    with pytest.raises(UsageError, match=message):
        get_bisection_source(BySide(base=good, head=bad))


def test_only_onnx_models_are_reducible():
    check_reducible([create_workload()])
    with pytest.raises(UsageError, match="only an ONNX model"):
        check_reducible([create_workload(), create_workload(kind="python")])
