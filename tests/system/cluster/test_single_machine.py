"""A head on loopback that is its own worker, and everything that a client can ask of it."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.browser import read_dashboard_url
from tests.support.command_line import wait_for_command, wait_until
from tests.support.samples import CASES_DIRECTORY, assert_known_outcomes, save_model, write_file, write_script
from tests.system.cluster.machines import list_task_descriptions, wait_for_success

NODE_NAME = "main"
ADDRESS = "http://127.0.0.1:8470"
QUICK_CASES = (CASES_DIRECTORY, "-k", "not elements_symbolic")  # which takes 15 s to compile


def read_token(head):
    return (head.home / "cluster/token").read_text()


@pytest.fixture(scope="module")
def head(shared_network, shared_toolchains):
    head = shared_network.head
    (head.home / "toolchains").symlink_to(shared_toolchains)
    head.env["UV_OFFLINE"] = "1"  # a bisection would ask the package index for releases
    flags = ["--isolation=process", "--label=big", f"--name={NODE_NAME}", "--patience=77", "--json=-"]
    started = head("cluster", "start", *flags)
    assert started.json["address"] == ADDRESS
    assert read_token(head) not in started.stdout + started.stderr
    head.env["TVMCI_CLUSTER"] = "localhost"
    yield head

    assert head.count_unroutable_packets() == 0
    runtime_directory = head.read_node_settings(NODE_NAME).runtime_directory
    with subprocess.Popen(
        [*head.prefix, "cat"], stdin=subprocess.PIPE, env=os.environ | head.env
    ) as unrelated:
        assert head("cluster", "stop", "--json", "-").json["stopped"] == [NODE_NAME]
        assert unrelated.poll() is None
    assert not runtime_directory.exists()
    wait_until(lambda: not head.list_processes())


def test_the_status_lists_the_worker_and_the_node_has_its_flags(head):
    status = head("cluster", "status", "--json", "-").json
    assert status["address"] == ADDRESS
    assert status["isolation"] == "process"
    [worker] = [worker for worker in status["workers"] if worker["name"] == NODE_NAME]
    assert worker["labels"] == ["big"]
    assert worker["slots"] == len(os.sched_getaffinity(0))
    assert head.read_node_settings(NODE_NAME).worker_wait_timeout_s == 77


def test_all_ports_are_on_loopback_and_each_service_requires_the_token(head):
    listening_addresses = [line.split()[4] for line in head.run_shell("ss -Hltnu").splitlines()]
    assert listening_addresses
    for address in listening_addresses:
        assert re.match(r"(\[::ffff:)?127\.0\.0\.1\b", address)

    jobs_api_port = head.read_node_settings(NODE_NAME).jobs_api_port
    assert head.fetch_url(f"{ADDRESS}/api/runs?limit=1").status_code == 401
    assert head.fetch_url(f"{ADDRESS}/api/blobs/{'0' * 64}").status_code == 401
    assert head.fetch_url(f"http://127.0.0.1:{jobs_api_port}/api/jobs/").status_code == 401
    rejected = head("runs", TVMCI_TOKEN="x" * 32)
    assert rejected.exit_code == 2
    assert "refuses the token" in rejected.stderr
    # The saved token is not sent to another address.
    assert "set TVMCI_TOKEN" in head("runs", "--cluster", "127.0.0.1:9").stderr


def test_results_reports_and_exit_code_are_those_of_local_mode(head):
    remote = head.run(*QUICK_CASES, "--junit", "remote.xml")
    assert_known_outcomes(remote, remote.json["tvm_version"])
    local = head.run(*QUICK_CASES, "--db", "local.db")  # which outranks TVMCI_CLUSTER
    for remote_job, local_job in zip(remote.results, local.results, strict=True):
        keys = ["workload", "target", "status", "phase", "cause", "artifact", "mismatches"]
        if remote_job["workload"] == "scatter_elements_out_of_range":
            keys.remove("cause")  # it corrupts the heap, so its signal varies
        assert {key: remote_job[key] for key in keys} == {key: local_job[key] for key in keys}
    assert remote.exit_code == local.exit_code == 1
    assert "<failure" in Path("remote.xml").read_text()

    run_id = remote.json["run"]
    assert f"tvmci accept {run_id} --cluster {ADDRESS}" in head("show", run_id, "--cluster", ADDRESS).stdout
    assert head("show", remote["relu_nan"]["id"]).stdout.startswith("relu_nan: mismatch")
    assert head("accept", run_id).exit_code == 0
    rerun = head.run(*QUICK_CASES)
    assert rerun.exit_code == 0
    assert rerun["control_mlp"]["build_cached"]


def test_a_large_git_ignored_model_is_uploaded_once_and_is_timed(head):
    write_file(".gitignore", "*.onnx\n*.bin\n")
    weights = np.random.default_rng(0).random(14 << 20, np.float32)
    save_model(
        "large.onnx", "(int64[1] i) => (float[1] y) { y = Gather(w, i) }", external="large.bin", w=weights
    )
    write_file(
        "lower.py", "from tvm import relax\n\ndef make():\n    return relax.transform.CanonicalizeBindings()"
    )
    arguments = ["run", "large.onnx", "--pipeline=lower.py:make", "--json=-"]

    first = head(*arguments)
    assert "Sending 3 files, 56 MiB" in first.stderr
    assert first["large"]["status"] == "pass"
    assert first["large"]["passes"][0] == "CanonicalizeBindings"

    second = head(*arguments)
    assert "Sending" not in second.stderr
    assert second["large"]["build_cached"]
    assert second["large"]["latency"]["median_s"] > 0


def test_a_job_that_no_worker_matches_is_unschedulable_with_the_reason(head):
    save_model("m.onnx")
    reasons_by_target = {
        "llvm -mtriple=aarch64-linux-gnu": "aarch64",
        "llvm -mattr=+xop": "fma4, xop",
        "nvidia/nvidia-h100": "runs sm_90",
    }
    target_flags = [f"--target={target}" for target in ["llvm", *reasons_by_target]]
    result = head.run("m.onnx", "--worker-label", "big", *target_flags)
    assert result.exit_code == 3
    matched_job, *unmatched_jobs = result.results
    assert matched_job["status"] == "pass"
    for job, reason in zip(unmatched_jobs, reasons_by_target.values(), strict=True):
        assert job["status"] == "unschedulable"
        assert reason in job["message"]

    write_file("tvmci.toml", '[[workloads]]\npath = "m.onnx"\nworker_labels = ["rare"]')
    assert f"on {NODE_NAME}, the machine lacks the label rare" in head.run()["m"]["message"]
    assert "needs 900 TiB" in head.run("m.onnx", "--worker-memory", "900T")["m"]["message"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "m.onnx", "--toolchain", sys.executable], "build a wheel"),
        (["run", "m.onnx", "--toolchain", "git:.@main"], "push it"),
        (["run", "m.onnx", "--target", "llvm -mcpu=skylike"], "skylake"),
        (["run", "m.onnx", "--cluster", ADDRESS, "--db", "x.db"], "its own database"),
        (["run", "m.onnx", "--cluster", "ray://x:1"], "not a cluster's address"),
        (["run", "m.onnx", "--detach", "--db", "x.db"], "needs --cluster"),
        (["cluster", "start"], "running already"),
        (["cluster", "join", ADDRESS, "--name", NODE_NAME], f"node called {NODE_NAME} already"),
        (["show", "999"], "the cluster has no run 999"),
    ],
)
def test_a_usage_error_exits_2(head, arguments, message):
    save_model("m.onnx")
    result = head(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_run_outlives_its_client_and_only_ctrl_c_or_cancel_stops_it(head, tmp_path, monkeypatch):
    gate_path = tmp_path / "gate"
    # The secret is reversed here, so that the workload's source does not contain it.
    when_run = f"""
        assert os.environ['SECRET'][::-1] == '2retnuh'
        while not os.path.exists({str(gate_path)!r}): time.sleep(0.05)
    """
    write_script("blocked.py", when_run=when_run)
    monkeypatch.setenv("SECRET", "hunter2")

    def is_job_running():
        worker = head.list_workers(ADDRESS, read_token(head))[NODE_NAME]
        return "execute blocked" in list_task_descriptions(worker)

    try:
        run_id = int(head("run", "blocked.py", "--no-measure", "--env", "SECRET", "--detach").stdout)
        wait_until(is_job_running)
        assert "has stopped" in head("cancel", run_id).stdout
        wait_until(lambda: not is_job_running())
        assert "began on a cluster" in head("resume", run_id, "--db", head.home / "tvmci.db").stderr

        client = head.start_process("resume", run_id)
        wait_until(is_job_running)
        client.send_signal(signal.SIGINT)
        interrupted = wait_for_command(client)
        assert interrupted.exit_code == 130
        assert "1 cancelled" in interrupted.stdout
        assert not is_job_running()

        client = head.start_process("resume", run_id)
        wait_until(is_job_running)
        client.terminate()
        wait_for_command(client)
    finally:
        gate_path.touch()
    finished = head("show", run_id, "--wait", "--json", "-")
    assert finished.exit_code == 0
    assert finished.statuses == {"blocked": "pass"}

    stored_paths = [
        *head.home.glob("tvmci.db*"),
        *head.home.glob("cluster/events/*"),
        *head.read_node_settings(NODE_NAME).runtime_directory.rglob("*.log"),
    ]
    assert [path for path in stored_paths if b"hunter2" in path.read_bytes()] == []


def test_a_worker_gets_a_copy_of_a_toolchain_that_it_cannot_install(head, tvmci, tmp_path):
    wait_for_success(tvmci.start_process("toolchain", "install", "0.26.0", TVMCI_HOME=str(head.home)))
    worker_env = {"TVMCI_HOME": str(tmp_path / "other"), "UV_NO_CACHE": "1", "TVMCI_TOKEN": read_token(head)}
    wait_for_success(
        head.start_process("cluster", "join", ADDRESS, "--name=second", "--label=second", **worker_env)
    )
    try:
        result = head.run(save_model("m.onnx"), "--toolchain", "0.26.0", "--worker-label", "second")
    finally:
        head("cluster", "stop", **worker_env)
    assert result.json["tvm_version"] == "0.26.0"
    assert result["m"]["status"] == "pass"
    assert result["m"]["worker"] == "second"
    assert f"Sending the toolchain 0.26.0 from {NODE_NAME}" in result.stderr


def test_nights_and_diagnoses_run_on_the_head_and_its_dashboard_shows_the_workers(head, tvmci):
    releases = ["0.25.0.post1", "0.26.0"]
    for release in releases:  # outside the namespace, since the head reaches no package index
        wait_for_success(tvmci.start_process("toolchain", "install", release, TVMCI_HOME=str(head.home)))
    flags = ["--no-measure", "--budget=0.1", "--json=-", *(f"--revision={release}" for release in releases)]
    nightly = head("nightly", CASES_DIRECTORY / "clip_nan_input", *flags)
    assert nightly.exit_code == 1, nightly.stderr
    [alert] = nightly.json["raised"]
    assert alert["kind"] == "broke"

    wait_for_success(head.start_process("reduce", alert["diagnosed"], "--output=small"))
    assert Path("small/test_data_set_0/output_0.pb").exists()
    assert "R.isnan(x)" in head("show", alert["diagnosed"]).stdout

    dashboard = head.start_process("serve", "--port=0")
    try:
        url = read_dashboard_url(dashboard)
        assert "1 job broke" in head.fetch_url(f"{url}/").text
        assert f"The cluster at {ADDRESS}, live" in head.fetch_url(f"{url}/workers").text
    finally:
        dashboard.terminate()
    wait_for_success(dashboard)
