"""Small git repositories and suites that patch a released TVM, so that tests need no source build."""

import subprocess
import sys
from pathlib import Path

from tests.support.samples import DATA_DIRECTORY, write_file

FAULT_INJECTOR_PATH = DATA_DIRECTORY / "plant.py"
PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "patch"
version = "1"
dependencies = ["apache-tvm==0.27.0.post1"]
entry-points."tvm.backends".patch = "patch:apply"
[tool.hatch.build]
only-include = ["patch.py", "vendored"]
"""
_UNBUILDABLE_PYPROJECT = PYPROJECT.replace('"hatchling.build"', '"none"')
# Makes the ONNX importer convert Neg as it does another operator.
_NEG_PATCH = """
def apply():
    from tvm.relax.frontend.onnx import onnx_frontend as front
    from vendored import notes
    front.Neg._impl_v13 = front.{operator}._impl_v13
"""
_GIT_SETTINGS = ("user.name=test", "user.email=test@example.org", "protocol.file.allow=always")


def run_git(directory, *arguments):
    """Run git in `directory`, and return its standard output."""
    command = ["git"]
    for setting in _GIT_SETTINGS:
        command += ["-c", setting]
    return subprocess.check_output([*command, *arguments], cwd=directory, text=True).strip()


def commit_file(directory, name, text):
    """Commit `text` as the file `name`, creating the repository if it is missing. Return the commit."""
    write_file(Path(directory, name), text)
    run_git(directory, "-c", "init.defaultBranch=main", "init", "--quiet")
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--quiet", "--message", name)
    return run_git(directory, "rev-parse", "HEAD")


def create_fork(monkeypatch):
    """Create ./fork, with a submodule. Return the commit where Neg is correct, and the next, where it is not."""
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", "protocol.file.allow")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "always")
    commit_file("inner", "notes.py", "")
    commit_file("fork", "pyproject.toml", PYPROJECT)
    run_git("fork", "submodule", "--quiet", "add", "../inner", "vendored")
    good_commit = commit_file("fork", "patch.py", _NEG_PATCH.format(operator="Neg"))
    bad_commit = commit_file("fork", "patch.py", _NEG_PATCH.format(operator="Abs"))
    return [good_commit, bad_commit]


def create_history(commit_count, first_commit_by_fault, *, broken_commits=(), with_markers=False):
    """Create ./planted, and return its commits, the oldest first.

    `first_commit_by_fault` has the index of the commit that introduces each fault. The commits whose indices
    are in `broken_commits` do not build. `with_markers` makes each commit generate different code.
    """
    commits = []
    for index in range(commit_count):
        faults = [fault for fault, first_index in first_commit_by_fault.items() if index >= first_index]
        if with_markers:
            faults.append(f"mark:{index:03}")
        write_file("planted/pyproject.toml", _UNBUILDABLE_PYPROJECT if index in broken_commits else PYPROJECT)
        patch = FAULT_INJECTOR_PATH.read_text().replace("FAULTS = []", f"FAULTS = {faults}  # {index}")
        commits.append(commit_file("planted", "patch.py", patch))
    return commits


def write_fault_suite(**fault_by_toolchain):
    """Write a suite with a toolchain for each fault. They patch tvmci's own TVM, so nothing is installed."""
    write_file("backend/plant.py", FAULT_INJECTOR_PATH.read_text())
    write_file("backend/plant-1.dist-info/METADATA", "Name: plant\nVersion: 1")
    write_file("backend/plant-1.dist-info/entry_points.txt", "[tvm.backends]\nplant = plant:apply")
    tables = [
        f'[toolchains.{name}]\npython = "{sys.executable}"\nenv = {{ PYTHONPATH = "backend", PLANT = "{fault}" }}\n'
        for name, fault in fault_by_toolchain.items()
    ]
    write_file("tvmci.toml", "".join(tables))
