"""What is wrong with a device, in sentences for its operator."""

import os
from collections.abc import Iterator
from pathlib import Path

from gnusnode.base.constants import MB
from gnusnode.fleet.status.messages import RolloutState

FULL_BYTES = 1 * MB
SLOW = 3.0  # times its cost curve. A full context alone can make a pass twice as slow


def disk_faults(folder: Path) -> Iterator[str]:
    try:
        disk = os.statvfs(folder)
    except OSError as error:
        yield f"The home cannot be read: {error.strerror}."
        return
    if disk.f_flag & os.ST_RDONLY:
        yield "The disk is read-only."
    elif disk.f_bavail * disk.f_frsize < FULL_BYTES or (disk.f_files and not disk.f_favail):
        yield "The disk is full."


def rollout_faults(rollout: RolloutState) -> Iterator[str]:
    if rollout.reload_refused:
        yield f"A reload was refused: {rollout.reload_refused}"
    if rollout.state == "refused":
        yield f"Manifest {rollout.latest} was refused: {rollout.cause}"
    elif rollout.cause:
        yield rollout.cause
    if rollout.lost:
        yield f"Two changes of one key crossed, and one lost: {rollout.lost}. See `fleet history`."


def speed_faults(slowdown: float | None) -> Iterator[str]:
    if slowdown and slowdown >= SLOW:
        yield (
            f"Within the last hour, decoding was {slowdown:.1f} times slower than this device's "
            "own record. Look for other load, a CPU limit, swapping or heat."
        )
