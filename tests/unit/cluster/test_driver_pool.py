"""The head's drivers and their event files, against a fake of Ray's Jobs API."""

import asyncio
import os
from enum import StrEnum
from types import SimpleNamespace

import pytest

from tests.support.fake_clock import FakeClock
from tvmci.cluster.driver_pool import DriverPool
from tvmci.cluster.events import (
    RequestFailed,
    RequestStopped,
    WarningLogged,
    decode_event,
    encode_event,
    get_events_directory,
)
from tvmci.cluster.routes.submissions import wait_for_events
from tvmci_worker.protocol.errors import InfrastructureError


class JobStatus(StrEnum):
    RUNNING = "RUNNING"
    STOPPED = "STOPPED"
    FAILED = "FAILED"

    def is_terminal(self):
        return self is not JobStatus.RUNNING


class FakeJobsClient:
    """Like Ray's client, it raises `RuntimeError` both for an unknown job and while it `is_failing`."""

    def __init__(self):
        self.jobs = {}
        self.is_failing = False

    def submit_job(self, *, entrypoint, submission_id):
        self._check_health()
        assert entrypoint.endswith(submission_id)
        self.jobs[submission_id] = SimpleNamespace(
            submission_id=submission_id, status=JobStatus.RUNNING, driver_exit_code=137
        )

    def get_job_info(self, submission_id):
        self._check_health()
        if submission_id not in self.jobs:
            raise RuntimeError
        return self.jobs[submission_id]

    def list_jobs(self):
        self._check_health()
        return list(self.jobs.values())

    def stop_job(self, submission_id):
        self.jobs[submission_id].status = JobStatus.STOPPED

    def _check_health(self):
        if self.is_failing:
            raise RuntimeError


def run_with_pool(scenario):
    """Call `scenario(pool, jobs)` in virtual time, once the first standby driver has started."""

    async def main():
        jobs = FakeJobsClient()
        pool = DriverPool(jobs)
        await asyncio.sleep(1)
        await scenario(pool, jobs)

    FakeClock().run(main())


def test_a_submission_goes_to_the_standby_driver_and_another_takes_its_place():
    async def check_assignment(pool, jobs):
        [standby_id] = jobs.jobs
        fetching = asyncio.create_task(pool.wait_for_body(standby_id))
        assert await pool.assign_driver(b"body") == standby_id
        assert await fetching == b"body"
        with pytest.raises(InfrastructureError):  # the secrets in the body are not kept
            await pool.wait_for_body(standby_id)
        await asyncio.sleep(5)
        assert len(jobs.jobs) == 2

    run_with_pool(check_assignment)


def test_a_dead_standby_driver_is_replaced():
    async def check_replacement(pool, jobs):
        [standby] = jobs.jobs.values()
        standby.status = JobStatus.FAILED
        submission_id = await pool.assign_driver(b"body")
        assert submission_id != standby.submission_id
        assert await pool.wait_for_body(submission_id) == b"body"

    run_with_pool(check_replacement)


def test_the_exit_event_tells_a_stop_from_a_death_and_a_restart_from_a_failure_of_ray():
    async def check_exit_events(pool, jobs):
        submission_id = await pool.assign_driver(b"body")
        assert await pool.get_exit_event(submission_id) is None
        await pool.stop_driver(submission_id)
        assert await pool.get_exit_event(submission_id) == RequestStopped()
        jobs.jobs[submission_id].status = JobStatus.FAILED
        assert await pool.get_exit_event(submission_id) == RequestFailed(
            "the driver died, with exit code 137"
        )
        jobs.jobs.clear()
        assert await pool.get_exit_event(submission_id) == RequestFailed("the head has restarted")
        jobs.is_failing = True
        assert await pool.get_exit_event(submission_id) is None

    run_with_pool(check_exit_events)


def test_only_complete_lines_are_served_and_the_exit_event_comes_after_them():
    async def check_pages(pool, jobs):
        submission_id = await pool.assign_driver(b"body")
        line = encode_event(WarningLogged("first"))
        (get_events_directory() / submission_id).write_bytes(line + b'{"unfinished')
        page = await wait_for_events(pool, submission_id, 0)
        assert list(map(decode_event, page.events)) == [WarningLogged("first")]
        assert page.next_offset == len(line)
        assert (await wait_for_events(pool, submission_id, len(line))).events == []

        await pool.stop_driver(submission_id)
        last_page = await wait_for_events(pool, submission_id, len(line))
        assert list(map(decode_event, last_page.events)) == [RequestStopped()]

    run_with_pool(check_pages)


def test_a_new_submission_removes_expired_event_files():
    async def check_expiry(pool, jobs):
        expired_path = get_events_directory() / "expired"
        expired_path.touch()
        os.utime(expired_path, (0, 0))
        submission_id = await pool.assign_driver(b"body")
        assert os.listdir(get_events_directory()) == [submission_id]

    run_with_pool(check_expiry)
