"""Telling systemd how the node is (`sd_notify`). Outside a unit, none of this does anything."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

import trio


def notify(*states: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            abstract = "\0" + address[1:] if address.startswith("@") else address
            manager.sendto("\n".join(states).encode(), socket.MSG_DONTWAIT, abstract)


async def feed_watchdog(stuck: Callable[[], bool]) -> None:
    """Send nothing while the model's thread is stuck, so that systemd restarts the node."""
    period_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
    while period_s:
        if not stuck():
            notify("WATCHDOG=1")
        await trio.sleep(period_s / 3)
