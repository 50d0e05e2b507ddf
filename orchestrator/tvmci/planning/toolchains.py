"""Decides which TVM a run uses, how its jobs are isolated, and which environment variables they get."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tvmci.model.toolchain import ToolchainSource, ToolchainSpec
from tvmci.planning.install_specs import (
    get_install_spec_at_revision,
    make_wheel_paths_absolute,
    parse_install_spec,
    parse_toolchain_table,
)
from tvmci.planning.request import ToolchainOptions
from tvmci.planning.suite_paths import find_project_suite, load_suite
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.toolchain import TOOL_VARIABLES, InstallSpec, Toolchain

if TYPE_CHECKING:
    from tvmci.planning.suite_file import Suite

# These decide which TVM an existing interpreter loads.
_TVM_LOCATION_VARIABLES = ("PYTHONPATH", "TVM_LIBRARY_PATH", "TVM_HOME")
# A source build with other values of these is another toolchain.
_BUILD_VARIABLES = ("CMAKE_ARGS", "CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")
_SEARCH_PATH_VARIABLES = ("PATH", "LD_LIBRARY_PATH", *_TVM_LOCATION_VARIABLES)


def choose_toolchain(options: ToolchainOptions, suite: Suite | None, suite_directory: Path) -> ToolchainSpec:
    """Combine the caller's `options` with the `suite`, which they override.

    Raises `UsageError` if the toolchain is unknown or cannot have the requested isolation.
    """
    suite_spec = _look_up_toolchain(options, suite, suite_directory)
    install_spec = _choose_isolation(suite_spec.install, options, suite)

    option_env = dict(item.split("=", 1) for item in options.env if "=" in item)
    passed_names = [item for item in options.env if "=" not in item]
    local_env = _make_search_paths_absolute(suite_spec.env, suite_directory)
    local_env.update(_make_search_paths_absolute(option_env, Path()))

    if install_spec.isolation == "docker" or options.cluster_isolation:
        env = suite_spec.env | option_env  # their paths are not this machine's, so they stay as written
        if install_spec.kind == "python":  # the install must see which TVM the interpreter would load here
            install_spec = replace(install_spec, build_env=_inherit_env(_TVM_LOCATION_VARIABLES) | local_env)
    else:
        env = local_env
        if install_spec.kind == "git" and not install_spec.build_image:
            build_env = _inherit_env(_BUILD_VARIABLES) | install_spec.build_env
            install_spec = replace(install_spec, build_env=build_env)

    # An image has its own packages. So does an interpreter, unless a container or a cluster installs
    # the interpreter's release in its stead.
    if install_spec.kind != "docker":
        suite_packages = make_wheel_paths_absolute(suite.packages if suite else [], suite_directory)
        option_packages = make_wheel_paths_absolute(options.packages, Path())
        install_spec = replace(
            install_spec, packages=install_spec.packages + suite_packages + option_packages
        )
    return ToolchainSpec(
        install=install_spec,
        env=env,
        pass_env=suite_spec.pass_env + passed_names,
        is_for_cluster=bool(options.cluster_isolation),
    )


def choose_local_toolchain(options: ToolchainOptions) -> ToolchainSpec:
    """Choose the toolchain of a command without paths. The working directory's suite, if any, applies."""
    suite_path = find_project_suite([])
    suite = load_suite(suite_path) if suite_path else None
    return choose_toolchain(options, suite, Path())


