"""Parsing toolchains, and choosing their isolation and environment. Nothing is installed or contacted."""

import contextlib
import sys
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.samples import write_file
from tvmci.planning.install_specs import get_install_spec_at_revision, parse_install_spec
from tvmci.planning.request import ToolchainOptions
from tvmci.planning.suite_file import read_suite
from tvmci.planning.toolchains import choose_toolchain, create_source, get_source_at_revision
from tvmci.store.stored_forms import decode_toolchain_spec, encode_toolchain_spec
from tvmci_worker.protocol.errors import UsageError

SPEC_PARTS = ["git:", "docker:", "python", "0.26", "٣.٣", "a.whl", "https://", "u:p@", "@", "/", "~", '"']
UNUSUAL_PARTS = ["\0", "\udcff", "板", "x" * 300]
SPEC_TEXTS = st.lists(st.sampled_from(SPEC_PARTS + UNUSUAL_PARTS), max_size=5).map("".join)


def choose_spec(suite_text="", **options):
    suite = read_suite(write_file("sub/tvmci.toml", suite_text))
    return choose_toolchain(ToolchainOptions(**options), suite, Path("sub"))


def get_job_env(suite_text="", **options):
    return create_source(choose_spec(suite_text, **options)).initial.env


@pytest.mark.parametrize(
    ("text", "kind", "source", "revision"),
    [
        ("current", "python", sys.executable, ""),
        (sys.prefix, "python", f"{sys.prefix}/bin/python", ""),
        ("0.26", "release", "0.26.0", ""),
        ("v0.25.0.post1", "release", "0.25.0.post1", ""),
        ("docker:host:5000/tvm@sha256:ab", "docker", "host:5000/tvm@sha256:ab", ""),
        ("git:git@host:a/tvm.git@feature/x", "git", "git@host:a/tvm.git", "feature/x"),
        ("git:https://me:pw@host/tvm@pull/1/head", "git", "https://me:pw@host/tvm", "pull/1/head"),
        ("git://host/tvm@main", "git", "git://host/tvm", "main"),
        ("git:/repo@HEAD~2", "git", "/repo", "HEAD~2"),
    ],
)
def test_each_form_is_parsed(text, kind, source, revision):
    spec = parse_install_spec(text, Path())
    assert (spec.kind, spec.source, spec.revision) == (kind, source, revision)
    assert ":pw@" not in spec.name


@pytest.mark.parametrize(
    "text", ["git:https://me@host/tvm", "git:git@host:tvm", "git:/r@--x", "git:--x@y", "a.whl", "docker:"]
)
def test_a_malformed_form_is_rejected(text):
    with pytest.raises(UsageError):
        parse_install_spec(text, Path())


@given(st.sampled_from(["", "git:", "docker:", "0."]), st.text("a0.:@/-~\0 ", max_size=12))
def test_no_text_gives_a_revision_that_looks_like_an_option(prefix, suffix):
    try:
        spec = parse_install_spec(prefix + suffix, Path())
    except UsageError as error:
        assert "toolchain" in str(error)
    else:
        assert not spec.revision.startswith("-")


@given(SPEC_TEXTS, SPEC_TEXTS, st.sampled_from([None, "docker"]))
@example('git:https://@"@x', "x", None)
@example("git:x://@x", "x", None)
@example("docker:a://", "x", None)
def test_any_toolchain_is_stored_or_rejected_as_a_usage_error(text, revision, isolation):
    options = ToolchainOptions(spec=text, isolation=isolation, packages=["a@b"])
    with contextlib.suppress(UsageError):
        spec = choose_toolchain(options, None, Path())
        assert decode_toolchain_spec(encode_toolchain_spec(spec, None)).install.kind == spec.install.kind
        get_install_spec_at_revision(spec.install, revision)


def test_a_named_toolchain_has_its_own_environment_relative_to_the_suite():
    suite_text = f'toolchain = "fork"\n[toolchains.fork]\npython = "{sys.executable}"\nenv.TVM_LIBRARY_PATH = "../build"'
    assert get_job_env(suite_text)["TVM_LIBRARY_PATH"] == str(Path.cwd() / "build")


