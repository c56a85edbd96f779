import trio
from trio.testing import wait_all_tasks_blocked

from gnusnode.base.wakeup import Wakeup


async def test_a_set_with_no_waiter_ends_the_next_wait_only(autojump_clock):
    wakeup = Wakeup()
    wakeup.set()
    await wakeup.wait(5)
    assert trio.current_time() == 0
    await wakeup.wait(5)
    assert trio.current_time() == 5


async def test_every_waiter_wakes_although_another_timed_out_before(autojump_clock):
    wakeup, woken = Wakeup(), []

    async def wait():
        await wakeup.wait(60)
        woken.append(trio.current_time())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait)
        nursery.start_soon(wait)
        await wait_all_tasks_blocked()
        await wakeup.wait(1)
        wakeup.set()
    assert woken == [1, 1]
    assert not wakeup.is_set()
