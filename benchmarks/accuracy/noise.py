"""Bursts of outside load on every CPU, as on a shared CI machine."""

import contextlib
import multiprocessing
import os
import random
import time
from collections.abc import Iterator

_BUFFER_MIB = 64


def _load_cpu(cpu: int, parent_pid: int) -> None:
    """Alternate between sleeping and working on `cpu`, until the parent process exits."""
    os.sched_setaffinity(0, [cpu])
    rng = random.Random(cpu)
    buffer = memoryview(bytearray(os.urandom(1 << 20) * _BUFFER_MIB))
    half = len(buffer) // 2
    while os.getppid() == parent_pid:
        sleep_s = rng.uniform(0.2, 2)
        work_s = rng.uniform(0.2, 2)
        time.sleep(sleep_s)
        deadline_s = time.monotonic() + work_s
        while time.monotonic() < deadline_s:
            buffer[:half] = buffer[half:]  # evicts the CPU's caches
            sum(range(100_000))


@contextlib.contextmanager
def generate_load() -> Iterator[None]:
    context = multiprocessing.get_context("fork")  # a fork server's child has another parent, and would exit
    processes = [
        context.Process(target=_load_cpu, args=(cpu, os.getpid())) for cpu in os.sched_getaffinity(0)
    ]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()
