"""Addresses, tokens, and the choice of a node's name and IP address."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_cluster import create_node_settings
from tvmci.cluster.address import find_default_address, find_token, parse_address
from tvmci.cluster.network import choose_listen_ip
from tvmci.cluster.nodes import choose_node_name
from tvmci.cluster.records import get_record_path
from tvmci_worker.node.settings import encode_node_settings
from tvmci_worker.protocol.errors import UsageError


@given(
    ip=st.ip_addresses(v=4),
    prefix=st.sampled_from(["", "http://", " HTTP://"]),
    suffix=st.sampled_from(["", ":8470", ":8470/ "]),
)
def test_all_forms_of_an_address_have_one_canonical_form(ip, prefix, suffix):
    assert parse_address(f"{prefix}{ip}{suffix}") == f"http://{ip}:8470"


def test_https_has_its_own_default_port_and_localhost_is_loopback():
    assert parse_address("https://proxy.example.org") == "https://proxy.example.org:443"
    assert parse_address("localhost:9000") == "http://127.0.0.1:9000"


@pytest.mark.parametrize("text", ["", "head:99999", "ray://head", "http://user:secret@head", "head/path"])
def test_an_invalid_address_is_rejected_without_showing_credentials(text):
    with pytest.raises(UsageError, match="not a cluster's address") as caught:
        parse_address(text)
    assert "secret" not in str(caught.value)


@pytest.fixture
def recorded_node(tmp_path):
    node = create_node_settings(runtime_directory=tmp_path)
    node.token_path.write_text("the-token-of-the-node")
    get_record_path(node.name).write_text(encode_node_settings(node))
    return node


def test_a_nodes_token_is_used_only_for_its_own_head(recorded_node):
    assert find_token(recorded_node.head_address) == "the-token-of-the-node"
    with pytest.raises(UsageError, match="set TVMCI_TOKEN"):
        find_token("http://10.0.0.99:8470")


def test_the_environment_outranks_a_node_record(recorded_node, monkeypatch):
    assert find_default_address() == recorded_node.head_address
    monkeypatch.setenv("TVMCI_CLUSTER", "elsewhere")
    monkeypatch.setenv("TVMCI_TOKEN", " the-token-of-the-variable\n")
    assert find_default_address() == "elsewhere"
    assert find_token(recorded_node.head_address) == "the-token-of-the-variable"


def test_a_machine_without_a_node_has_no_default_address():
    with pytest.raises(UsageError, match="in no cluster"):
        find_default_address()


@pytest.mark.parametrize("token", ["too-short", "has a space in the middle", "é" * 20])
def test_a_malformed_token_is_rejected(token, monkeypatch):
    monkeypatch.setenv("TVMCI_TOKEN", token)
    with pytest.raises(UsageError, match="not a token"):
        find_token("http://10.0.0.5:8470")


def test_a_default_name_is_the_short_host_name_with_the_first_free_number():
    assert choose_node_name(None, "build_7.example.org", set()) == "build-7"
    assert choose_node_name(None, "build", {"build", "build-2"}) == "build-3"
    assert choose_node_name(None, "___", set()) == "worker"


@given(host_name=st.text(max_size=100))
def test_every_default_name_is_a_valid_name(host_name):
    first_name = choose_node_name(None, host_name, set())
    second_name = choose_node_name(None, host_name, {first_name})
    assert choose_node_name(second_name, "", {first_name}) == second_name


@pytest.mark.parametrize("name", ["", "-a", "a-", "a/b", "a" * 64, "é", "taken"])
def test_an_invalid_or_taken_name_is_rejected(name):
    with pytest.raises(UsageError):
        choose_node_name(name, "host", {"taken"})


def test_listen_stands_for_exactly_one_own_address():
    own_ips = ["127.0.0.1", "10.0.0.5"]
    assert choose_listen_ip("localhost", own_ips) == "127.0.0.1"
    assert choose_listen_ip("0.0.0.0", own_ips) == "10.0.0.5"
    with pytest.raises(UsageError, match=r"127\.0\.0\.1, 10\.0\.0\.5"):
        choose_listen_ip("10.0.0.6", own_ips)
    with pytest.raises(UsageError):
        choose_listen_ip("0.0.0.0", [*own_ips, "192.168.0.5"])
