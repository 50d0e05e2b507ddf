"""Exit codes, causes, failure groups, and the pairing of results."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import create_result
from tvmci.analysis.causes import get_failure_cause, get_failure_symptom
from tvmci.analysis.pairs import pair_results
from tvmci.analysis.summary import find_stopped_tests, summarize_results
from tvmci.model.result import FailureReason
from tvmci.model.side import Side
from tvmci_worker.protocol.status import Status

UNSUPPORTED_PREFIX = "The following operators are not supported for frontend ONNX: "


def create_error(message, **fields):
    return create_result(status=Status.ERROR, message=message, **fields)


@pytest.mark.parametrize(
    ("statuses", "exit_code"),
    [
        ("pass built", 0),
        ("pass unchecked", 1),
        ("mismatch lost", 3),
        ("unschedulable", 3),
        ("lost cancelled", 130),
    ],
)
def test_exit_codes(statuses, exit_code):
    results = [create_result(status=Status(status)) for status in statuses.split()]
    assert summarize_results(results).exit_code == exit_code


def test_a_test_that_maxfail_cancelled_is_no_interruption():
    cancelled = create_result(status=Status.CANCELLED, reason=FailureReason.MAXFAIL_REACHED)
    assert summarize_results([cancelled]).exit_code == 1


@pytest.mark.parametrize(("status", "exit_code"), [(Status.ERROR, 0), (Status.CRASH, 1)])
def test_a_known_failure_covers_only_its_own_status(status, exit_code):
    assert summarize_results([create_result(status=status, known_status=Status.ERROR)]).exit_code == exit_code


def test_failure_groups_go_by_severity_and_then_by_size():
    failures = [
        ("error", "rare"),
        ("error", "common"),
        ("error", "common"),
        ("crash", "SIGSEGV"),
        ("lost", "gone"),
    ]
    results = [create_result(status=Status(status), cause=cause) for status, cause in failures]
    titles = [group.title for group in summarize_results(results).failure_groups]
    assert titles == ["lost: gone", "crash: SIGSEGV", "error: common", "error: rare"]


@pytest.mark.parametrize(
    ("first", "second", "is_same_cause"),
    [
        ("Error: lv3 has shape [1, 3] at 0x7f01", "Error: lv12 has shape [8, 3, 4] at 0x55aa", True),
        ("unknown dtype int4", "unknown dtype int2", False),
        (UNSUPPORTED_PREFIX + "Det, GRU", UNSUPPORTED_PREFIX + "GRU, Det", True),
        (UNSUPPORTED_PREFIX + "Det, GRU", UNSUPPORTED_PREFIX + "Det", False),
    ],
)
def test_causes_ignore_only_generated_names_and_numbers(first, second, is_same_cause):
    assert (
        get_failure_cause(create_error(first)) == get_failure_cause(create_error(second))
    ) is is_same_cause


def test_a_generic_cause_names_the_only_operator():
    crash = create_result(status=Status.CRASH, signal="SIGFPE", operators=["Constant", "Div"])
    assert get_failure_cause(crash) == "SIGFPE (Div)"


def test_a_part_of_a_model_has_the_symptom_of_the_whole():
    model = create_error(UNSUPPORTED_PREFIX + "Det, GRU", operators=["Det", "GRU"])
    part = create_error(UNSUPPORTED_PREFIX + "Det", operators=["Det"])
    assert get_failure_symptom(part) == get_failure_symptom(model)
    assert get_failure_symptom(create_error("another error")) != get_failure_symptom(model)


def test_stopped_tests_leave_out_collectors_and_tests_that_never_ran():
    before = {
        "a::ran": "pass",
        "a::skipped": "skipped",
        "a::lost": "lost",
        "a::gone": "fail",
        "b.py": "error",
    }
    now = {"a::ran": "skipped", "a::skipped": "skipped", "a::lost": "skipped"}
    stopped_tests = find_stopped_tests(before, now)
    assert stopped_tests.newly_skipped == ["a::ran"]
    assert stopped_tests.gone == ["a::gone"]


@given(st.permutations(range(1, 9)), st.randoms())
def test_results_are_paired_by_their_peers_whatever_their_numbers_and_order(numbers, random):
    expected = set(zip(numbers[:4], numbers[4:], strict=True))
    results = []
    for base_number, head_number in expected:
        results.append(create_result(base_number, side=Side.BASE, peer_number=head_number))
        results.append(create_result(head_number, side=Side.HEAD, peer_number=base_number))
    random.shuffle(results)
    assert {(pair.base.job_number, pair.head.job_number) for pair in pair_results(results)} == expected
