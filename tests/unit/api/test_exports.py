"""What `import tvmci` offers, and that it matches the command line."""

import annotationlib
import importlib.metadata
import inspect
import pkgutil
import typing

import pytest
import typer

import tvmci
from tests.support.command_line import REPOSITORY_ROOT
from tests.support.command_reference import list_commands
from tvmci.cli.main import app

FUNCTION_BY_COMMAND = {
    "run": "run",
    "compare": "compare",
    "test": "run_tests",
    "bisect": "bisect",
    "explain": "explain",
    "reduce": "reduce",
    "repro": "repro",
    "nightly": "run_nightly",
    "serve": "serve",
    "runs": "list_runs",
    "show": "get_run",
    "resume": "resume",
    "cancel": "cancel",
    "accept": "accept",
    "doctor": "doctor",
    "shell": "run_shell",
    "cluster start": "start_cluster",
    "cluster join": "join_cluster",
    "cluster status": "get_cluster_status",
    "cluster stop": "stop_cluster",
    "toolchain list": "list_toolchains",
    "toolchain install": "install_toolchain",
    "toolchain remove": "remove_toolchains",
    "db prune": "prune_database",
    "db copy": "copy_database",
    "image build": "build_image",
}
# The flags that only say what a command prints, or how long its process stays.
PRESENTATION_FLAGS = {"nightly": {"serve", "port"}, "show": {"all"}}
SHARED_PRESENTATION_FLAGS = {"json", "foreground"}


def list_option_names(function):
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    names = set()
    for parameter in signature.parameters.values():
        if parameter.kind is inspect.Parameter.VAR_KEYWORD:
            [options_type] = typing.get_args(parameter.annotation)
            names |= options_type.__optional_keys__
        else:
            names.add(parameter.name)
    return {name.removesuffix("_") for name in names}


def list_flag_names(command, words):
    for word in words:
        command = command.commands[word]
    flags = [max(parameter.opts, key=len) for parameter in command.params]
    return {flag.lstrip("-").replace("-", "_") for flag in flags if flag.startswith("-")}


def test_every_flag_is_an_option_of_its_commands_function():
    root_command = typer.main.get_command(app)
    for words in list_commands():
        command = " ".join(words)
        function = getattr(tvmci, FUNCTION_BY_COMMAND[command])
        flag_names = list_flag_names(root_command, words)
        missing_names = flag_names - list_option_names(function) - SHARED_PRESENTATION_FLAGS
        assert missing_names == PRESENTATION_FLAGS.get(command, set()), command


def test_every_exported_name_resolves_and_is_listed():
    for name in tvmci.__all__:
        assert getattr(tvmci, name).__name__ == name
    assert set(tvmci.__all__) <= set(dir(tvmci))


def test_no_export_has_the_name_of_a_subpackage():
    subpackage_names = {module.name for module in pkgutil.iter_modules(tvmci.__path__)}
    assert subpackage_names.isdisjoint(tvmci.__all__)


def test_the_version_is_the_distributions():
    assert tvmci.__version__ == importlib.metadata.version("tvmci")


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'runn'"):
        _ = tvmci.runn


def test_every_function_is_documented():
    page = (REPOSITORY_ROOT / "docs/python-api.md").read_text()
    function_names = [name for name in tvmci.__all__ if name.islower()]
    assert [name for name in function_names if f"`{name}(" not in page] == []