def test_the_callers_tvm_does_not_leak_into_another_toolchain(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/my/tvm/python")
    assert get_job_env()["PYTHONPATH"] == "/my/tvm/python"
    assert "PYTHONPATH" not in get_job_env(spec="0.26.0")
    assert get_job_env(isolation="docker") == {}
    assert get_job_env(cluster_isolation="process") == {}


def test_a_variable_that_is_passed_by_name_is_a_secret_outside_the_spec(monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    source = create_source(choose_spec(env=["TOKEN"]))
    assert source.initial.env["TOKEN"] == "s3cret"
    assert source.initial.secrets == ["TOKEN"]
    assert "s3cret" not in repr(source.spec)


def test_the_stored_form_has_the_commit_and_no_credentials():
    suite_text = '[toolchains.f]\ngit = "https://me:pw@host/t@main"\nindexes = ["https://me:pw@host/simple"]'
    stored = encode_toolchain_spec(choose_spec(suite_text, spec="f"), "c0ffee")
    assert "me:pw" not in str(stored)
    assert stored["recipe"]["revision"] == "c0ffee"


def test_the_callers_build_variables_are_part_of_a_local_source_build(monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", "-DUSE_CUDA=ON")
    assert choose_spec(spec="git:/r@main").install.build_env["CMAKE_ARGS"] == "-DUSE_CUDA=ON"
    assert choose_spec(spec="git:/r@main", isolation="docker").install.build_env == {}


def test_the_base_image_comes_from_the_request_then_the_toolchain_then_the_suite():
    suite_text = (
        'isolation = "docker"\nbase_image = "suite"\ntoolchains.f = { release = "0.26", base_image = "own" }'
    )
    assert choose_spec(suite_text, spec="f", base_image="flag").install.base_image == "flag"
    assert choose_spec(suite_text, spec="f").install.base_image == "own"
    assert choose_spec(suite_text, spec="0.26").install.base_image == "suite"
    assert choose_spec(suite_text, spec="0.26", isolation="process").install.base_image is None


def test_wheels_are_relative_to_where_they_were_named():
    spec = choose_spec('packages = ["a.whl", "torch"]', spec="0.26", packages=["b.whl"])
    assert spec.install.packages == [f"{Path.cwd()}/sub/a.whl", "torch", f"{Path.cwd()}/b.whl"]


@pytest.mark.parametrize(
    ("text", "revision", "expected_name"),
    [("0.26", "0.25.0", "0.25.0"), ("git:/r@main", "abc", "git:/r@abc"), ("fork@v1", "abc", "fork@abc")],
)
def test_another_revision_is_named_as_on_the_command_line(text, revision, expected_name):
    source = create_source(choose_spec('toolchains.fork.git = "/r@main"', spec=text, env=["A=1"]))

    moved = get_source_at_revision(source, revision)

    assert moved.name == moved.spec.install.name == expected_name
    assert moved.initial.env == source.initial.env


@pytest.mark.parametrize(
    ("suite_text", "options", "message"),
    [
        ('toolchains.fork = "0.26.0"', {"spec": "frok"}, "'fork'"),
        ('toolchains.fork = "current"', {"spec": "fork@v1"}, "has no revisions"),
        ('toolchains.fork = "0.26.0"', {"spec": "fork@main"}, "'main' is not a release"),
        ("[toolchains.f]", {"spec": "f"}, "exactly one"),
        ('[toolchains.f]\nwheel = "0.26.0"', {"spec": "f"}, "is not one"),
        ('[toolchains.f]\nrelease = "0.26.0"\nbuild = "make"', {"spec": "f"}, "for a git toolchain"),
        ('[toolchains.f]\ndocker = "i"\npackages = ["a"]', {"spec": "f"}, "adds no packages"),
        ("", {"spec": "docker:i", "isolation": "process"}, "needs --isolation docker"),
        ("", {"isolation": "process", "cluster_isolation": "docker"}, "in containers only"),
        ("", {"env": ["INDEX=https://me:pw@host"]}, "pass it by name"),
        ("", {"env": ["PATH=~\0"]}, "'PATH' cannot be set"),
        ("", {"env": ["TVMCI_TEST_UNSET"]}, "TVMCI_TEST_UNSET, which is not set"),
    ],
)
def test_a_mistake_is_rejected(suite_text, options, message):
    with pytest.raises(UsageError, match=message):
        get_job_env(suite_text, **options)
