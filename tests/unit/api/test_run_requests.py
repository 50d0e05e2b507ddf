"""The requests that options make, from Python and from the command line."""

import asyncio
import math
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvmci
from tests.support.fake_backend import invoke_command
from tests.support.samples import save_model, write_file
from tvmci.api.job_options import get_repeat_args, read_job_options
from tvmci.api.option_reader import OptionReader
from tvmci.model.comparison import ComparisonKind


def read_common_spec(backend):
    """Return the spec of the backend's two requests, which must be equal."""
    api_request, command_request = backend.requests
    assert api_request.sources == command_request.sources
    assert api_request.max_slot_count == command_request.max_slot_count
    spec = api_request.read_spec()
    assert spec == command_request.read_spec()
    return spec


def test_both_front_ends_make_the_same_run(backend, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    save_model("m.onnx", "(float[batch] x) => (float[batch] y) { y = Neg(x) }")
    tvmci.run(
        Path("m.onnx"),
        target="llvm",
        pipeline=("default", "fused"),
        k="m",
        toolchain="0.26.0",
        with_="scipy",
        dim={"batch": [1, np.int64(8)]},
        rtol=0,
        atol=0.5,
        no_measure=True,
        no_cache=True,
        jobs=2,
        threads=1,
        timeout=30,
        memory="1G",
        env={"MODE": "fast", "TOKEN": None},
        worker_label=["a", "b"],
        worker_memory=1024,
        label="pr",
    )
    repeated_flags = (
        "--toolchain 0.26.0 --with scipy --dim batch=1,8 --rtol 0.0 --atol 0.5 --no-measure --threads 1 "
        "--timeout 30.0 --memory 1G --env MODE --env TOKEN --worker-label a --worker-label b --worker-memory 1024B"
    )
    other_flags = "--target llvm --pipeline default --pipeline fused -k m --no-cache -j2 --label pr"
    invoke_command(
        "run", "m.onnx", *repeated_flags.replace("MODE", "MODE=fast").split(), *other_flags.split()
    )

    spec = read_common_spec(backend)
    assert shlex.join(spec.repeat_command) == f"tvmci run m.onnx {repeated_flags}"
    assert [entry.workload.name for entry in spec.entries] == ["m[batch=1]", "m[batch=8]"]
    settings = spec.entries[0].settings
    assert settings.limits.timeout_s == 30
    assert settings.limits.memory_bytes == 1 << 30
    assert settings.worker_memory_bytes == 1024
    assert not settings.use_cache


def test_both_front_ends_make_the_same_comparison(backend):
    tvmci.compare("pipeline:default", "pipeline:fused", "w.py", threshold=5, budget=2, measure_builds=True)
    command = "compare pipeline:default pipeline:fused w.py --measure-builds --threshold 5 --budget 2"
    invoke_command(*command.split())

    spec = read_common_spec(backend)
    assert shlex.join(spec.repeat_command) == f"tvmci {command}"
    assert spec.comparison.kind is ComparisonKind.PIPELINE
    assert spec.comparison.threshold == 0.05
    assert spec.comparison.budget_s == 2
    assert spec.comparison.measures_builds


def test_both_front_ends_make_the_same_run_of_tests(backend):
    write_file("test_a.py", "")
    tvmci.run_tests(
        "test_a.py", k="a", target="llvm", retries=2, threads=1, timeout=9, against=1, pytest_args="-x"
    )
    invoke_command(
        *shlex.split(
            "test test_a.py -k a --target llvm --retries 2 --threads 1 --timeout 9 --against 1 -- -x"
        )
    )

    spec = read_common_spec(backend)
    assert shlex.join(spec.repeat_command) == "tvmci test test_a.py --timeout 9.0"
    assert shlex.join(spec.project.repeat_args) == "--timeout 9.0 --target llvm --threads 1 -- -k a -x"
    assert spec.project.args == ["test_a.py", "--tvmci-target=llvm", "-k", "a", "-x"]
    assert spec.project.retry_count == 2
    assert spec.project.baseline_run_id == 1


def test_a_target_can_be_a_mapping(backend):
    tvmci.run("w.py", target={"kind": "llvm", "mcpu": "haswell"})
    invoke_command("run", "w.py", "--target", '{"kind": "llvm", "mcpu": "haswell"}')
    assert len(read_common_spec(backend).targets) == 1


def test_serving_refuses_a_port_out_of_range():
    with pytest.raises(tvmci.UsageError, match="port must be at most 65,535"), tvmci.serve(port=70_000):
        pass


def test_resuming_uses_the_runs_own_toolchain(backend):
    tvmci.resume(1, jobs=3)
    [request] = backend.requests
    assert request.run_id == 1
    assert request.sources.head.name == "0.26.0"
    assert request.max_slot_count == 3


def test_a_detached_run_is_only_submitted(backend):
    assert tvmci.run("w.py", detach=True).run == 1
    assert len(backend.submitted_requests) == 1
    assert backend.requests == []


def test_repeat_args_hold_no_secret():
    reader = OptionReader(toolchain="git:https://me:hunter22@host/tvm@main", env="KEY=hunter22")
    assert "hunter22" not in " ".join(get_repeat_args(read_job_options([], reader)))


@given(st.dictionaries(st.text("abc_01", min_size=1), st.lists(st.integers(0, 10**9), min_size=1)))
def test_a_mapping_of_dims_survives_its_text_form(sizes_by_dim):
    assert read_job_options([], OptionReader(dim=sizes_by_dim)).sizes_by_dim == sizes_by_dim


def test_an_unknown_option_suggests_the_nearest(backend):
    with pytest.raises(TypeError, match=r"run\(\) got an unexpected keyword argument 'targets'.*'target'"):
        tvmci.run("w.py", targets="llvm")
    with pytest.raises(TypeError, match="'pipeline'"):
        tvmci.run_tests(pipeline="fused")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": 0}, "jobs must be at least 1"),
        ({"jobs": True}, "jobs must be an integer, not bool"),
        ({"threads": 1.5}, "threads must be an integer"),
        ({"rtol": -1}, "rtol must be at least 0"),
        ({"atol": math.nan}, "finite"),
        ({"timeout": 0}, "above 0"),
        ({"timeout": "9"}, "timeout must be a number, not str"),
        ({"memory": "4"}, "4G"),
        ({"memory": 1.5}, "a number of bytes"),
        ({"isolation": "vm"}, "'process' or 'docker'"),
        ({"no_measure": "no"}, "True or False"),
        ({"target": [None]}, "target must be a string or a dict"),
        ({"target": {"kind": object()}}, "values that JSON has"),
        ({"target": []}, "target is empty"),
        ({"pipeline": []}, "pipeline is empty"),
        ({"label": 5}, "label must be a string, not int"),
        ({"inputs": 5}, "inputs must be a string or a path"),
        ({"dim": 8}, "dim must be like"),
        ({"on_progress": asyncio.sleep}, "never awaited"),
        ({"dim": {"batch": -1}}, "at least 0"),
        ({"dim": {"batch": []}}, "at least one size"),
        ({"env": {"A=B": "c"}}, "names of variables"),
        ({"inputs": "missing.npz"}, "not a readable file"),
        ({"label": "x" * 201}, "at most 200"),
        ({"json": "-"}, "needs a file"),
        ({"json": "a.txt", "junit": "a.txt"}, "the same file"),
        ({"detach": True, "junit": "j.xml"}, "show --wait"),
        ({"on_progress": "print"}, "callable"),
    ],
)
def test_an_invalid_option_is_refused_before_any_request(backend, options, message):
    with pytest.raises(tvmci.UsageError, match=message):
        tvmci.run("w.py", **options)
    assert backend.requests == []


