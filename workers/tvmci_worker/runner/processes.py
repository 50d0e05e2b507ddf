"""Linux system calls and /proc files that configure this process and manage its descendants."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterable

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_MADV_COLLAPSE = 25  # since Linux 6.1; earlier kernels reject it, which is harmless
_RESET_PEAK_RSS = "5"  # for /proc/self/clear_refs
_OOM_SCORE_ADJUSTMENT = "900"
_HUGE_PAGE_BYTES = 2 << 20
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_libc = ctypes.CDLL(None)
_prctl = _libc.prctl


def set_parent_death_signal(signal_number: int) -> None:
    """Have the kernel send `signal_number` to this process when the thread that created it exits."""
    _prctl(_PR_SET_PDEATHSIG, int(signal_number))


def set_dumpable(is_dumpable: bool) -> None:
    """Set whether the user's other processes, such as a job, may access our memory and file descriptors."""
    _prctl(_PR_SET_DUMPABLE, int(is_dumpable))


def become_subreaper() -> None:
    """Become the parent of every orphaned descendant, so that `kill_children` finds what a job detached."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def list_children(pid: int) -> list[int]:
    """Return the children of all threads of `pid`; none if it has exited."""
    try:
        thread_ids = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [
        int(child_pid)
        for thread_id in thread_ids
        for child_pid in _read_proc_file(f"/proc/{pid}/task/{thread_id}/children").split()
    ]


def list_own_children(excluded_pid: int | None = None) -> list[int]:
    """Return the children of this process, except `excluded_pid`."""
    return [pid for pid in list_children(os.getpid()) if pid != excluded_pid]


def get_tree_resident_bytes(root_pids: Iterable[int]) -> int:
    """Return the total resident memory of `root_pids` and their descendants."""
    page_count = 0
    pending_pids = list(root_pids)
    while pending_pids:
        pid = pending_pids.pop()
        if statm := _read_proc_file(f"/proc/{pid}/statm"):
            page_count += int(statm.split()[1])
        pending_pids += list_children(pid)
    return page_count * _PAGE_BYTES


def kill_children(excluded_pid: int | None = None) -> None:
    """Kill and reap every child except `excluded_pid`. In a subreaper, that extends to their descendants."""
    while child_pids := list_own_children(excluded_pid):
        for pid in child_pids:
            os.kill(pid, signal.SIGKILL)
        for pid in child_pids:
            os.waitpid(pid, 0)


def raise_oom_score() -> None:
    """Make the kernel's OOM killer prefer this process and its forks to the driver."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write(_OOM_SCORE_ADJUSTMENT)


def get_oom_kill_count() -> int:
    """Return how many processes the kernel's OOM killer has killed since boot."""
    fields = _read_proc_file("/proc/vmstat").split()
    if b"oom_kill" not in fields:
        return 0
    return int(fields[fields.index(b"oom_kill") + 1])


def reset_peak_memory() -> None:
    """Reset this process's `ru_maxrss` to its current resident memory. The process is left non-dumpable."""
    set_dumpable(True)  # root owns the /proc files of a non-dumpable process
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write(_RESET_PEAK_RSS)
    set_dumpable(False)


def compact_memory() -> None:
    """Release free heap memory and merge the rest into huge pages, since a fork copies each page's entry.

    Unlike enabling transparent huge pages, this does not affect later allocations, and so not timings.
    """
    _libc.malloc_trim(0)
    for mapping in _read_proc_file("/proc/self/maps").splitlines():
        address_range, permissions, _offset, _device, inode, *_ = mapping.split()
        start, end = (int(address, 16) for address in address_range.split(b"-"))
        is_private_anonymous = permissions == b"rw-p" and inode == b"0"
        if is_private_anonymous and end - start >= _HUGE_PAGE_BYTES:
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


def write_all(descriptor: int, content: bytes) -> None:
    """Write all of `content` to a blocking file descriptor."""
    while content:
        written_bytes = os.write(descriptor, content)
        content = content[written_bytes:]


def _read_proc_file(path: str) -> bytes:
    """Return the file's content, which is empty if its process has exited."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
