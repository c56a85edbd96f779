"""Real libp2p hosts on loopback, several in one process."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import trio

from gnusnode.base.home import Home
from gnusnode.base.tenants import Tenant, load_tenants
from gnusnode.swarm.protocol.address import Address
from gnusnode.swarm.protocol.identity import load_identity
from gnusnode.swarm.protocol.profile import DeviceInfo, Profile
from gnusnode.swarm.settings import SwarmSettings
from gnusnode.swarm.swarm import Swarm

KEY = bytes(range(32))
LOOPBACK = "/ip4/127.0.0.1/tcp/0"


async def until(condition: Callable[[], object], timeout_s: float = 30) -> None:
    with trio.fail_after(timeout_s):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.02)


def peer_id(swarm: Swarm) -> str:
    return swarm.network.identity.peer_id


def neighbours(swarm: Swarm) -> set[str]:
    return {member.peer_id for member in swarm.network.members() if member.connected}


def gossips(swarm: Swarm) -> bool:
    """Whether every topic that a neighbour also wants has a mesh to send to."""
    gossip, router = swarm.transport.gossip, swarm.transport.router
    wanted = [topic for topic in router.mesh if gossip.peer_topics.get(topic)]
    return bool(wanted) and all(router.mesh[topic] for topic in wanted)


async def throttled(address: str, kbit_s: float, task_status: trio.TaskStatus[str]) -> None:
    """A slow link to a node on loopback. It starts with the address to dial instead."""
    far, busy_until = Address.parse(address), {"up": 0.0, "down": 0.0}

    async def carry(source, sink, way, scope):
        with suppress(trio.BrokenResourceError):
            while data := await source.receive_some(1400):
                # A late wakeup is made up for, as a real link has none.
                began = max(busy_until[way], trio.current_time() - 0.02)
                busy_until[way] = began + len(data) * 8 / 1000 / kbit_s
                await trio.sleep_until(busy_until[way])
                await sink.send_all(data)
        scope.cancel()

    async def connect(near):
        with suppress(OSError):
            node = await trio.open_tcp_stream(far.host, far.port)
            async with node, trio.open_nursery() as nursery:
                nursery.start_soon(carry, near, node, "up", nursery.cancel_scope)
                nursery.start_soon(carry, node, near, "down", nursery.cancel_scope)

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    task_status.started(str(replace(far, port=listeners[0].socket.getsockname()[1])))
    await trio.serve_listeners(connect, listeners)


@dataclass
class Hosts:
    folder: Path
    nursery: trio.Nursery
    lives: dict[Swarm, tuple[trio.CancelScope, trio.Event]]

    def build(
        self,
        name: str,
        *bootstrap: Swarm,
        key: bytes | None = KEY,
        tenants: Mapping[str, Tenant] | None = None,
        profile: Callable[[], Profile] = Profile,
        seed: Any = lambda *_: None,
        settings: Mapping[str, Any] | None = None,
        device: Callable[[], DeviceInfo] = DeviceInfo,
    ) -> Swarm:
        """The same name gives the same home, and so the same node again."""
        home = Home(self.folder / name)
        home.path.mkdir(parents=True, exist_ok=True)
        key_file = home.path / "swarm.key" if key else None
        if key_file:
            key_file.write_text(key.hex())
        usual = SwarmSettings(
            key_file=key_file,
            listen=(LOOPBACK,),
            bootstrap=tuple(each.addresses[0] for each in bootstrap),
        )
        tenants = load_tenants(home, {}, key_file) if tenants is None else tenants
        chosen = replace(usual, **settings or {})
        return Swarm(home, chosen, load_identity(home), tenants, profile, seed, device)

    async def run(self, swarm: Swarm) -> Swarm:
        scope, stopped = self.lives[swarm] = trio.CancelScope(), trio.Event()

        async def live(task_status: trio.TaskStatus[None]) -> None:
            with scope:
                await swarm.run(task_status)
            stopped.set()

        await self.nursery.start(live)
        return swarm

    async def start(self, name: str, *bootstrap: Swarm, **options: Any) -> Swarm:
        return await self.run(self.build(name, *bootstrap, **options))

    async def stop(self, swarm: Swarm) -> None:
        """As a kill does: its sockets close with no goodbye."""
        scope, stopped = self.lives.pop(swarm)
        scope.cancel()
        await stopped.wait()


@asynccontextmanager
async def hosts_in(folder: Path) -> AsyncIterator[Hosts]:
    async with trio.open_nursery() as nursery:
        yield Hosts(folder, nursery, {})
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def swarm_of(
    folder: Path,
    count: int,
    tenants: Callable[[int], Mapping[str, Tenant]] | None = None,
    profile: Callable[[int], Profile] = lambda index: Profile(),
    prepare: Callable[[int, Swarm], object] = lambda index, swarm: None,
) -> AsyncIterator[list[Swarm]]:
    """Members that are all connected and ready to gossip. `prepare` runs before each starts."""
    async with hosts_in(folder) as hosts:
        swarms: list[Swarm] = []
        for index in range(count):
            swarm = hosts.build(
                f"host{index}",
                *swarms,
                tenants=tenants(index) if tenants else None,
                profile=lambda index=index: profile(index),
            )
            prepare(index, swarm)
            swarms.append(await hosts.run(swarm))
        if count > 1:
            await until(lambda: all(len(neighbours(s)) == count - 1 and gossips(s) for s in swarms))
        yield swarms
