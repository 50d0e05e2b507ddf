"""The pytest plugin with the `target` and `dev` fixtures.

pytest loads it wherever tvmci is installed, so it imports neither TVM nor the runner until a test asks for a
fixture.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tvmci_worker.pytest_plugin.targets import SelectedTarget

# The fixture behind `target`. A test uses it only if its project has not defined a `target` of its own.
_PARAMETRIZED_FIXTURE = "tvmci_target_map"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tvmci").addoption(
        "--tvmci-target",
        action="append",
        default=[],
        metavar="SPEC",
        help="for the target and dev fixtures: a name from tvmci.toml, or a target in any form; repeats",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "tvmci_targets(*specs): the targets of this test's `target` and `dev`")
    config.addinivalue_line("markers", "gpu: the test needs a GPU")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _PARAMETRIZED_FIXTURE not in metafunc.fixturenames:
        return
    from tvmci_worker.pytest_plugin.targets import create_target_parameters

    if parameters := create_target_parameters(metafunc):
        metafunc.parametrize(_PARAMETRIZED_FIXTURE, parameters, indirect=True)


@pytest.fixture
def tvmci_target_map(request: pytest.FixtureRequest) -> SelectedTarget | None:
    """The target map behind `target`, and whether it is build-only. None if no target was named."""
    return getattr(request, "param", None)


@pytest.fixture
def target(tvmci_target_map: SelectedTarget | None) -> Any:
    """A `tvm.target.Target`, with its host."""
    from tvmci_worker.pytest_plugin.targets import create_tvm_target

    return create_tvm_target(tvmci_target_map)


@pytest.fixture
def dev(target: Any, request: pytest.FixtureRequest) -> Any:
    """The device that runs code built for `target`. Skips the test if this machine has none."""
    from tvmci_worker.pytest_plugin.targets import get_device, skip_unless_runnable

    if _PARAMETRIZED_FIXTURE in request.fixturenames:
        selected_target = request.getfixturevalue(_PARAMETRIZED_FIXTURE)
        if selected_target:
            skip_unless_runnable(selected_target)
    return get_device(target)
