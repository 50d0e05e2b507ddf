"""The JSON objects that reach reports and the database keep their keys, in order."""

import json

import pytest

from tvmci_worker.protocol.checking import ElementDifferences, Mismatch, MismatchKind
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.timing import TimingClock, TimingMetadata


def test_a_mismatch_has_element_details_only_if_elements_differ():
    shape_mismatch = Mismatch("y", MismatchKind.SHAPE, "text")
    assert json.dumps(shape_mismatch.to_json()) == '{"output": "y", "kind": "shape", "message": "text"}'
    elements = ElementDifferences(count=1, size=4, index=[2], actual="1.0", expected="2.0")
    assert json.dumps(Mismatch("y", MismatchKind.VALUES, "text", elements).to_json()) == (
        '{"output": "y", "kind": "values", "message": "text", '
        '"count": 1, "size": 4, "index": [2], "actual": "1.0", "expected": "2.0"}'
    )


@pytest.mark.parametrize(
    ("metadata", "expected_json"),
    [
        (
            TimingMetadata(1, cpus=[3], load_average=0.0, cpu_share=0.99, calls_per_sample=5),
            '{"threads": 1, "cpus": [3], "gpu": null, "load_average": 0.0, "cpu_share": 0.99, "calls_per_sample": 5}',
        ),
        (
            TimingMetadata(
                1, cpus=[3], load_average=0.5, calls_per_sample=1, clock=TimingClock.CPU, is_sliced=False
            ),
            '{"threads": 1, "cpus": [3], "gpu": null, "load_average": 0.5, "calls_per_sample": 1, "clock": "cpu", "sliced": false}',
        ),
        (
            TimingMetadata(2, board="board:9090", calls_per_sample=4, clock=TimingClock.WALL),
            '{"threads": 2, "board": "board:9090", "calls_per_sample": 4, "clock": "wall"}',
        ),
    ],
    ids=["unpaired", "paired", "board"],
)
def test_timing_metadata_has_only_the_keys_that_apply(metadata, expected_json):
    assert json.dumps(metadata.to_json()) == expected_json


def test_statuses_and_phases_format_as_their_values():
    assert f"{Status.OUT_OF_MEMORY} in {Phase.IMPORT:>7}" == "out_of_memory in  import"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("from https://user:p@ss@example.invalid/a@b", "from https://example.invalid/a@b"),
        ("ssh://git@example.invalid/tvm", "ssh://git@example.invalid/tvm"),
    ],
)
def test_credentials_are_removed_from_urls(text, expected):
    assert strip_credentials(text) == expected
