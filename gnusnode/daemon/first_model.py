"""Which model a new device runs, if it joins a swarm and names none.

It is the manifest's; else `model.default`; else the one that most members run; else the default.
The node joins first, with no model, and is unhealthy until it has one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import structlog
import trio

from gnusnode.daemon.reloader import NO_MODEL, Reloader
from gnusnode.errors import GnusError
from gnusnode.limits import Backoff
from gnusnode.model.default import record_model, with_chosen_model
from gnusnode.model.files import cache
from gnusnode.model.settings import AUTO
from gnusnode.swarm.membership.models import usual_model
from gnusnode.swarm.protocol.network import Member

log = structlog.get_logger()

POLL_S = 0.2
JOIN_S = 10.0  # then it serves alone, and chooses again when it meets a member
SETTLE_S = 1.5  # after it has met one, for the manifest and the others' profiles to come
SPECIALISTS_S = 30.0  # the longest that a node with a model stays unhealthy for them
FIRST_RETRY_S, LAST_RETRY_S = 5.0, 600.0


async def find_first_model(reloader: Reloader) -> None:
    if reloader.sources.first_model is None:
        return
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_choose, reloader)
        await _until(lambda: reloader.model or not reloader.sources.first_model)
        await _until(lambda: not _rolling_out(reloader), SPECIALISTS_S)
        reloader.waiting = None


async def _choose(reloader: Reloader) -> None:
    wait_s, retries = JOIN_S, Backoff(FIRST_RETRY_S, LAST_RETRY_S)
    while True:
        await _until(lambda: _members(reloader) or _chosen_otherwise(reloader), wait_s)
        if met := bool(_members(reloader)):
            await trio.sleep(SETTLE_S)
        await _until(lambda: _chosen_otherwise(reloader) or not _manifest_has_model(reloader))
        try:
            if _chosen_otherwise(reloader):
                await reloader.change(lambda sources: replace(sources, first_model=None))
                return
            # A pull can take minutes, and resumes next time, so a stop need not wait for it.
            name = await trio.to_thread.run_sync(
                _pull, reloader, usual_model(_members(reloader)), abandon_on_cancel=True
            )
            await reloader.change(lambda sources: replace(sources, first_model=name))  # noqa: B023
        except GnusError as error:
            log.warning("no model yet", cause=str(error))
            if reloader.sources.first_model == NO_MODEL and reloader.waiting:
                reloader.waiting = f"This node has no model. `fleet model` gives it one. {error}"
            await _until(lambda: _chosen_otherwise(reloader), retries.next_s())
            continue
        if reloader.rollout:
            reloader.rollout.wake()
        if met or reloader.sources.config.model.default:
            record_model(reloader.sources.home, name)
            return
        wait_s = math.inf


def _pull(reloader: Reloader, usual: str | None) -> str:
    settings = replace(reloader.sources.config.model, name=AUTO)
    name = with_chosen_model(settings, reloader.sources.home, usual).name
    with reloader.bars() as progress:
        cache.resolve(name, progress)
    return name


def _members(reloader: Reloader) -> Sequence[Member]:
    return reloader.membership.swarm.network.members() if reloader.membership else ()


def _chosen_otherwise(reloader: Reloader) -> bool:
    """By the manifest, or by a change to the device's own settings."""
    return not reloader.sources.runs_first_model


def _manifest_has_model(reloader: Reloader) -> bool:
    plan = reloader.rollout and reloader.rollout.plan()
    return bool(plan and plan.model)


def _rolling_out(reloader: Reloader) -> bool:
    return reloader.rollout is not None and reloader.rollout.state().state in ("fetching", "trying")


async def _until(condition: Callable[[], object], limit_s: float = math.inf) -> None:
    with trio.move_on_after(limit_s):
        while not condition():  # noqa: ASYNC110 - each condition has several causes
            await trio.sleep(POLL_S)
