"""The node's place in its swarm. It outlasts reloads, so that a manifest costs no connection."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import trio

from gnusnode.config import Config
from gnusnode.constants import Json
from gnusnode.daemon.supervisor import keep_running
from gnusnode.fleet.manifest.rollout import Target
from gnusnode.fleet.service import FleetServices
from gnusnode.fleet.settings import NodeSettings
from gnusnode.home import Home
from gnusnode.swarm.files.exchange import FileExchange
from gnusnode.swarm.learning.outcome_events import Seed
from gnusnode.swarm.protocol.identity import Identity, load_identity
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.swarm import Swarm
from gnusnode.tenants import Tenant, load_tenants, read_key


class KeyFiles(NamedTuple):
    """The key files' contents, so that a reload can tell if one was replaced."""

    tenants: dict[str, Tenant]
    swarm: bytes | None
    identity: Identity


def read_keys(home: Home, config: Config) -> KeyFiles:
    path = config.swarm.key_file
    tenants = load_tenants(home, config.tenants, path)
    return KeyFiles(tenants, read_key(path) if path else None, load_identity(home))


@dataclass(frozen=True)
class LocalNode:
    """What a membership needs of the services that run now."""

    profile: Callable[[], Profile]
    settings: NodeSettings
    read_examples: Callable[[str], Awaitable[list[Json]]]
    shares: Callable[[str], bool]
    seed: Seed = lambda family, drafter, offset: None


class Membership:
    """The libp2p host, the file protocol and, in a swarm with a key, the fleet's services."""

    def __init__(
        self, home: Home, config: Config, keys: KeyFiles, target: Target, nursery: trio.Nursery
    ) -> None:
        """Its tasks run in `nursery`, from the first `go_online` until `stop`."""
        self._keys, self._nursery = keys, nursery
        self._local: LocalNode
        self.swarm = Swarm(
            home,
            config.swarm,
            keys.identity,
            keys.tenants,
            lambda: self._local.profile(),
            lambda *event: self._local.seed(*event),
            lambda: self._local.settings.device(),
        )
        self.files = FileExchange(self.swarm.network)
        self.fleet: FleetServices | None = None
        if keys.swarm:
            self.fleet = FleetServices(
                home,
                self.swarm,
                keys.swarm,
                self.files,
                target,
                lambda tenant: self._local.read_examples(tenant),
            )
        self._protocols: tuple[str, ...] | None = None  # that handshakes have listed
        self._scope, self._stopped = trio.CancelScope(), trio.Event()

    def suits(self, config: Config, keys: KeyFiles) -> bool:
        mine = self.swarm.settings
        wanted = replace(config.swarm, quota_tokens=mine.quota_tokens)  # only routing reads it
        return not config.safe_mode and (wanted, keys) == (mine, self._keys)

    @contextmanager
    def serving(self, local: LocalNode) -> Iterator[None]:
        """The handlers that the services add in the block end with it."""
        self._local = local
        if self.fleet:
            self.fleet.files.shares = local.shares
        try:
            with self.swarm.network.temporary_handlers():
                yield
        finally:
            last = local.profile()
            self._local = replace(local, profile=lambda: last)

    async def go_online(self) -> None:
        """Call it once the services have added their handlers, which handshakes list."""
        listed, protocols = self._protocols, self.swarm.network.protocols
        if listed is None:
            await self._nursery.start(self._run)
        elif listed != protocols and self.swarm.transport:
            self.swarm.transport.host.hang_up_on_all("this node has new protocols")
        self._protocols = protocols

    async def stop(self) -> None:
        self._scope.cancel()
        if self._protocols is not None:
            await self._stopped.wait()

    async def _run(self, task_status: trio.TaskStatus[None]) -> None:
        with self._scope:
            async with trio.open_nursery() as nursery:
                for run in (self.swarm.run, *(self.fleet.tasks if self.fleet else ())):
                    await nursery.start(keep_running, run)
                task_status.started()
        self._stopped.set()
