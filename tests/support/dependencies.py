"""What a test does when a program that it needs is not installed."""

import os

import pytest


def report_missing(dependency):
    """Skip the test, or fail it in CI, which must install everything."""
    message = f"{dependency} is not installed"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)
