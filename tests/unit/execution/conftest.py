"""Fixtures that replace the executor and the clock."""

import pytest

from tests.support.fake_clock import FakeClock
from tests.support.fake_executor import FakeExecutor


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def executor():
    return FakeExecutor()
