"""The codec restores every supported type, and rejects JSON that does not match."""

import hashlib
import importlib
import json
import pkgutil
from dataclasses import dataclass, field
from typing import Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvmci_worker.protocol
from tvmci_worker.protocol.json_codec import (
    DecodeError,
    compute_fingerprint,
    decode,
    decode_line,
    encode_line,
    get_decoder,
)
from tvmci_worker.protocol.messages import SandboxMessage
from tvmci_worker.protocol.resources import Limits
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import TaskKind, TaskRequest


@dataclass(frozen=True)
class Node:
    name: str
    status: Status | None = None
    durations_s: dict[Phase, float] = field(default_factory=dict)
    position: tuple[int, str] = (0, "")
    labels: tuple[str, ...] = ()
    children: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class Started:
    tag: Literal["started"] = "started"


@dataclass(frozen=True)
class Stopped:
    tag: Literal["stopped"] = "stopped"


def build_nodes(children):
    return st.builds(
        Node,
        name=st.text(),
        status=st.none() | st.sampled_from(Status),
        durations_s=st.dictionaries(st.sampled_from(Phase), st.floats(allow_nan=False)),
        position=st.tuples(st.integers(), st.text()),
        labels=st.lists(st.text(), max_size=2).map(tuple),
        children=children,
    )


NODES = st.recursive(
    build_nodes(st.just([])), lambda nodes: build_nodes(st.lists(nodes, max_size=2)), max_leaves=3
)
FIELD_NAMES = st.sampled_from(["event", "result", "response", "failure", "status", "phases_s", "peak_bytes"])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["crash", "run", ""]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(FIELD_NAMES, values, max_size=3),
    max_leaves=6,
)


@given(NODES)
def test_decoding_inverts_encoding(node):
    line = encode_line(node)
    assert line.count(b"\n") == 1
    assert decode_line(Node, line) == node


def test_enums_are_decoded_to_their_members():
    node = decode(Node, {"name": "a", "status": "crash", "durations_s": {"run": 1}})
    assert node.status is Status.CRASH
    assert next(iter(node.durations_s)) is Phase.RUN


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ([], "expected an object for Node, got list"),
        ({}, "missing 1 required positional argument: 'name'"),
        ({"name": 1}, "Node.name: expected str, got int"),
        ({"name": "a", "extra": 1}, "Node has no field 'extra'"),
        ({"name": "a", "status": "fine"}, "got 'fine'"),
        ({"name": "a", "status": ["crash"]}, "Node.status: expected one of"),
        ({"name": "a", "durations_s": {"sleep": 1}}, "got 'sleep'"),
        ({"name": "a", "durations_s": {"run": "1"}}, "expected float, got str"),
        ({"name": "a", "position": [True, ""]}, "expected int, got bool"),
        ({"name": "a", "position": [1]}, "an array of length 2"),
        ({"name": "a", "labels": "abc"}, "expected an array, got str"),
        ({"name": "a", "children": [{"name": None}]}, "Node.children: Node.name: expected str"),
    ],
)
def test_a_mismatching_value_is_rejected_with_its_location(value, reason):
    with pytest.raises(DecodeError) as raised:
        decode(Node, value)
    assert reason in str(raised.value)


@pytest.mark.parametrize(
    "line", [b"", b"{", b"\xff\n", b"[" * 200_000], ids=["empty", "cut", "binary", "deep"]
)
def test_a_line_that_is_not_json_is_rejected(line):
    with pytest.raises(DecodeError):
        decode_line(Node, line)


def test_deep_nesting_is_a_decode_error():
    value = {"name": "leaf"}
    for _ in range(5_000):
        value = {"name": "parent", "children": [value]}
    with pytest.raises(DecodeError, match="nested too deeply"):
        decode(Node, value)


@given(JSON_VALUES)
def test_any_json_from_a_sandbox_gives_a_message_or_a_decode_error(value):
    try:
        message = decode(SandboxMessage, value)
    except DecodeError:
        return
    assert (message.event is None) != (message.result is None)


def test_a_literal_selects_the_member_of_a_union():
    assert decode(list[Started | Stopped], [{"tag": "stopped"}, {"tag": "started"}]) == [Stopped(), Started()]


def test_any_is_passed_through():
    assert decode(dict[str, Any], {"a": [1, None]}) == {"a": [1, None]}


def test_an_unsupported_type_is_rejected_every_time():
    for _ in range(2):
        with pytest.raises(TypeError, match="cannot decode"):
            get_decoder(list[bytes])


def test_the_fingerprint_is_the_digest_of_sorted_json():
    # Ids in the database are derived from fingerprints, so the format must never change.
    text = json.dumps(["a", {"memory_bytes": 2, "timeout_s": 1}, {"x": "pass", "y": None}])
    expected = hashlib.sha256(text.encode()).hexdigest()
    assert compute_fingerprint("a", Limits(1, 2), {"y": None, "x": Status.PASS}) == expected


def test_each_task_kind_has_one_request_type_that_the_codec_supports():
    for module in pkgutil.iter_modules(tvmci_worker.protocol.__path__, "tvmci_worker.protocol."):
        importlib.import_module(module.name)
    request_types = [
        request_type
        for request_type in TaskRequest.__subclasses__()
        if request_type.__module__.startswith("tvmci_worker.")
    ]
    assert sorted(request_type.kind for request_type in request_types) == sorted(TaskKind)
    for request_type in request_types:
        assert request_type.__orig_bases__ == (TaskRequest[request_type.response_type],)
        get_decoder(request_type)
        get_decoder(request_type.response_type)
