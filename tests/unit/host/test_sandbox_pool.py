"""When sandboxes are reused, started and stopped."""

import pytest

from tests.support.fake_clock import FakeClock
from tvmci_worker.host.leases import Lease
from tvmci_worker.host.sandbox_pool import SandboxPool, create_sandbox_config
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.messages import SandboxRole
from tvmci_worker.protocol.resources import Device, Gpu
from tvmci_worker.protocol.toolchain import Toolchain

TOOLCHAIN = Toolchain("name", "python", env={"A": "1"})
LEASE = Lease(cpus=[0])


class FakeSandbox:
    def __init__(self, config, stamp):
        self.config = config
        self.stamp = stamp
        self.cpus = []
        self.is_alive = False

    async def start(self, cpus):
        self.cpus = cpus
        self.is_alive = True

    async def stop(self):
        self.is_alive = False


class PoolFixture:
    """A pool whose new sandboxes report `stamp`."""

    def __init__(self):
        self.stamp = "first"
        self.pool = SandboxPool(lambda config: FakeSandbox(config, self.stamp), max_idle_count=2)

    def use_sandbox(self, toolchain=TOOLCHAIN, *, restart=False, error=None):
        async def main():
            config = create_sandbox_config(toolchain, LEASE)
            async with self.pool.borrow_sandbox(config, LEASE.cpus, restart=restart) as sandbox:
                if error:
                    raise error
                return sandbox

        return FakeClock().run(main())


@pytest.fixture
def sandboxes():
    return PoolFixture()


def test_an_idle_sandbox_is_reused_unless_it_has_died_or_a_restart_is_requested(sandboxes):
    first = sandboxes.use_sandbox()
    assert sandboxes.use_sandbox() is first

    restarted = sandboxes.use_sandbox(restart=True)
    assert restarted is not first
    assert not first.is_alive

    restarted.is_alive = False
    assert sandboxes.use_sandbox() is not restarted


def test_a_sandbox_whose_task_raised_is_stopped(sandboxes):
    sandbox = sandboxes.use_sandbox()
    with pytest.raises(TimeoutError):
        sandboxes.use_sandbox(error=TimeoutError())
    assert not sandbox.is_alive


def test_the_longest_idle_sandbox_is_stopped_at_the_limit(sandboxes):
    used = [sandboxes.use_sandbox(Toolchain(name, "python")) for name in "abac"]
    assert [sandbox.is_alive for sandbox in used] == [True, False, True, True]


def test_a_changed_toolchain_is_an_error_until_it_is_forgotten(sandboxes):
    sandboxes.use_sandbox()
    sandboxes.stamp = "second"
    with pytest.raises(InfrastructureError, match="changed during the run"):
        sandboxes.use_sandbox(restart=True)
    assert sandboxes.pool.has_changed(TOOLCHAIN)

    FakeClock().run(sandboxes.pool.forget_toolchain(TOOLCHAIN))
    sandboxes.use_sandbox()
    assert sandboxes.pool.get_stamp(TOOLCHAIN) == "second"
    assert not sandboxes.pool.has_changed(TOOLCHAIN)


def test_the_role_follows_the_toolchain_and_the_task():
    assert create_sandbox_config(TOOLCHAIN, LEASE).role is SandboxRole.TOOLCHAIN
    assert create_sandbox_config(None, LEASE).role is SandboxRole.REFERENCE
    assert create_sandbox_config(TOOLCHAIN, LEASE, is_bare=True).role is SandboxRole.BARE


def test_devices_are_fixed_at_the_start_and_a_gpu_only_for_a_container():
    lease = Lease(cpus=[0], gpu=Gpu("GPU-a", "H100", "sm_90"), devices=[Device("rocm", "MI", env={"B": "2"})])
    process_config = create_sandbox_config(TOOLCHAIN, lease)
    assert process_config.toolchain.env == {"A": "1", "B": "2"}
    assert process_config.toolchain.devices == lease.devices
    assert process_config.gpu is None
    assert create_sandbox_config(Toolchain("name", "python3", image="id"), lease).gpu == lease.gpu
