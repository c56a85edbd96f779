"""Nothing that a peer provokes may end the node, so a task that fails is started again."""

from collections.abc import Awaitable, Callable

import structlog
import trio

log = structlog.get_logger()

RESTART_S = 5.0


async def keep_running(
    run: Callable[..., Awaitable[None]],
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
        except Exception:
            if not started:
                raise
            log.exception("a swarm task failed, and will restart")
            await trio.sleep(RESTART_S)
