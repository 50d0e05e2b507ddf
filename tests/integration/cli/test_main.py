"""The entry points: what they import, and that they work from an installed wheel."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command_line import REPOSITORY_ROOT, wait_for_command

HEAVY_MODULES = {"sqlalchemy", "pydantic", "numpy", "onnx", "tvm", "ray", "rich", "asyncio"}


def run_process(*command):
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return wait_for_command(process)


def list_loaded_modules(code):
    command = run_process(sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)")
    assert command.exit_code == 0, command.stderr
    return set(command.stdout.split())


def test_importing_the_package_loads_no_other_module_of_tvmci():
    module_names = list_loaded_modules("import tvmci")
    assert {name for name in module_names if name.startswith("tvmci")} == {"tvmci"}


def test_help_loads_nothing_heavy():
    module_names = list_loaded_modules(
        "from tvmci.cli.main import app\napp(['--help'], standalone_mode=False)"
    )
    assert "typer" in module_names
    assert module_names.isdisjoint(HEAVY_MODULES)


@pytest.mark.parametrize("front_end", ["tvmci.cli.run_report", "tvmci.api.runs"])
def test_nothing_slow_is_imported_before_a_runs_first_sandbox(front_end):
    module_names = list_loaded_modules(
        f"import {front_end}, tvmci.workflows.dispatch, tvmci.execution.local_executor"
    )
    assert module_names & HEAVY_MODULES == {"asyncio"}


def test_the_package_runs_as_a_module():
    assert run_process(sys.executable, "-m", "tvmci", "--help").stdout.startswith("Usage: tvmci ")
    assert run_process(sys.executable, "-m", "tvmci", "run", "missing.onnx").exit_code == 2


def test_the_wheel_runs_outside_the_checkout():
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "build", "--wheel", "--out-dir", ".", REPOSITORY_ROOT], check=True)
    subprocess.run([*uv, "venv", "--python", sys.executable, "env"], check=True)
    [wheel] = Path().glob("*.whl")
    constraints = REPOSITORY_ROOT / "constraints.txt"
    subprocess.run([*uv, "pip", "install", "--python", "env", "-c", constraints, wheel], check=True)
    assert list(Path("env/lib").glob("*/site-packages/tvmci/py.typed"))

    command = run_process(
        "env/bin/tvmci", "run", "builtin:smoke", "builtin:vm", "-k", "mlp or recursion", "--json=-"
    )
    assert command.statuses == {"mlp": "pass", "recursion": "pass"}

    code = "import tvmci; print(tvmci.run('builtin:smoke', k='mlp', no_measure=True).counts)"
    assert run_process("env/bin/python", "-c", code).stdout == "{'pass': 1}\n"
