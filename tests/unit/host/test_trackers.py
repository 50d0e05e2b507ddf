"""Parsing the addresses of trackers and boards."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tvmci_worker.host.trackers import Address, parse_address


@given(st.text("a.:[] \0\ud800é", max_size=4), st.text("019٣²-", max_size=8))
@example("a", "0000019999")
@example("[]", "1")
@example("a\0", "1")
@example("a..b", "1")
def test_any_address_is_rejected_or_valid_for_a_socket(host, port):
    try:
        address = parse_address(f"{host}:{port}")
    except ValueError as error:
        assert "HOST:PORT" in str(error)
    else:
        assert address.host.encode("idna")
        assert "\0" not in address.host
        assert 0 < address.port < 65_536
        assert parse_address(str(address)) == address


@pytest.mark.parametrize(("text", "host"), [("[::1]:9190", "::1"), ("a-b_c.lan:9190", "a-b_c.lan")])
def test_ipv6_addresses_and_host_names_are_accepted(text, host):
    assert parse_address(text) == Address(host, 9190)
