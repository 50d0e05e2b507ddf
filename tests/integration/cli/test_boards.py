"""Runs and comparisons on boards, which are TVM's real RPC servers on loopback."""

import sys

import pytest

from tests.support.boards import BoardFarm, kill_server
from tests.support.command_line import wait_for_command, wait_until
from tests.support.samples import save_model, write_file
from tvmci.planning.builtin_suites import SUITES_DIRECTORY

pytestmark = pytest.mark.xdist_group("boards")

HOOK_CALLING_WORKLOAD = """
@I.ir_module
class Module:
    @R.function(pure=False)
    def main(x: R.Tensor((4,), "float32")):
        x = R.match_cast(R.call_packed("on_board", x), R.Tensor((4,), "float32"))
        return R.add(x, x)

def expected(x):
    return x * 2
"""


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with BoardFarm(tmp_path_factory.mktemp("boards")) as board_farm:
        board_farm.add_boards("pi", survives_crashes=True)
        yield board_farm


def format_target(farm, key):
    return f"llvm -board={key}@{farm.tracker_address}"


def write_executable(path, commands):
    write_file(path, "\n".join(["#!/bin/sh", *commands])).chmod(0o755)


def test_suites_pass_on_a_board_and_are_timed_there(tvmci, farm):
    target = format_target(farm, "pi")
    vm_workloads = [SUITES_DIRECTORY / "vm/shape_values.py", SUITES_DIRECTORY / "vm/prim_arguments.py"]
    run = tvmci("run", "builtin:smoke", "builtin:decoder", *vm_workloads, "--target", target, "--json", "-")

    assert [result["status"] for result in run.results] == ["pass"] * 10, run.results
    assert run.exit_code == 0
    for result in run.results:
        assert result["target"] == target
        assert result["latency"]["circumstances"]["board"].startswith("127.0.0.1:")


def test_a_job_whose_board_dies_is_retried_on_another(tvmci, farm, tmp_path):
    write_file("job.py", HOOK_CALLING_WORKLOAD)
    servers = farm.add_boards("pair", count=2)
    pid_path = tmp_path / "server_pid"
    write_file(
        farm.hook_path,
        f"""
        if not os.path.exists("{pid_path}"):
            print(os.getpgid(0), file=open("{pid_path}", "w"), flush=True)
            time.sleep(600)
        """,
    )
    process = tvmci.start_process("run", "job.py", "--target", format_target(farm, "pair"), "--json", "-")
    server_pid = int(wait_until(lambda: pid_path.exists() and pid_path.read_text()))
    kill_server(next(server.process for server in servers if server.process.pid == server_pid))

    [result] = wait_for_command(process).results
    assert result["status"] == "pass"
    assert result["attempts"] == 2


def test_a_job_that_crashes_on_a_board_is_not_retried_and_an_unknown_key_is_unschedulable(tvmci, farm):
    write_file("job.py", HOOK_CALLING_WORKLOAD)
    write_file(farm.hook_path, "os.abort()")
    run = tvmci.run(
        "job.py", "--target", format_target(farm, "pi"), "--target", format_target(farm, "absent")
    )

    crashed, unschedulable = run.results
    assert crashed["status"] == "crash"
    assert crashed["attempts"] == 1
    assert unschedulable["status"] == "unschedulable"
    listed_keys = unschedulable["message"].partition("; it has ")[2].split(", ")
    assert "pi" in listed_keys


def test_a_comparison_deploys_each_runtime_once_and_links_with_the_boards_linker(tvmci, farm, tmp_path):
    save_model("m.onnx", "(float[64,64] x) => (float[64,64] y) { a = Neg(x)\n b = Abs(a)\n y = Relu(b) }")
    [deployed_server] = farm.add_boards("", is_tracked=False)
    record_deploy = f'echo "$TVMCI_BOARD $TVMCI_PYTHON" >>{tmp_path}/deploys'
    write_executable("deploy.sh", [record_deploy, "echo ready", f"echo {deployed_server.port}"])
    write_executable("link.sh", [f"echo linked >>{tmp_path}/links", 'exec g++ "$@"'])
    write_file(
        "tvmci.toml",
        f"""
        boards.pi = {{ tracker = "{farm.tracker_address}", linker = "./link.sh", deploy = "./deploy.sh" }}
        targets.pi = {{ kind = "llvm", board = "pi" }}
        """,
    )
    run = tvmci("compare", "pipeline:fused", "pipeline:default", "--threshold", "10%", "--json", "-")

    [comparison] = run.json["comparisons"]
    assert comparison["verdict"] == "slower"
    assert comparison["target"] == "llvm -board=pi"
    assert len(comparison["ratios"]) > 4
    assert (tmp_path / "deploys").read_text() == f"127.0.0.1 {sys.executable}\n"
    assert (tmp_path / "links").read_text() == "linked\n" * 2
