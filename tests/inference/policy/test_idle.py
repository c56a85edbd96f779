import time

import trio

from gnusnode.inference.policy.idle import IdleRunner


class Node:
    def __init__(self):
        self.busy, self.freed, self.waits = False, trio.Event(), trio.Event()

    async def wait_idle(self):
        if self.busy:
            self.waits.set()
            await self.freed.wait()

    def work(self, share=1.0):
        return IdleRunner(lambda: not self.busy, self.wait_idle, share, burst_s=0)


async def test_work_stops_at_its_next_pause_for_a_request_and_then_goes_on(nursery):
    node, steps, done = Node(), [], trio.Event()

    def count(pause):
        for step in range(6):
            pause()
            steps.append(step)
            node.busy |= step == 2

    async def run():
        await node.work().do(count)
        done.set()

    nursery.start_soon(run)
    await node.waits.wait()
    assert steps == [0, 1, 2]
    node.busy = False
    node.freed.set()
    await done.wait()
    assert steps == list(range(6))


async def test_endless_work_does_not_hold_up_a_shutdown():
    def forever(pause):
        while True:
            pause()

    with trio.move_on_after(0.1) as scope:
        await Node().work().do(forever)
    assert scope.cancelled_caught


async def test_work_rests_in_proportion_to_the_cpu_that_it_used():
    def burn(_):
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            pass

    work = Node().work(share=0.0001)
    await work.do(burn)
    with trio.move_on_after(0.3) as scope:
        await work.do(burn)
    assert scope.cancelled_caught
