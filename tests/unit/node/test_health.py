"""When a worker is quarantined, and for how long."""

import pytest

from tests.support.fake_clock import FakeClock
from tvmci_worker.node.health import HealthMonitor
from tvmci_worker.node.timeouts import ClusterTimeouts


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def health(clock):
    return HealthMonitor(ClusterTimeouts(), clock.read_monotonic_s)


def fail_four_workloads(health):
    for workload in "abcd":
        assert health.get_quarantine_reason() is None
        health.record_failure(workload, "disk full")


def test_failures_of_a_single_workload_do_not_quarantine_a_worker(health):
    for _ in range(50):
        health.record_failure("the same", "fault")
    assert health.get_quarantine_reason() is None


def test_failures_that_are_spread_beyond_the_window_do_not_quarantine_a_worker(health):
    for workload in "abcdefgh":
        health.record_failure(workload, "fault")
        for _ in range(3):
            health.record_success()
    assert health.get_quarantine_reason() is None


def test_each_quarantine_is_twice_as_long_up_to_a_limit_and_a_healthy_period_resets_it(health, clock):
    def assert_quarantine_lasts(duration_s):
        fail_four_workloads(health)
        clock.block_thread(duration_s - 1)
        assert health.get_quarantine_reason() == "disk full"
        clock.block_thread(1)
        assert health.get_quarantine_reason() is None

    for duration_s in 30, 60, 120, 240, 480, 900, 900:
        assert_quarantine_lasts(duration_s)
    clock.block_thread(900)
    assert_quarantine_lasts(30)