@pytest.mark.parametrize(
    ("sides", "options", "message"),
    [
        (["current", "pipeline:fused"], {}, "two of one kind"),
        (["current", "w.py"], {}, "is a workload"),
        (["target:", "target:c"], {}, "each name"),
        (["target:llvm", "target:c"], {"target": "c"}, "leave out --target"),
        (["current", "current"], {"threshold": 0.05}, "'0.05%' or '5%'"),
        (["current", "current"], {"threshold": "100%"}, "with its sign"),
        (["current", "current"], {"budget": 0}, "above 0"),
    ],
)
def test_an_invalid_comparison_is_refused(backend, sides, options, message):
    with pytest.raises(tvmci.UsageError, match=message):
        tvmci.compare(*sides, "w.py", **options)


@pytest.mark.parametrize(
    ("function_name", "options", "message"),
    [
        ("run_tests", {"retries": 101}, "retries must be at most 100"),
        ("list_runs", {"limit": 0}, "limit must be at least 1"),
        ("get_run", {"run": 1.0}, "a run's id"),
        ("prune_database", {"older_than": -1}, "older_than must be at least 0"),
        ("start_cluster", {"port": 65_535}, "port must be at most 65,534"),
        ("run_shell", {"mount": "missing"}, "does not exist"),
    ],
)
def test_the_ranges_of_other_commands_hold_too(backend, function_name, options, message):
    with pytest.raises(tvmci.UsageError, match=message):
        getattr(tvmci, function_name)(**options)
