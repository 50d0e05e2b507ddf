"""The syntax of targets."""

import contextlib
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.samples import write_file
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.target_parser import format_target_map, parse_target, read_suite_targets

KEYS = st.sampled_from(["kind", "tag", "host", "devices", "board", "build_only", "text", "cpu"])
TABLES = st.recursive(
    st.sampled_from([None, True, 1, float("nan"), "", "llvm", "llvm -board", "{", "a '", "\0"]),
    lambda items: st.lists(items, max_size=2) | st.dictionaries(KEYS, items, max_size=3),
    max_leaves=6,
)
LLVM = {"kind": "llvm"}
CUDA = {"kind": "cuda"}
HASWELL = {"kind": "llvm", "mcpu": "haswell"}
WITH_COMMA = {"kind": "llvm", "mattr": ["a,b"]}


def create_map(host, **devices):
    return {"devices": devices, "host": host}


TARGET_MAPS = [
    create_map(LLVM, cpu=LLVM),
    create_map(WITH_COMMA, cpu=WITH_COMMA),
    create_map(WITH_COMMA, cpu=WITH_COMMA, cuda=CUDA),
    create_map(LLVM, cpu=WITH_COMMA, cuda=CUDA),
]


def test_flags_keep_their_values_as_text():
    spec = parse_target("llvm -mcpu=haswell --num-cores 4 -fast-math -build-only -host=c", "label")
    assert spec.is_build_only
    assert spec.tree == {
        "kind": "llvm",
        "mcpu": {"text": "haswell"},
        "num-cores": {"text": "4"},
        "fast-math": {"text": "true"},
        "host": {"kind": "c"},
    }


@pytest.mark.parametrize(
    ("target_map", "expected_text"),
    [
        (create_map(HASWELL, cpu=HASWELL), "llvm -mcpu=haswell"),
        (create_map(LLVM, cpu=HASWELL), "llvm -mcpu=haswell -host=llvm"),
        (create_map(LLVM, cpu=LLVM, cuda=CUDA), "cuda"),
        (create_map(HASWELL, cpu=HASWELL, cuda=CUDA), "cuda -host='llvm -mcpu=haswell'"),
        (create_map(WITH_COMMA, cpu=WITH_COMMA), '{"kind": "llvm", "mattr": ["a,b"]}'),
    ],
)
def test_the_canonical_text_is_stable(target_map, expected_text):
    assert format_target_map(target_map, is_build_only=False) == expected_text


@given(st.text("llvm -=,{}[]\"':\\kind host1\n", max_size=40))
def test_any_text_is_parsed_or_rejected_with_its_label(text):
    try:
        spec = parse_target(text, "label")
    except UsageError as error:
        assert "'label'" in str(error)
    else:
        assert spec.label == "label"


@given(TABLES)
@example("{a=" * 5_000)
@example("{kind = 1979-05-27}")
@example({"kind": "llvm", "board": {"text": None}})
def test_any_table_is_parsed_or_rejected_as_a_usage_error(table):
    for value in table, json.dumps(table):
        with contextlib.suppress(UsageError):
            spec = parse_target(value, "label")
            assert isinstance(spec.board_name, str | None)
            assert isinstance(spec.is_build_only, bool)


@given(st.sampled_from(TARGET_MAPS), st.text("a@:1 -=,{'\"\\\n\0\x7f板🙂", min_size=1, max_size=8))
def test_a_board_reads_back_and_does_not_change_the_tree(target_map, board_name):
    with_board = parse_target(format_target_map(target_map, False, board_name), "label")
    without_board = parse_target(format_target_map(target_map, False), "label")
    assert (with_board.board_name, with_board.is_build_only) == (board_name, False)
    assert with_board.tree == without_board.tree


def test_an_empty_board_does_not_mean_this_machine():
    with pytest.raises(UsageError, match="board takes"):
        parse_target("llvm -board=", "label")


@pytest.mark.parametrize("text", ["targets = 1", "targets = " + "[" * 5_000], ids=["number", "deep"])
def test_a_malformed_suite_is_rejected_with_its_path(text):
    with pytest.raises(UsageError, match=r"tvmci\.toml"):
        read_suite_targets(write_file("tvmci.toml", text))
