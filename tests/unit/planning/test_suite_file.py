"""How suite files, their entries and the request combine, and how mistakes in a suite file are reported."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.planning import plan_jobs, plan_workload_names, read_spec
from tests.support.samples import NEGATION_GRAPH, save_case, save_model, write_file
from tvmci.planning.request import WorkloadOverrides
from tvmci.planning.suite_file import Suite
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.resources import Board, Limits

SUITE = """
timeout = 10
memory = "1.5 GiB"
[targets]
first = "llvm"
second = "c"
[[workloads]]
path = "a.onnx"
[[workloads]]
path = "b.onnx"
targets = "second"
timeout = 20
dims = { n = [1, 2], m = 3 }
"""
ENTRY = '[[workloads]]\npath = "a.onnx"\n'


@pytest.fixture
def suite():
    write_file("tvmci.toml", SUITE)
    save_model("a.onnx")
    save_model("b.onnx")


@pytest.mark.parametrize("content", [SUITE.encode(), SUITE.replace("\n", "\r\n").encode("utf-8-sig")])
def test_an_entry_overrides_the_suites_defaults(suite, content):
    Path("tvmci.toml").write_bytes(content)
    assert [(job.workload.name, job.target.text, job.settings.limits.timeout_s) for job in plan_jobs()] == [
        ("a", "llvm", 10),
        ("a", "c", 10),
        ("b[m=3,n=1]", "c", 20),
        ("b[m=3,n=2]", "c", 20),
    ]


def test_the_request_overrides_every_entry(suite):
    jobs = plan_jobs(overrides=WorkloadOverrides(timeout_s=5, should_measure=False))
    assert {job.settings.limits for job in jobs} == {Limits(timeout_s=5, memory_bytes=3 << 29)}
    assert {job.settings.should_measure for job in jobs} == {False}


def test_a_target_that_the_suite_names_selects_entries_and_any_other_applies_to_all(suite):
    assert plan_workload_names(targets=["first"]) == ["a"]
    assert plan_workload_names(targets=["llvm"]) == ["a", "b[m=3,n=1]", "b[m=3,n=2]"]
    with pytest.raises(UsageError, match="no workload of the suite lists that target"):
        plan_jobs(targets=["first"], pattern="b")


def test_the_suites_targets_apply_to_a_model_outside_it(suite):
    save_model("loose.onnx")
    assert [job.target.text for job in plan_jobs("loose.onnx")] == ["llvm", "c"]


def test_an_inner_suites_defaults_win_but_an_outer_entry_does():
    write_file("tvmci.toml", 'timeout = 1\nthreads = 1\nseed = 7\n[[workloads]]\npath = "inner"\nrtol = 0.1')
    write_file("inner/tvmci.toml", f"timeout = 2\n{ENTRY}rtol = 0.2\nthreads = 3")
    save_model("inner/a.onnx")

    [job] = plan_jobs()

    assert job.settings.limits.timeout_s == 2
    assert job.settings.thread_count == 3
    assert job.settings.rtol == 0.1
    assert job.workload.seed == 7


def test_a_test_cases_tolerances_override_the_suites_defaults_but_not_an_entry():
    save_case("case", NEGATION_GRAPH, ([np.ones(4, "float32")], []))
    write_file("case/data.json", '{"rtol": 0, "atol": 0.5}')
    write_file("tvmci.toml", 'rtol = 0.1\natol = 0.1\n[[workloads]]\npath = "case"\natol = 0.0')

    [job] = plan_jobs()

    assert (job.settings.rtol, job.settings.atol) == (0, 0)


def test_a_suite_without_entries_gives_only_settings_beside_another_path():
    write_file("tvmci.toml", "timeout = 4")
    save_model("a.onnx")
    save_model("b.onnx")

    assert plan_workload_names() == ["a", "b"]
    [job] = plan_jobs("tvmci.toml", "b.onnx")
    assert (job.workload.name, job.settings.limits.timeout_s) == ("b", 4)


def test_a_suites_tests_are_planned_only_with_the_entire_suite():
    write_file("tvmci.toml", f'[tests]\npath = "tests"\n{ENTRY}')
    write_file("tests/test_a.py", "")
    save_model("a.onnx")

    assert read_spec().project is not None
    assert read_spec(pattern="a").project is None
    assert read_spec("a.onnx").project is None
    assert read_spec(is_tests_only=True).entries == []


def test_a_part_of_a_suite_with_only_tests_is_rejected():
    write_file("tvmci.toml", "[tests]")
    with pytest.raises(UsageError, match="use `tvmci test`"):
        read_spec(pattern="a")


def test_a_board_comes_from_the_suite_or_from_its_address():
    write_file("sub/tvmci.toml", '[boards.pi]\ntracker = "tracker.test:9190"\nlinker = "bin/cc -static"')
    save_model("sub/a.onnx")

    named, unnamed = plan_jobs("sub", targets=["llvm -board=pi", "llvm -board=key@tracker.test:1"])

    linker = [str(Path("sub/bin/cc").absolute()), "-static"]
    assert named.target.board == Board(tracker="tracker.test:9190", key="pi", linker=linker)
    assert unnamed.target.board == Board(tracker="tracker.test:1", key="key")
    with pytest.raises(UsageError, match="the board 'pii' is neither KEY@HOST:PORT"):
        plan_jobs("sub", targets=["llvm -board=pii"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timeout = 1\n[targets\n", "line 2"),
        ("timout = 1", "timout is not a key; the nearest is 'timeout'"),
        ('[[workloads]]\npaths = "a.onnx"', r"workloads\[0\].paths is not a key; the nearest is 'path'"),
        (ENTRY + 'rtol = "small"', r"workloads\[0\].rtol is 'small'"),
        ("rtol =\u00a00.1", "type a plain character for the no-break space"),
        ('rtol = "0.1"', "valid number, without quotes"),
        (ENTRY + "dims.n = [1, -1]", r"workloads\[0\].dims.n\[1\]"),
        ('[[workloads]]\npath = "none/*.onnx"', r"workloads\[0\]: nothing matches"),
        (ENTRY + 'pipelines = "fuse"', "the nearest is 'fused'"),
        (ENTRY + "params.a = 1", "is for Python workloads"),
        (ENTRY + 'inputs = "none.npz"', "no file matches 'none.npz'"),
        ('[[workloads]]\npath = "tvmci.toml"', "includes itself"),
        ('[[workloads]]\npath = "models\\a.onnx"', "write paths with /"),
        ('[workloads]\npath = "a.onnx"', r"\[\[workloads\]\]"),
        ("memory = 4", "memory: '4' is not a size"),
        ('[targets]\nt = "llvm mcpu=x"', "target 't': 'mcpu=x' should look like"),
        ("[targets]\ntimeout = 4", r"timeout is under \[targets\]"),
        ("pipelines.pytest = []", "that name stands for tests"),
        ('[pipelines."a\\u0000"]', "NUL"),
        (ENTRY + 'name = "a\\u0000"', "NUL"),
        (ENTRY + "".join(f"dims.d{index} = [1, 2]\n" for index in range(40)), "more than"),
    ],
)
def test_a_mistake_is_reported_with_its_line_or_key(text, message):
    save_model("a.onnx")
    write_file("tvmci.toml", text)
    with pytest.raises(UsageError, match=message):
        plan_jobs()


def test_a_suite_in_utf16_is_rejected_with_advice():
    Path("tvmci.toml").write_text("timeout = 1", encoding="utf-16")
    with pytest.raises(UsageError, match="save the file as UTF-8"):
        plan_jobs()


@given(
    st.integers(1, 10**6),
    st.sampled_from([("k", 1 << 10), ("M", 1 << 20), ("GB", 1 << 30), (" GiB", 1 << 30)]),
)
def test_sizes_are_powers_of_1024(count, unit):
    suffix, unit_bytes = unit
    assert Suite.model_validate({"memory": f"{count}{suffix}"}).memory == count * unit_bytes
