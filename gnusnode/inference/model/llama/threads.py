"""The cores and the memory that this process may use, and so how many threads a pass takes."""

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
    for folder in _cgroups("cpu", system, groups):
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # version 2's, then version 1's
        match " ".join(_read(folder / each) for each in files).split():
            case [allowed, period] if allowed.isdigit():
                yield max(1, int(allowed) // int(period))


def usable_memory(system: Path = Path("/sys"), groups: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's bytes, or the limit of this process's unit, slice or container."""
    limits = [
        _read(folder / name).strip()
        for folder in _cgroups("memory", system, groups)
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def _cgroups(controller: str, system: Path, groups: Path) -> Iterator[Path]:
    for line in "0::/", *_read(groups).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (system / "fs/cgroup" / controllers / each for each in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
