"""Fixtures that run a diagnosis on the fake executor."""

import pytest

from tests.support.fake_clock import FakeClock
from tests.support.fake_executor import (
    FakeExecutor,
    create_context,
    create_job,
    create_job_pair,
    create_source,
)
from tvmci.diagnosis.rerunner import JobRerunner
from tvmci.model.side import BySide


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def executor():
    return FakeExecutor()


@pytest.fixture
def create_rerunner(executor, clock):
    """Creates the rerunner of a job with the given fields: on release 0.9.0, or compared with `base`."""

    def create_for_job(base=None, **fields):
        jobs = create_job_pair(**fields) if base else BySide(head=create_job(**fields))
        sources = BySide(base=create_source(base) if base else None, head=create_source("0.9.0"))
        return JobRerunner(create_context(executor, clock), jobs, sources)

    return create_for_job
