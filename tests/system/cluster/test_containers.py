"""Clusters as users start them: several machines, containers, PostgreSQL and production timeouts."""

import json
import shutil

from tests.support.command_line import wait_for_command, wait_until
from tests.support.dependencies import report_missing
from tests.support.samples import CASES_DIRECTORY, FAKE_NVML, save_model, write_file, write_script
from tests.system.cluster.machines import join_in_parallel, list_task_descriptions
from tvmci_worker.host.blob_cache import BlobCache

SUITE = f"""
measure = false

[targets]
cpu = "llvm"
arm = {{ kind = "llvm", mtriple = "aarch64-linux-gnu", build_only = true }}
gpu = "nvidia/nvidia-h100"

[[workloads]]
path = [
    "slow/*.py",
    "{CASES_DIRECTORY}/control_*",
    "{CASES_DIRECTORY}/relu_nan",
    "{CASES_DIRECTORY}/div_int_by_zero",
]
"""


def list_job_statuses(result):
    return [(job["workload"], job["target"], job["status"]) for job in result.results]


def read_cached_outcomes(home):
    cache = BlobCache(home / "cache", max_bytes=1 << 30)
    return [json.loads(cache.read_outcome(path.name)) for path in home.glob("cache/outcomes/*")]


def test_a_suite_survives_the_loss_of_a_worker_with_the_statuses_of_local_mode(
    network, tvmci, image, docker_engine, shared_toolchains, postgres_url
):
    write_file("tvmci.toml", SUITE)
    for number in range(6):
        when_run = "assert os.path.exists('/.dockerenv')\ntime.sleep(1.5)"
        write_script(f"slow/w{number}.py", f"# {number}", when_run=when_run)
    head = network.head
    worker_a = network.add_machine("a")
    worker_b = network.add_machine("b")
    (head.home / "toolchains").symlink_to(shared_toolchains)
    network.start_head("--db", postgres_url, "-j", 1)
    join_in_parallel([worker_a, worker_b], "-j", 1)
    workers = worker_a("cluster", "status", "--json", "-").json["workers"]
    assert [worker["name"] for worker in workers if worker["docker"]] == ["a", "b", "head"]
    assert "containers only" in worker_a("run", "--isolation", "process").stderr

    def is_b_running_slow_job():
        return any(task.startswith("execute w") for task in list_task_descriptions(head.list_workers()["b"]))

    client = worker_a.start_process("run", "--json", "-")
    wait_until(is_b_running_slow_job)
    containers_of_b = {"label": [f"tvmci={actor.pid}" for actor in worker_b.find_processes("WorkerActor")]}
    assert docker_engine.api.containers(filters=containers_of_b)
    worker_b.power_off()
    remote = wait_for_command(client)
    wait_until(lambda: not docker_engine.api.containers(filters=containers_of_b))

    local = tvmci("run", "--isolation", "docker", "--json", "-", TVMCI_HOME=str(head.home))
    assert list_job_statuses(remote) == list_job_statuses(local)
    assert remote.exit_code == local.exit_code == 3
    assert set(remote.json["counts"]) == {"pass", "mismatch", "crash", "built", "unschedulable"}
    assert "The worker b has stopped answering" in remote.stderr
    assert remote.json["installation"]["image"]

    write_file("tvmci.toml", "")
    arguments = ["pipeline:default", "pipeline:fused", CASES_DIRECTORY / "control_mlp", "--threshold=50%"]
    [comparison] = worker_a("compare", *arguments, "--json=-").json["comparisons"]
    assert len(comparison["ratios"]) >= 6
    assert comparison["base"]["worker"] == comparison["head"]["worker"]
    head.stop_nodes()
    worker_a.stop_nodes()


def test_a_gpu_job_is_built_on_a_cpu_worker_and_runs_on_the_gpu_worker(network, tmp_path):
    """NVML is faked, so the job ends where TVM opens the device."""
    if not shutil.which("nvcc"):
        report_missing("nvcc")
    network.start_head("--isolation", "process")
    write_file(tmp_path / "fake/pynvml.py", FAKE_NVML)
    gpu_worker = network.add_machine("gpu")
    gpu_worker.join_cluster(PYTHONPATH=str(tmp_path / "fake"))
    assert "1 Imagined H100 (sm_90)" in gpu_worker("cluster", "status").stdout

    targets = ["--target", "{cpu = 'llvm', cuda = 'cuda -arch=sm_90'}", "--target", "cuda -arch=sm_80"]
    matched_job, unmatched_job = gpu_worker.run(save_model("m.onnx"), *targets).results
    assert matched_job["worker"] == "gpu"
    assert matched_job["status"] == "unschedulable"
    assert "cannot open cuda:0" in matched_job["message"]
    assert (gpu_worker.home / "cache/blobs" / matched_job["artifact"]).exists()
    outcomes = read_cached_outcomes(network.head.home)
    builds = [outcome for outcome in outcomes if matched_job["artifact"] in outcome["blobs"].values()]
    assert [build["worker"] for build in builds] == ["head"]
    reason = "on gpu, the target needs a cuda GPU that runs sm_80, and the machine has sm_90"
    assert reason in unmatched_job["message"]

    write_file("test_it.py", "import pytest\ndef test_a(): pass\n@pytest.mark.gpu\ndef test_b(): pass")
    tests = gpu_worker("test", "--json=-").results
    assert [(test["status"], test["worker"]) for test in tests] == [("pass", "head"), ("pass", "gpu")]
