"""Which workloads a request finds, what they are called, and which files they consist of."""

import asyncio
import hashlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.planning import plan_jobs, plan_workload_names
from tests.support.samples import NEGATION_GRAPH, save_case, save_model, write_file, write_script
from tvmci.planning import builtin_suites
from tvmci.planning.name_patterns import matches_pattern
from tvmci.planning.onnx_scanning import find_external_data
from tvmci.planning.request import WorkloadOverrides
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

WEIGHTED_GRAPH = "(float[4] x) => (float[4] y) { y = Add(x, w) }"
BATCHED_GRAPH = "(float[batch] x) => (float[batch] y) { y = Neg(x) }"
ONES = np.ones(4, "float32")


def test_names_are_the_shortest_that_are_unique():
    for path in "a/model.onnx", "b/model.onnx", "x/b/model.onnx", "solo.onnx", "twin.onnx":
        save_model(path)
    write_script("twin.py")

    names = plan_workload_names(".", "solo.onnx")

    assert sorted(names) == ["a/model", "solo", "twin.onnx", "twin.py", "work/b/model", "x/b/model"]


def test_a_directory_walk_skips_what_is_not_a_workload():
    for path in "a/model.onnx", ".hidden/h.onnx", "__pycache__/c.onnx", "venv/v.onnx":
        save_model(path)
    write_file("venv/pyvenv.cfg", "")
    write_script("_private.py")
    write_file("helper.py", "x = 1")
    Path("a/cycle").symlink_to("..")

    assert plan_workload_names(".") == ["model"]


@pytest.mark.parametrize("source", [b"import x\rmodule = 1\r", b"\xef\xbb\xbfmodule = 1\r\n"])
def test_a_python_workload_is_found_with_any_line_ending_or_byte_order_mark(source):
    Path("k.py").write_bytes(source)
    assert plan_workload_names(".") == ["k"]


def test_a_file_name_that_is_not_utf8_is_escaped():
    Path(os.fsdecode(b"caf\xe9.onnx")).write_bytes(b"model")
    assert plan_workload_names(".") == ["caf\\xe9"]


def test_a_recursive_glob_finds_a_test_case_once():
    save_case("cases/first", NEGATION_GRAPH, ([ONES], []))
    assert plan_workload_names("cases/**") == ["first"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("modle.onnx", "nothing matches 'modle.onnx'; the nearest is 'model.onnx'"),
        ("notes.txt", "is not a .toml suite"),
        ("empty", "empty holds no workload"),
        ("builtin:smok", "the nearest is 'smoke'"),
    ],
)
def test_a_path_without_workloads_is_rejected(path, message):
    save_model("model.onnx")
    write_file("notes.txt", "")
    Path("empty").mkdir()
    with pytest.raises(UsageError, match=message):
        plan_jobs(path)


def test_an_onnx_workload_includes_its_external_data():
    data_name = "w" * 200  # its length takes two bytes in protobuf
    save_model("m/m.onnx", WEIGHTED_GRAPH, external=data_name, w=ONES)

    [job] = plan_jobs("m")

    assert set(job.workload.digests) == {"workload/m.onnx", f"workload/{data_name}"}
    expected_digest = hashlib.sha256(Path("m/m.onnx").read_bytes()).hexdigest()
    assert job.workload.digests["workload/m.onnx"] == expected_digest


def test_external_data_follows_links_only_to_the_models_real_directory():
    for directory in "blobs/sub", "linked", "file_link/sub", "directory_link":
        Path(directory).mkdir(parents=True)
    model_path = save_model("blobs/m.onnx", WEIGHTED_GRAPH, external="sub/w.bin", w=ONES).absolute()
    Path("linked/m.onnx").symlink_to(model_path)
    for link in "linked/sub", "file_link/sub/w.bin", "directory_link/sub":
        Path(link).symlink_to(model_path.parent / link.partition("/")[2])

    assert find_external_data("linked/m.onnx") == {"linked/sub/w.bin"}
    for directory in "file_link", "directory_link":
        Path(directory, "m.onnx").write_bytes(model_path.read_bytes())
        with pytest.raises(ValueError, match="leads out"):
            find_external_data(f"{directory}/m.onnx")


def test_a_python_workload_includes_the_files_that_it_imports_or_names():
    write_script(
        "p/w.py", "from pkg import a\nopen('../shared.txt')\nPath(__file__).parent / 'data' / 'x.npy'"
    )
    for path in "p/pkg/__init__.py", "p/pkg/b.py", "p/pkg/unused.py", "p/data/x.npy", "shared.txt":
        write_file(path, "")
    write_file("p/pkg/a.py", "from . import b")

    [job] = plan_jobs("p/w.py")

    paths = {name.removeprefix("workload/") for name in job.workload.digests}
    assert paths == {"p/w.py", "p/pkg/__init__.py", "p/pkg/a.py", "p/pkg/b.py", "p/data/x.npy", "shared.txt"}
    assert job.workload.main_path == "p/w.py"


