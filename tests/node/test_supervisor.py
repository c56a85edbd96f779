import pytest
import trio

from gnusnode.base.errors import SettingError, first_error
from gnusnode.node.supervisor import RESTART_S, keep_running


async def test_a_task_that_fails_is_started_again_and_the_node_goes_on(autojump_clock, failed):
    starts = []

    async def fragile(task_status):
        starts.append(trio.current_time())
        task_status.started()
        await trio.sleep(1)
        if len(starts) < 3:
            raise KeyError("a bug that a peer provoked")

    async with trio.open_nursery() as nursery:
        await nursery.start(keep_running, fragile)
    assert starts == [0, 1 + RESTART_S, 2 * (1 + RESTART_S)]
    assert failed() == {"the swarm": 2}


async def test_a_task_that_cannot_start_stops_the_node():
    async def misconfigured(task_status):
        raise SettingError("The port is taken.")

    with pytest.raises(ExceptionGroup) as raised:
        await keep_running(misconfigured)
    assert isinstance(first_error(raised.value), SettingError)
