"""How many threads a pass should take when the operator names no number."""

import os
from pathlib import Path

MAX_THREADS = 8  # memory, not arithmetic, limits a small model beyond this


def default_threads(system: Path = Path("/sys")) -> int:
    """One for each physical core that this process may use, within its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return min(os.cpu_count() or 1, MAX_THREADS)
    cores = {
        _read(system / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return min(len(cores), _quota(system), MAX_THREADS)


def _quota(system: Path) -> int:
    """Threads spin while they wait for each other, so more of them than this are throttled."""
    match _read(system / "fs/cgroup/cpu.max").split():
        case [allowed, period] if allowed.isdigit():
            return max(1, int(allowed) // int(period))
    return MAX_THREADS


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
