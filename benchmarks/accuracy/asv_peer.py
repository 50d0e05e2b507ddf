"""Has asv compare the programs that tvmci built, as two commits of a repository."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

FLAGS_BY_SETTING = {"defaults": [], "best": ["--interleave-rounds", "-a", "rounds=5", "--factor", "1.015"]}

_BENCHMARK_SOURCE = """
import json, os, sys
import programs
PROGRAMS = json.load(open(os.path.join(sys.prefix, "side.json")))

class Kernels:
    params = sorted(PROGRAMS)

    def setup(self, name):
        self.vm, self.x = programs.load_program(PROGRAMS[name])
        self.main = self.vm["main"]

    def time_main(self, name):
        self.main(self.x)
"""
_CONFIG = {
    "version": 1,
    "project": "kernels",
    "repo": ".",
    "branches": ["main"],
    "environment_type": "virtualenv",
    "build_command": [],
    "uninstall_command": [],
    "install_command": ["/bin/cp {build_dir}/side.json {env_dir}/side.json"],
}


def create_project(directory: Path, programs: dict[str, dict[str, dict]]) -> None:
    """Install asv in `directory`, with a commit for each side of `programs`, which are by name and side."""

    def run_command(*command: str) -> None:
        subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)

    (directory / "benchmarks").mkdir(parents=True)
    (directory / "benchmarks/__init__.py").touch()
    (directory / "benchmarks/kernels.py").write_text(_BENCHMARK_SOURCE)
    (directory / "asv.conf.json").write_text(json.dumps(_CONFIG))
    run_command("git", "init", "--quiet", "--initial-branch=main")
    for side in "base", "head":
        (directory / "side.json").write_text(
            json.dumps({name: sides[side] for name, sides in programs.items()})
        )
        run_command("git", "add", "side.json")
        run_command(
            "git", "-c", "user.name=x", "-c", "user.email=x@example.invalid", "commit", "--quiet", "-m", side
        )

    uv_command = [sys.executable, "-m", "uv", "--quiet"]
    run_command(*uv_command, "venv", "--python", sys.executable, "asv")
    run_command(*uv_command, "pip", "install", "--python", "asv", "asv==0.6.*", "virtualenv")
    _run_asv(directory, "machine", "--yes")
    _run_asv(directory, "setup")
    # Lets asv's environment import this one's TVM, and programs.py.
    [site_packages] = directory.glob("env/*/lib/*/site-packages")
    (site_packages / "tvm.pth").write_text(
        f"{sysconfig.get_path('purelib')}\n{Path(__file__).absolute().parent}\n"
    )


def find_changes(directory: Path, setting: str) -> dict[str, str]:
    """Return `slower` or `faster` for each program that asv reports as changed."""
    output = _run_asv(directory, "continuous", *FLAGS_BY_SETTING[setting], "main~", "main")
    assert "BENCHMARKS" in output, output
    changes = re.findall(r"^\| ([+-]) .*time_main\('(.*)'\)", output, re.MULTILINE)
    return {name: "slower" if sign == "+" else "faster" for sign, name in changes}


def _run_asv(directory: Path, *arguments: str) -> str:
    env = dict(os.environ, HOME=str(directory), TVM_NUM_THREADS="1")
    completed = subprocess.run(
        [directory / "asv/bin/asv", *arguments], cwd=directory, env=env, capture_output=True, text=True
    )
    assert completed.returncode in (0, 1), completed.stdout + completed.stderr
    assert "failed" not in completed.stdout, completed.stdout + completed.stderr
    return completed.stdout
