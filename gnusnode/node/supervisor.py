"""Keeping the daemon's tasks running and stopping them, and telling systemd how it is."""

import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from gnusnode.base import failures

RESTART_S = 5.0

Task = Callable[..., Awaitable[None]]  # it takes `task_status`
Stop = Callable[[], Awaitable[None]]


async def keep_running(
    run: Task,
    part: str = "the swarm",
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """No bug in background work may end the node, so a task that fails is started again.

    A failure of the first start is raised: that is the operator's mistake, not a peer's.
    """
    started = False
    while True:
        try:
            async with trio.open_nursery() as nursery:
                await nursery.start(run)
                if not started:
                    started = True
                    task_status.started()
            return
        except Exception as error:
            if not started:
                raise
            failures.record(part, error)
            await trio.sleep(RESTART_S)


async def start_stoppable(nursery: trio.Nursery, run: Task) -> Stop:
    """Start a task, and return the function that cancels it and waits for its end."""
    scope, ended = trio.CancelScope(), trio.Event()

    async def task(task_status: trio.TaskStatus[None]) -> None:
        try:
            with scope:
                await run(task_status=task_status)
        finally:
            ended.set()

    async def stop() -> None:
        scope.cancel()
        await ended.wait()

    await nursery.start(task)
    return stop


def notify(*states: str) -> None:
    """`sd_notify`. Outside a systemd unit it does nothing."""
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
