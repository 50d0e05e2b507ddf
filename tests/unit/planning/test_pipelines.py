"""Looking up pipelines, and hashing their files."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.planning import read_spec
from tests.support.samples import save_model, write_file
from tvmci.model.job import Pipeline
from tvmci.planning.pipelines import DEFAULT_PIPELINE, find_pipeline, read_pipeline
from tvmci_worker.protocol.errors import UsageError

NAME_PARTS = ["default", "a.py", "a", ".", "/", "~", ":", ":f", ":compiled", ":bytecode"]
UNUSUAL_PARTS = ["\0", "\udcff", "板", "x" * 300]


def test_a_mode_suffix_renames_a_pipeline_only_if_it_changes_the_mode():
    assert find_pipeline("default:bytecode", {}, Path()) == DEFAULT_PIPELINE
    assert find_pipeline("default:compiled", {}, Path()) == Pipeline("default:compiled", exec_mode="compiled")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("default:fast", "bytecode or compiled"),
        ("lower.py", "as in lower.py:NAME"),
        ("missing.py:lower", "cannot read .*missing.py: No such file"),
    ],
)
def test_a_wrong_name_is_rejected(name, message):
    with pytest.raises(UsageError, match=message):
        read_pipeline(find_pipeline(name, {}, Path()))


def test_args_without_a_function_are_rejected():
    with pytest.raises(UsageError, match="has `args` and no `function`"):
        read_pipeline(Pipeline("p", args={"enabled": True}))


def test_a_pipeline_includes_its_imports_and_is_independent_of_its_location():
    write_file("shared/lower.py", "import helper")
    write_file("shared/helper.py", "")
    write_file("suite/vendor/__init__.py", "")
    write_file("suite/vendor/table.json", "{}")
    pipeline = Pipeline(
        "p",
        imports=["vendor.backend", "numpy"],
        function=f"{Path.cwd()}/shared/lower.py:lower",
        directory=str(Path("suite").absolute()),
    )

    pipeline = read_pipeline(pipeline)

    assert (pipeline.directory, pipeline.function) == ("suite", "../shared/lower.py:lower")
    assert list(pipeline.digests) == [
        "pipeline/shared/helper.py",
        "pipeline/shared/lower.py",
        "pipeline/suite/vendor/__init__.py",
        "pipeline/suite/vendor/table.json",
    ]


def test_schedule_rules_without_passes_get_the_passes_that_tuning_uses():
    pipeline = read_pipeline(Pipeline("p", dlight=[{"name": "gpu.Matmul"}], directory="/suite"))
    assert pipeline.passes[-1] == {"name": "FuseTIR"}
    assert pipeline.directory is None


def test_two_suites_may_share_a_pipelines_name_only_with_the_same_definition():
    for directory in "first", "second":
        save_model(f"{directory}/{directory}.onnx")
        write_file(f"{directory}/tvmci.toml", 'pipelines.p.function = "lower.py:lower"')
        write_file(f"{directory}/lower.py", "def lower(): pass")
    assert list(read_spec("first", "second").pipelines) == ["p"]

    write_file("second/lower.py", "def lower(): return []")
    with pytest.raises(UsageError, match="two suites define the pipeline 'p' differently"):
        read_spec("first", "second")


@given(st.lists(st.sampled_from(NAME_PARTS + UNUSUAL_PARTS), max_size=5).map("".join))
@example("x" * 300 + ":f")
@example("~\0.py:f")
def test_any_name_is_read_or_rejected_as_a_usage_error(name):
    with contextlib.suppress(UsageError):
        assert read_pipeline(find_pipeline(name, {}, Path())).exec_mode in ("bytecode", "compiled")
