"""The node's place in its swarm. It outlasts reloads, so that a manifest costs no connection."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol

import trio

from gnusnode.base.constants import DrafterName
from gnusnode.base.home import Home
from gnusnode.base.tenants import Tenant, load_tenants, read_key
from gnusnode.fleet.manifest.rollout import Target
from gnusnode.fleet.service import FleetServices
from gnusnode.inference.vtg.graph import Graph
from gnusnode.node.config import Config
from gnusnode.node.inference import InferenceServices
from gnusnode.node.supervisor import Stop, keep_running, start_stoppable
from gnusnode.swarm.files.exchange import FileExchange
from gnusnode.swarm.protocol.identity import Identity, load_identity
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.swarm import Swarm
from gnusnode.teaching.feedback import FeedbackStore


class KeyFiles(NamedTuple):
    """The key files' contents, so that a reload can tell if one was replaced."""

    tenants: dict[str, Tenant]
    swarm: bytes | None
    identity: Identity


def read_keys(home: Home, config: Config) -> KeyFiles:
    path = config.swarm.key_file
    tenants = load_tenants(home, config.tenants, path)
    return KeyFiles(tenants, read_key(path) if path else None, load_identity(home))


class ServingNow(Protocol):
    """What a membership needs of the latest services."""

    config: Config
    graph: Graph
    feedback: FeedbackStore
    local: InferenceServices | None

    def profile(self) -> Profile: ...


class Membership:
    """The libp2p host, the file protocol and, in a swarm with a key, the fleet's services."""

    _services: ServingNow

    def __init__(
        self,
        home: Home,
        config: Config,
        keys: KeyFiles,
        target: Target,
        nursery: trio.Nursery,
        on_renewed: Callable[[], None],
    ) -> None:
        """Its tasks run in `nursery`, from the first `go_online` until `stop`."""
        self._keys, self._nursery = keys, nursery
        self.swarm = Swarm(
            home,
            config.swarm,
            keys.identity,
            keys.tenants,
            profile=lambda: self._services.profile(),
            seed=self._seed,
            device=lambda: self._services.config.node.device(),
            on_renewed=on_renewed,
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
                read_examples=lambda tenant: self._services.feedback.read(tenant),
                shares=lambda tenant: self._services.graph.shares(tenant),
            )
        self._protocols: tuple[str, ...] = ()  # that handshakes have listed
        self._stop: Stop | None = None

    def suits(self, config: Config, keys: KeyFiles) -> bool:
        mine = self.swarm.settings
        wanted = replace(config.swarm, quota_tokens=mine.quota_tokens)  # only routing reads it
        return not config.safe_mode and (wanted, keys) == (mine, self._keys)

    @contextmanager
    def serving(self, services: ServingNow) -> Iterator[None]:
        """The handlers that the services add in the block end with it."""
        self._services = services
        with self.swarm.network.temporary_handlers():
            yield

    async def go_online(self) -> None:
        """Call it once the services have added their handlers, which handshakes list."""
        protocols = self.swarm.network.protocols
        if self._stop is None:
            self._stop = await start_stoppable(self._nursery, self._run)
        elif protocols != self._protocols and self.swarm.transport:
            self.swarm.transport.host.hang_up_on_all("this node has new protocols")
        self._protocols = protocols

    async def stop(self) -> None:
        if self._stop:
            await self._stop()

    async def _run(self, task_status: trio.TaskStatus[None]) -> None:
        async with trio.open_nursery() as nursery:
            for run in (self.swarm.run, *(self.fleet.tasks if self.fleet else ())):
                await nursery.start(keep_running, run)
            task_status.started()

    def _seed(self, family: str, drafter: DrafterName, offset: float) -> None:
        if self._services.local:
            self._services.local.engine.calibration.seed(family, drafter, offset)
