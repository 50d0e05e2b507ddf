"""The subjects of diagnoses, and the files that they write."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import tvmci
from tests.support.fake_backend import invoke_command
from tests.support.samples import write_file
from tvmci.model.diagnosis import (
    Bisection,
    Diagnosis,
    DiagnosisResponse,
    Explanation,
    OutputFiles,
    Reproducer,
)
from tvmci.model.result import ResultId

DIAGNOSIS = Diagnosis(
    ResultId(1, 1),
    bisection=Bisection(problem="both ends pass"),
    explanation=Explanation(toolchains=["current"], summary="It fails."),
    reproducer=Reproducer(outcomes={"current": "fails"}, is_faithful=True, variables=[]),
)


@pytest.fixture(autouse=True)
def diagnosis_response(backend):
    backend.response = DiagnosisResponse(DIAGNOSIS)


def test_a_stored_result_is_diagnosed_with_its_runs_toolchain(backend):
    assert tvmci.explain("1-1").summary == "It fails."
    [request] = backend.requests
    assert request.diagnosis.result_id == ResultId(1, 1)
    assert request.spec is None
    assert request.sources.head.name == "0.26.0"


@pytest.mark.parametrize(
    ("function_name", "subject", "expected_command"),
    [
        ("explain", "w.py", "run w.py --no-measure"),
        ("repro", "w.py", "run w.py --no-measure"),
        ("explain", "0.25.0 0.26.0 w.py", "compare 0.25.0 0.26.0 w.py --no-measure"),
        ("repro", "0.25.0 0.26.0 w.py", "compare 0.25.0 0.26.0 w.py"),
        ("bisect", "0.25.0 0.26.0 w.py", "compare 0.25.0 0.26.0 w.py"),
    ],
)
def test_a_path_is_run_first_and_timed_only_where_a_slowdown_counts(
    backend, function_name, subject, expected_command
):
    getattr(tvmci, function_name)(*subject.split())
    [request] = backend.requests
    assert request.diagnosis.result_id is None
    assert shlex.join(request.spec.repeat_command) == f"tvmci {expected_command}"


@pytest.mark.parametrize(
    ("function_name", "subject", "options", "message"),
    [
        ("explain", ["1"], {}, "1 is a run"),
        ("explain", ["1-1"], {"rtol": 0}, "leave out --rtol"),
        ("explain", ["1-1"], {"target": "llvm"}, "leave out --target"),
        ("explain", ["w.py"], {"pipeline": ["default", "fused"]}, "several jobs"),
        ("bisect", ["w.py"], {}, "GOOD BAD PATH"),
        ("reduce", ["1-1"], {"output": "."}, "already holds something"),
    ],
)
def test_an_invalid_subject_is_refused(backend, function_name, subject, options, message):
    with pytest.raises(tvmci.UsageError, match=message):
        getattr(tvmci, function_name)(*subject, **options)
    assert backend.requests == []


def test_files_go_to_the_first_unused_directory(backend):
    write_file("repro-1-1/repro.py", "older")
    backend.blobs = {"digest": b"model"}
    files = OutputFiles(blob_digests={"data/m.onnx": "digest"}, texts={"repro.py": "script"})
    backend.response = replace(backend.response, files=files)
    assert tvmci.repro("1-1").output == "repro-1-1-2"
    assert Path("repro-1-1-2/data/m.onnx").read_bytes() == b"model"
    assert Path("repro-1-1-2/repro.py").read_text() == "script"


def test_no_file_is_written_outside_the_output_directory(backend):
    backend.response = replace(backend.response, files=OutputFiles(blob_digests={}, texts={"../other": ""}))
    with pytest.raises(tvmci.UsageError, match="outside"):
        tvmci.repro("1-1", output="out")
    assert not Path("other").exists()


def test_the_command_shows_only_its_own_part_and_exits_1_without_an_answer():
    bisection = invoke_command("bisect", "1-1")
    assert bisection.exit_code == 1
    assert "both ends pass" in bisection.stdout
    assert "It fails." not in bisection.stdout
    assert invoke_command("explain", "1-1").exit_code == 0
