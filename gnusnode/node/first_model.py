"""How a new device that joins a swarm gets a model, if it names none.

It joins first, with no model, to hear of the manifest's and of the one that most members run. It is
unhealthy until it has one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import structlog
import trio

from gnusnode.base.errors import GnusError
from gnusnode.base.limits import Backoff
from gnusnode.fleet.manifest.rollout import Rollout
from gnusnode.inference.model.default import choose_model, record_model
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.progress import Bars
from gnusnode.inference.model.settings import AUTO, NO_MODEL
from gnusnode.node.config import Sources
from gnusnode.swarm.membership.models import usual_model
from gnusnode.swarm.protocol.network import Member

log = structlog.get_logger()

POLL_S = 0.2
JOIN_S = 10.0  # then it serves alone, and chooses again when it meets a member
SETTLE_S = 1.5  # after it has met one, for the manifest and the others' profiles to come
SPECIALISTS_S = 30.0  # the longest that a node with a model stays unhealthy for them
FIRST_RETRY_S, LAST_RETRY_S = 5.0, 600.0


class NewNode(Protocol):
    sources: Sources
    bars: Bars
    waiting: str | None

    @property
    def rollout(self) -> Rollout | None: ...

    def members(self) -> Sequence[Member]: ...

    async def change(self, edit: Callable[[Sources], Sources]) -> None: ...


async def find_first_model(node: NewNode) -> None:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_choose, node)
        await _until(lambda: node.sources.config.model.name != NO_MODEL or _named(node))
        await _until(lambda: not _rolling_out(node), SPECIALISTS_S)
        node.waiting = None


async def _choose(node: NewNode) -> None:
    wait_s, retries = JOIN_S, Backoff(FIRST_RETRY_S, LAST_RETRY_S)
    while True:
        await _until(lambda: node.members() or _named(node), wait_s)
        met = bool(node.members())
        if met:
            await trio.sleep(SETTLE_S)
        await _until(lambda: _named(node) or not _manifest_has_model(node))
        try:
            name = None if _named(node) else await _pull(node)
            await node.change(partial(replace, first_model=name))
        except GnusError as error:
            log.warning("no model yet", cause=str(error))
            if node.sources.first_model == NO_MODEL and node.waiting:
                node.waiting = f"This node has no model. `fleet model` gives it one. {error}"
            await _until(lambda: _named(node), retries.next_s())
            continue
        if name is None:
            return
        if node.rollout:
            node.rollout.wake()
        if met or node.sources.config.model.default:
            record_model(node.sources.home, name)
            return
        wait_s = math.inf


async def _pull(node: NewNode) -> str:
    settings, usual = replace(node.sources.config.model, name=AUTO), usual_model(node.members())

    def pull() -> str:
        name = choose_model(settings, node.sources.home, usual).name
        with node.bars() as progress:
            cache.resolve(name, progress)
        return name

    # A pull can take minutes, and resumes next time, so a stop need not wait for it.
    return await trio.to_thread.run_sync(pull, abandon_on_cancel=True)


def _named(node: NewNode) -> bool:
    """Whether the manifest has named a model, or the device's own settings have."""
    return not node.sources.runs_first_model


def _manifest_has_model(node: NewNode) -> bool:
    plan = node.rollout and node.rollout.plan()
    return bool(plan and plan.model)


def _rolling_out(node: NewNode) -> bool:
    return node.rollout is not None and node.rollout.state().state in ("fetching", "trying")


async def _until(condition: Callable[[], object], limit_s: float = math.inf) -> None:
    with trio.move_on_after(limit_s):
        while not condition():  # noqa: ASYNC110 - each condition has several causes
            await trio.sleep(POLL_S)
