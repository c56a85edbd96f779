"""How many threads a pass should take when the operator names no number."""

import os
from collections.abc import Iterator
from pathlib import Path

MAX_THREADS = 8  # memory, not arithmetic, limits a small model beyond this


def default_threads(system: Path = Path("/sys"), groups: Path = Path("/proc/self/cgroup")) -> int:
    """One for each physical core that this process may use, within its CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return min(os.cpu_count() or 1, MAX_THREADS)
    cores = {
        _read(system / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return min(len(cores), MAX_THREADS, *cpu_quotas(system, groups))


def cpu_quotas(
    system: Path = Path("/sys"), groups: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    """The whole cores allowed by each cgroup that this process is in: its unit, slice or container.

    Threads spin while they wait for each other, so more of them than this are throttled.
    """
    for line in "0::/", *_read(groups).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        for group in own, *own.parents:
            folder = system / "fs/cgroup" / controllers / group
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / each) for each in files).split():
                case [allowed, period] if allowed.isdigit():
                    yield max(1, int(allowed) // int(period))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
