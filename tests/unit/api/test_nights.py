"""The nightly's options, and the names of its tracks."""

import math

import pytest

import tvmci
from tests.support.fake_backend import invoke_command
from tvmci.model.nightly import NightlyReport


@pytest.fixture(autouse=True)
def nightly_response(backend):
    backend.response = NightlyReport(track="t", exit_code=tvmci.ExitCode.FINDINGS)


def test_both_front_ends_make_the_same_request(backend):
    report = tvmci.run_nightly("w.py", toolchain="releases", backfill=2, threads=1, threshold="3%")
    command = invoke_command(
        "nightly", "w.py", "--toolchain=releases", "--backfill=2", "--threads=1", "--threshold=3%"
    )
    assert report.exit_code == 1
    assert command.exit_code == 1
    api_request, command_request = backend.requests
    assert api_request == command_request
    assert api_request.source.spec.install.kind == "release"
    assert api_request.options.repeat_args == ["w.py", "--threads", "1"]
    assert api_request.options.timing_args == ["--threshold", "3%"]
    assert api_request.options.interval_s == 24 * 3_600
    assert api_request.options.diagnosis_budget_s == 30 * 60


def test_zero_turns_off_the_interval_and_the_diagnoses(backend):
    tvmci.run_nightly("w.py", every=0, diagnose=0)
    assert backend.requests[0].options.interval_s == 0
    assert backend.requests[0].options.diagnosis_budget_s == 0


@pytest.mark.parametrize(
    ("options", "expected_track"),
    [
        ({}, "w.py on releases"),
        ({"track": " mine "}, "mine"),
        ({"k": "w", "target": "llvm", "pipeline": "fused"}, "w.py (w, llvm, fused) on releases"),
        ({"toolchain": "git:https://me:secret@host/apache/tvm.git@main"}, "w.py on apache/tvm@main"),
    ],
)
def test_a_track_is_named_after_its_jobs_and_what_it_follows(backend, options, expected_track):
    tvmci.run_nightly("w.py", **options)
    assert backend.requests[0].options.track == expected_track


def test_long_track_names_are_shortened_and_stay_distinct(backend):
    for last_term in "a", "b":
        tvmci.run_nightly("w.py", k="w or " * 50 + last_term)
    first_track, second_track = [request.options.track for request in backend.requests]
    assert len(first_track) <= 200
    assert first_track != second_track


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backfill": 1, "revision": "0.26.0"}, "give one of them"),
        ({"backfill": 5_001}, "at most 5,000"),
        ({"every": math.inf}, "number of hours"),
        ({"diagnose": -1}, "at least 0"),
        ({"track": " "}, "up to 200"),
        ({"toolchain": "current"}, "has no revisions"),
    ],
)
def test_an_invalid_option_is_refused(options, message):
    with pytest.raises(tvmci.UsageError, match=message):
        tvmci.run_nightly("w.py", **options)


def test_an_interrupted_command_says_how_to_continue(backend):
    backend.response = KeyboardInterrupt()
    command = invoke_command("nightly", "w.py")
    assert command.exit_code == 130
    assert "The same command goes on from here." in command.stderr
