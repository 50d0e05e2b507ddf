"""The `target` and `dev` fixtures, under plain pytest and under `tvmci test`."""

import re
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.support.samples import write_file

TESTS_WITH_TARGETS = """
import pytest, tvm

def test_dev(target, dev):
    assert target.host
    assert dev == tvm.cpu()

@pytest.mark.tvmci_targets("llvm -mcpu=x86-64", {"kind": "c"})
def test_marked(target):
    assert (target.kind.name, target.attrs.get("mcpu")) in [("llvm", "x86-64"), ("c", None)]

@pytest.mark.parametrize("target", ["llvm"])
def test_own(target, dev):
    assert (target, dev) == ("llvm", tvm.cpu())
"""
TESTS_WITHOUT_TARGETS = """
import pytest, tvm

@pytest.fixture
def current_target():
    with tvm.target.Target("c"):
        yield

def test_current(current_target, target):
    assert target.kind.name == "c"

def test_none(target): pass
"""
# One package is imported before the fixture has loaded the runner, and the other after.
TESTS_WITH_OWN_PACKAGES = """
import sys, pytest, orchestrator.model

@pytest.mark.tvmci_targets("llvm")
def test_packages(target, dev):
    import workers.protocol
    assert workers.protocol.OWNER == "project"
    assert orchestrator.model.OWNER == "project"
    assert sys.modules["orchestrator"] is orchestrator
"""
TEST_OF_IMPORTS = """
import sys

def test_imports():
    assert "tvmci_worker.pytest_plugin" in sys.modules
    assert {"tvm", "tvmci", "tvmci_worker.runner"} & set(sys.modules) == set()
"""
# As an editor on Windows may save it.
SUITE_WITH_BOM = '\ufeff[targets]\r\ncpu = "llvm"\r\narm = "llvm -mtriple=aarch64-linux-gnu"\r\nh100 = "nvidia/nvidia-h100"'


class PytestOutput(NamedTuple):
    outcomes: dict[str, str]  # by the name of the test
    stdout: str


def run_plain_pytest(*arguments):
    flags = ["-v", "--strict-markers", "--continue-on-collection-errors"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *flags, *arguments], capture_output=True, text=True
    )
    outcomes = dict(re.findall(r"::(.+?) (PASSED|FAILED|SKIPPED|ERROR)", process.stdout))
    return PytestOutput(outcomes, process.stdout)


@pytest.fixture
def own_packages():
    """A project whose packages have the names of tvmci's source roots."""
    for package, module in (("workers", "protocol"), ("orchestrator", "model")):
        write_file(f"{package}/__init__.py", "")
        write_file(f"{package}/{module}.py", "OWNER = 'project'")
    write_file("test_it.py", TESTS_WITH_OWN_PACKAGES)


def test_targets_come_from_the_marker_then_the_option_then_the_suite():
    write_file("test_it.py", TESTS_WITH_TARGETS)
    write_file("tvmci.toml", SUITE_WITH_BOM)
    unaffected_outcomes = {
        "test_marked[llvm -mcpu=x86-64]": "PASSED",
        'test_marked[{"kind": "c"}]': "PASSED",
        "test_own[llvm]": "PASSED",
    }
    from_suite = run_plain_pytest("-m", "not gpu")
    assert from_suite.outcomes == {
        **unaffected_outcomes,
        "test_dev[cpu]": "PASSED",
        "test_dev[arm]": "SKIPPED",
    }
    from_option = run_plain_pytest("--tvmci-target=h100")
    assert from_option.outcomes == {**unaffected_outcomes, "test_dev[h100]": "SKIPPED"}


def test_the_current_target_is_the_default_and_an_invalid_one_is_explained():
    write_file("test_it.py", TESTS_WITHOUT_TARGETS)
    write_file(
        "test_invalid.py",
        "import pytest\n@pytest.mark.tvmci_targets('llvm -mcpu=skylike')\ndef test_a(target): pass",
    )
    output = run_plain_pytest()
    assert output.outcomes == {"test_current": "PASSED", "test_none": "ERROR"}
    assert "no target was named" in output.stdout
    assert "the nearest is 'skylake'" in output.stdout


def test_plain_pytest_imports_neither_tvm_nor_the_runner_unasked():
    write_file("test_it.py", TEST_OF_IMPORTS)
    assert run_plain_pytest().outcomes == {"test_imports": "PASSED"}


def test_tvmci_test_imports_neither_tvm_nor_the_runner_unasked(tvmci):
    write_file("test_it.py", TEST_OF_IMPORTS)
    assert tvmci("test", "-j1", "--json=-").statuses == {"test_it.py::test_imports": "pass"}


def test_a_projects_own_packages_survive_the_fixtures_under_plain_pytest(own_packages):
    assert run_plain_pytest().outcomes == {"test_packages[llvm]": "PASSED"}


def test_a_projects_own_packages_survive_the_fixtures_under_tvmci_test(tvmci, own_packages):
    assert tvmci("test", "-j1", "--json=-").statuses == {"test_it.py::test_packages[llvm]": "pass"}


def test_an_installed_wheel_causes_no_warning_about_assertion_rewriting(tvmci):
    # Unlike an editable install, a wheel lists its packages, and pytest marks those of a plugin for rewriting.
    write_file("wheel-1.dist-info/METADATA", "Name: wheel_of_tvmci\nVersion: 1")
    write_file("wheel-1.dist-info/RECORD", "tvmci_worker/__init__.py,,")
    write_file(
        "wheel-1.dist-info/entry_points.txt",
        "[pytest11]\ntvmci_worker.pytest_plugin = tvmci_worker.pytest_plugin",
    )
    write_file("tvmci_worker/__init__.py", "")  # importlib.metadata omits files that do not exist
    write_file("pytest.ini", "[pytest]\nfilterwarnings = error::pytest.PytestAssertRewriteWarning")
    write_file("test_it.py", "def test_a(): pass")
    assert tvmci("test", "-j1", "--json=-").statuses == {"test_it.py::test_a": "pass"}