def create_source(spec: ToolchainSpec) -> ToolchainSource:
    """Complete `spec` with the values that its jobs get from this process's environment.

    Raises `UsageError` if a variable is malformed or unset, or would put a password in the database.
    """
    for name, value in spec.env.items():
        if not name or "=" in name or "\0" in name or "\0" in value:
            raise UsageError(f"{name!r} cannot be set in an environment")
        if strip_credentials(value) != value:
            raise UsageError(
                f"{name} holds a password and would be stored; pass it by name, as in --env {name}"
            )

    env = {}
    if spec.install.isolation == "process" and not spec.is_for_cluster:
        env.update(_inherit_env(TOOL_VARIABLES))
        if spec.install.kind == "python":
            env.update(_inherit_env(_TVM_LOCATION_VARIABLES))
    env.update(spec.env)
    for name in spec.pass_env:
        if name not in os.environ:
            raise UsageError(f"jobs are to be given the variable {name}, which is not set")
        env[name] = os.environ[name]
    initial = Toolchain(name=spec.install.name, python="", env=env, secrets=spec.pass_env)
    return ToolchainSource(spec=spec, initial=initial)


def get_source_at_revision(source: ToolchainSource, revision: str) -> ToolchainSource:
    """Return `source` for another release or commit, with the same environment. Raises `UsageError`."""
    install_spec = get_install_spec_at_revision(source.spec.install, revision)
    return ToolchainSource(
        spec=replace(source.spec, install=install_spec),
        initial=replace(source.initial, name=install_spec.name),
    )


def _look_up_toolchain(
    options: ToolchainOptions, suite: Suite | None, suite_directory: Path
) -> ToolchainSpec:
    """Return the toolchain that `options` or else `suite` names, with only the suite's environment."""
    if suite is None:
        text = options.spec or "current"
        return ToolchainSpec(install=parse_install_spec(text, Path()))

    text = options.spec or suite.toolchain or "current"
    name = text
    revision = None
    if text not in suite.toolchains:  # it may be NAME@REVISION
        name, _, revision = text.rpartition("@")
    table = suite.toolchains.get(name)
    if table is None:
        directory = Path() if options.spec else suite_directory
        install_spec = parse_install_spec(text, directory, known_names=list(suite.toolchains))
        return ToolchainSpec(install=install_spec, env=suite.env, pass_env=suite.pass_env)

    install_spec = parse_toolchain_table(name, table, suite_directory)
    if revision is not None:
        install_spec = get_install_spec_at_revision(install_spec, revision)
    return ToolchainSpec(
        install=install_spec, env=suite.env | table.env, pass_env=suite.pass_env + table.pass_env
    )


def _choose_isolation(spec: InstallSpec, options: ToolchainOptions, suite: Suite | None) -> InstallSpec:
    """Return `spec` with its `isolation`, and the `base_image` and `cuda` that only a container has."""
    if options.isolation == "process":
        if spec.kind == "docker":
            raise UsageError(f"the toolchain {spec.name} is an image, so it needs --isolation docker")
        if options.cluster_isolation == "docker":
            raise UsageError("this cluster runs jobs in containers only; leave out --isolation process")

    requested_isolation = options.isolation or (suite.isolation if suite else None)
    if "docker" not in (spec.kind, requested_isolation, options.cluster_isolation):
        return replace(spec, cuda=False)
    suite_base_image = suite.base_image if suite else None
    base_image = options.base_image or spec.base_image or spec.build_image or suite_base_image or None
    return replace(spec, isolation="docker", base_image=base_image, cuda=spec.cuda or options.use_cuda)


def _inherit_env(names: Iterable[str]) -> dict[str, str]:
    """Return those of `names` that have a value in this process's environment."""
    env = {name: os.environ[name] for name in names if os.environ.get(name)}
    return _make_search_paths_absolute(env, Path())


def _make_search_paths_absolute(env: dict[str, str], directory: Path) -> dict[str, str]:
    """Return a copy of `env` whose search paths are absolute, since jobs have another working directory."""
    absolute_env = dict(env)
    for name, value in env.items():
        if name in _SEARCH_PATH_VARIABLES and "\0" not in value:  # `create_source` rejects a NUL
            paths = [directory / os.path.expanduser(path) for path in value.split(":") if path]
            absolute_env[name] = ":".join(map(os.path.abspath, paths))
    return absolute_env
