"""Routers on real libp2p hosts. They share one engine, as the test model is loaded once."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

import trio

from gnusnode.base.constants import DRAFTERS, ROLES, VERIFIERS
from gnusnode.inference.chat.service import ChatService
from gnusnode.inference.verifiers.settings import VerifySettings
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.routing.router import Router
from gnusnode.swarm.settings import SwarmSettings
from tests.support.chat import TENANTS
from tests.support.engines import running_engine
from tests.support.hosts import hosts_in, neighbours, peer_id, until

PROFILE = Profile(
    drafter_backends=DRAFTERS,
    verification_modes=("target_model", *VERIFIERS),
    fingerprint="135m",
    kernels="ours",
    context=2048,
    roles=ROLES,
    serves_others=True,
    slots=8,
)


@dataclass
class Tapped:
    """A chat service whose jobs a test can see, and whose events it can delay or alter."""

    chat: ChatService
    tap: object = None
    jobs: list = field(default_factory=list)
    running: int = 0

    @asynccontextmanager
    async def answer(self, job):
        self.jobs.append(job)
        self.running += 1
        try:
            async with self.chat.answer(job) as events:
                yield Tap(events, self.tap) if self.tap else events
        finally:
            self.running -= 1


@dataclass
class Tap:
    events: object
    tap: object
    count: int = 0

    def __aiter__(self):
        return self

    async def __anext__(self):
        self.count += 1
        return await self.tap(self.count, await anext(self.events))


def hang_after(deltas):
    async def tap(count, event):
        if count > deltas:
            await trio.sleep_forever()
        return event

    return tap


@dataclass
class Node:
    swarm: object
    router: Router
    local: Tapped

    @property
    def id(self):
        return peer_id(self.swarm)

    def answer(self, job):
        return self.router.answer(job)


@dataclass
class Fleet:
    engine: object
    hosts: object
    nodes: list = field(default_factory=list)

    async def add(
        self,
        *,
        model=True,
        tap=None,
        tenants=TENANTS,
        verify=None,
        profile=None,
        specialists=None,
        **given,
    ):
        """A node that routes to the swarm and serves it, once it knows all the others."""
        own = replace(PROFILE, **profile or {}) if model else Profile()
        others = [node.swarm for node in self.nodes]
        swarm = self.hosts.build(
            f"node{len(others)}", *others, tenants=tenants, profile=lambda: own
        )
        chat = ChatService(
            self.engine,
            tenants,
            VerifySettings(**verify or {}),
            peer_id(swarm),
            specialists=specialists,
            judge_peer=lambda job: router.answer_elsewhere(job),
        )
        settings = SwarmSettings(**{"route": "swarm", "serve_others": True} | given)
        local = Tapped(chat, tap)
        router = Router(
            local if model else None,
            swarm.network,
            settings,
            lambda: own,
            chat.verifier_runner,
            chat.pin,
        )
        await self.hosts.run(swarm)
        for run in chat.run, router.run:
            await self.hosts.nursery.start(run)
        self.nodes.append(Node(swarm, router, local))
        await until(lambda: all(len(neighbours(node.swarm)) == len(others) for node in self.nodes))
        return self.nodes[-1]

    async def kill(self, node):
        self.nodes.remove(node)
        await self.hosts.stop(node.swarm)


@asynccontextmanager
async def fleet_of(model, folder):
    async with running_engine(model) as engine, hosts_in(folder) as hosts:
        yield Fleet(engine, hosts)