def test_data_sets_are_in_numeric_order():
    save_case("case", NEGATION_GRAPH, *[([ONES], [-ONES])] * 11)

    [job] = plan_jobs("case")

    assert [files.name for files in job.workload.data_sets] == [f"test_data_set_{n}" for n in range(11)]
    assert job.workload.data_sets[10].outputs == ["test_data_set_10/output_0.pb"]
    assert "data/test_data_set_10/output_0.pb" in job.workload.digests


@pytest.mark.parametrize(
    ("content", "message"), [("", "is empty"), ("version https://git-lfs.github.com/spec/v1", "git lfs pull")]
)
def test_an_unreadable_workload_still_gets_a_job(content, message):
    write_file("m.onnx", content)
    [job] = plan_jobs("m.onnx")
    assert message in job.workload.read_error


def test_a_dim_applies_only_to_the_models_that_have_it():
    save_model("static.onnx")
    save_model("sized.onnx", BATCHED_GRAPH)
    write_file("tvmci.toml", '[[workloads]]\npath = "*.onnx"\ndims.batch = [1, 8]')

    assert plan_workload_names() == ["sized[batch=1]", "sized[batch=8]", "static"]
    overrides = WorkloadOverrides(dims={"batch": [2]})
    assert plan_workload_names(".", overrides=overrides) == ["sized[batch=2]", "static"]


def test_a_requested_dim_that_no_workload_has_is_rejected():
    save_model("sized.onnx", BATCHED_GRAPH)
    with pytest.raises(UsageError, match="no workload has a dimension 'bach'; the nearest is 'batch'"):
        plan_jobs(".", overrides=WorkloadOverrides(dims={"bach": [1]}))


def test_a_name_lists_the_call_then_the_dims_and_params():
    write_script("w.py", 'def calls(n):\n    yield "prefill", n\n    yield "decode"\n    yield "prefill", n')
    write_file(
        "tvmci.toml",
        """
        [[workloads]]
        path = "w.py"
        dims.n = 2
        symbolic = true
        params = { layout = "NCHW", flags = [[1, true]] }
        """,
    )
    assert plan_workload_names() == [
        "w:prefill[n=2,flags=[1,true],layout=NCHW,symbolic]",
        "w:decode[n=2,flags=[1,true],layout=NCHW,symbolic]",
    ]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("ABS", True),
        ("abs or x", True),
        ("abs and x", False),
        ("not abs", False),
        ("not x and abs", True),
        ("test_*", True),
        ("abs*", False),
        ("*[n=1]", True),
        ("=test_abs", False),
    ],
)
def test_name_patterns(pattern, expected):
    assert matches_pattern("test_abs[n=1]", pattern) is expected


@given(st.text())
def test_every_name_matches_its_exact_pattern(name):
    assert matches_pattern(name, f"={name}")


def test_a_name_can_be_selected_in_the_escaped_form_that_reports_show():
    assert matches_pattern("a\x1bb", "=a\\x1bb")


@pytest.fixture
def generator_path(tmp_path, monkeypatch):
    """The script of `builtin:generated`, which is the only built-in suite during the test."""
    monkeypatch.setattr(builtin_suites, "SUITES_DIRECTORY", tmp_path / "suites")
    source = "import sys\nopen(sys.argv[1] + '/m.onnx', 'w').write('model')"
    return write_file(tmp_path / "suites/generated/_generate.py", source)


def test_a_builtin_suite_is_generated_inside_a_running_event_loop(generator_path):
    async def plan_in_loop():
        handler = signal.getsignal(signal.SIGINT)
        names = plan_workload_names("builtin:generated")
        assert signal.getsignal(signal.SIGINT) is handler
        return names

    assert asyncio.run(plan_in_loop()) == ["m"]


def test_a_builtin_suite_is_generated_in_a_thread(generator_path):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(plan_workload_names, "builtin:generated").result() == ["m"]


def test_a_failed_generator_is_run_again_and_leaves_no_suite(generator_path):
    generator_path.write_text("raise SystemExit('no disk')")
    for _ in range(2):
        with pytest.raises(InfrastructureError, match="no disk"):
            builtin_suites.get_builtin_directory("generated")


def test_ctrl_c_stops_the_generator_of_a_builtin_suite(generator_path):
    generator_path.write_text(f"import os, signal\nos.kill({os.getpid()}, signal.SIGINT)\nsignal.pause()")
    with pytest.raises(KeyboardInterrupt):  # the generator never ends by itself
        builtin_suites.get_builtin_directory("generated")
