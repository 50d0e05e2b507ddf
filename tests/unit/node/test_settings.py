"""The stored form of a node's settings, and how Ray is started from them."""

import json
from pathlib import Path

from tests.support.fake_cluster import create_node_settings
from tvmci_worker.node.ray_node import build_ray_command, prepare_ray_environment
from tvmci_worker.node.settings import NodeSettings, decode_node_settings, encode_node_settings
from tvmci_worker.node.timeouts import ClusterTimeouts

# As release 0.1.0 wrote it.
RELEASED_RECORD = {
    "name": "head",
    "address": "http://10.0.0.5:8470",
    "ip": "10.0.0.5",
    "home": "/home/me/tvmci",
    "folder": "/tmp/tvmci-abc",
    "cache_bytes": 1024,
    "slots": 3,
    "docker": "28.0",
    "is_worker": False,
    "is_head": True,
    "isolation": "process",
    "patience_s": 120,
    "jobs_port": 40123,
}


def test_a_record_of_the_first_release_is_read_with_the_default_timeouts():
    assert decode_node_settings(json.dumps(RELEASED_RECORD)) == NodeSettings(
        name="head",
        head_address="http://10.0.0.5:8470",
        ip="10.0.0.5",
        home=Path("/home/me/tvmci"),
        runtime_directory=Path("/tmp/tvmci-abc"),
        cache_size_bytes=1024,
        max_slot_count=3,
        docker_version="28.0",
        timeouts=ClusterTimeouts(),
        is_worker=False,
        is_head=True,
        isolation="process",
        worker_wait_timeout_s=120,
        jobs_api_port=40123,
    )


def test_a_record_with_the_default_timeouts_is_written_as_the_first_release_wrote_it():
    text = json.dumps(RELEASED_RECORD)
    assert encode_node_settings(decode_node_settings(text)) == text


def test_settings_survive_their_stored_form():
    settings = create_node_settings(is_head=True, timeouts=ClusterTimeouts(heartbeat_timeout_s=0.5))
    assert decode_node_settings(encode_node_settings(settings)) == settings


def test_ray_gets_a_private_home_and_none_of_the_users_ray_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "another cluster")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    timeouts = ClusterTimeouts(ray_reconnect_timeout_s=7)
    env = prepare_ray_environment(create_node_settings(runtime_directory=tmp_path, timeouts=timeouts))
    assert "RAY_ADDRESS" not in env
    assert env["RAY_USAGE_STATS_ENABLED"] == "0"
    assert env["RAY_AUTH_MODE"] == "token"
    assert env["RAY_gcs_rpc_server_reconnect_timeout_s"] == "7"
    assert Path(env["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
    assert env["TVMCI_USER_HOME"] == str(Path.home())


def test_only_a_worker_gets_the_label_and_only_a_head_opens_the_jobs_api():
    worker_command = " ".join(build_ray_command(create_node_settings("a"), "10.0.0.5:8471"))
    assert "--address 10.0.0.5:8471" in worker_command
    assert "--labels tvmci-worker=a" in worker_command
    assert "--dashboard-port" not in worker_command

    head = create_node_settings(is_head=True, is_worker=False, jobs_api_port=40123)
    head_command = " ".join(build_ray_command(head, head.ray_address))
    assert "--head --port 8471" in head_command
    assert "--dashboard-host 127.0.0.1 --dashboard-port 40123" in head_command
    assert "--labels" not in head_command
