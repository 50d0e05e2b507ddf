"""Networks of simulated machines. Ray runs only inside them, where it has no route out."""

import os
import shutil

import pytest

from tests.support.dependencies import report_missing
from tests.system.cluster.machines import Network


@pytest.fixture(scope="session")
def require_network_namespaces():
    if os.geteuid() != 0 or not shutil.which("ip"):
        report_missing("root with iproute2, for network namespaces,")


@pytest.fixture(scope="module")
def shared_network(require_network_namespaces, tmp_path_factory):
    """A network for a cluster that a module's tests share."""
    with Network(tmp_path_factory.mktemp("machines")) as network:
        yield network


@pytest.fixture
def network(require_network_namespaces, tmp_path_factory):
    with Network(tmp_path_factory.mktemp("machines")) as network:
        yield network


def pytest_itemcollected(item):
    # Otherwise each of xdist's processes would start its own clusters.
    item.add_marker(pytest.mark.xdist_group("cluster"))
