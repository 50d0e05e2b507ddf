"""Stopping recorded nodes and failing to start one, with stand-ins for the supervisor's and Ray's processes."""

import json
import subprocess
import sys

import pytest

from tests.support.command_line import TvmciCommand
from tvmci.cluster import nodes
from tvmci.cluster.network import probe_port
from tvmci.cluster.records import get_record_path, read_node_records
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

# Appends its name to a file on SIGTERM. It prints a line once it has installed the handler.
STAND_IN_SOURCE = """
import signal, sys
def record_signal(*_):
    with open(sys.argv[1], "a") as file:
        print(sys.argv[2], file=file)
    sys.exit()
signal.signal(signal.SIGTERM, record_signal)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start_stand_in(tmp_path):
    processes = []

    def start_process(name, **env):
        command = [sys.executable, "-c", STAND_IN_SOURCE, tmp_path / "signals", name]
        process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        processes.append(process)
        process.stdout.readline()
        return process

    yield start_process
    for process in processes:
        process.communicate()


def write_released_record(name, runtime_directory):
    """Write a head's record as release 0.1.0 did, and return its text."""
    runtime_directory.mkdir()
    record = {
        "name": name,
        "address": "http://127.0.0.1:8470",
        "ip": "127.0.0.1",
        "home": "/home",
        "folder": str(runtime_directory),
        "cache_bytes": 1024,
        "slots": None,
        "docker": None,
        "is_worker": True,
        "is_head": True,
        "isolation": "process",
        "patience_s": 120,
        "jobs_port": 40123,
    }
    get_record_path(name).write_text(json.dumps(record))
    return json.dumps(record)


def test_stop_ends_a_node_of_the_first_release_in_order_and_no_other_process(tmp_path, start_stand_in):
    runtime_directory = tmp_path / "runtime"
    settings = write_released_record("old", runtime_directory)
    other_settings = write_released_record("other", tmp_path / "other")
    start_stand_in("raylet", TVMCI_NODE=settings, RAY_TMPDIR=str(runtime_directory))
    start_stand_in("orchestrator.cluster.ray_job", TVMCI_NODE=settings, RAY_TMPDIR=str(runtime_directory))
    start_stand_in("supervisor", TVMCI_NODE=settings)
    start_stand_in("another node's supervisor", TVMCI_NODE=other_settings)
    start_stand_in("another Ray", RAY_TMPDIR=str(tmp_path))
    start_stand_in("an unrelated program", TVMCI_NODE="not JSON")

    stopped = TvmciCommand()("cluster", "stop", "--name", "old", "--json", "-")
    assert stopped.json["stopped"] == ["old"]
    signalled = (tmp_path / "signals").read_text().splitlines()
    assert signalled == ["supervisor", "orchestrator.cluster.ray_job", "raylet"]
    assert not runtime_directory.exists()
    assert [node.name for node in read_node_records()] == ["other"]


def test_stopping_an_unknown_node_suggests_the_nearest_name(tmp_path):
    write_released_record("builder", tmp_path / "runtime")
    with pytest.raises(UsageError, match="the nearest is 'builder'"):
        nodes.stop_nodes("bilder")


def test_a_node_whose_ray_exits_fails_to_start_with_its_log_and_is_cleaned_up(tmp_path, monkeypatch):
    fake_ray = tmp_path / "fake/ray/__init__.py"
    fake_ray.parent.mkdir(parents=True)
    fake_ray.write_text("raise SystemExit('this Ray is broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "fake"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-docker")
    options = nodes.HeadOptions(
        database_url=f"sqlite:///{tmp_path}/test.db", port=find_two_free_ports(), isolation="process"
    )
    with pytest.raises(InfrastructureError, match=r"(?s)the node did not start.*this Ray is broken"):
        nodes.start_head(options, nodes.WorkerOptions())
    assert read_node_records() == []


def find_two_free_ports():
    """Return a free port of loopback whose successor is free too."""
    while True:
        port = probe_port("127.0.0.1", 0)
        try:
            return probe_port("127.0.0.1", port + 1) - 1
        except UsageError:
            continue
