"""No bug in background work may end the node, so a task that fails is started again."""

from collections.abc import Awaitable, Callable

import trio

from gnusnode import failures

RESTART_S = 5.0


async def keep_running(
    run: Callable[..., Awaitable[None]],
    part: str = "the swarm",
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """A failure of the first start is raised: that is the operator's mistake, not a peer's."""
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
