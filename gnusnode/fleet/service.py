"""All that a node does for its operator's signed orders."""

from collections.abc import Awaitable, Callable

import trio

from gnusnode.base.home import Home
from gnusnode.fleet.examples import ExampleExchange
from gnusnode.fleet.manifest.applied import swarm_mark
from gnusnode.fleet.manifest.document import Authority, specialist_key
from gnusnode.fleet.manifest.exchange import ManifestExchange
from gnusnode.fleet.manifest.files import FleetFiles
from gnusnode.fleet.manifest.rollout import Rollout, Target
from gnusnode.fleet.status.faults import disk_faults
from gnusnode.inference.api.backend import Readable
from gnusnode.swarm.files.exchange import FileExchange
from gnusnode.swarm.swarm import Swarm

SAVE_AGAIN_S = 2.0


class FleetServices:
    """The manifest, its files and its rollout, and the gathering of examples."""

    def __init__(
        self,
        home: Home,
        swarm: Swarm,
        swarm_key: bytes,
        exchange: FileExchange,
        target: Target,
        read_examples: Callable[[str], Awaitable[Readable]],
        shares: Callable[[str], bool],
    ) -> None:
        self.swarm, self.network, settings = swarm, swarm.network, swarm.settings
        self._home = home
        self.authority = Authority(settings.name, swarm.revocations.operators)
        self.manifests = ManifestExchange(
            home, self.network, self.authority, on_change=self._on_change
        )
        ledger = self.manifests.ledger
        carries = bool(settings.listen) and settings.monthly_cap_mb is None
        self.files = FleetFiles(
            home,
            ledger,
            exchange,
            self.network.keys,
            carries=carries,
            is_hub=lambda: settings.relay or target.model is None or not swarm.seeks_others,
            budget_mb=settings.keep_mb,
            shares=shares,
        )
        self.network.on_join(lambda member: self.files.keep())
        mark = swarm_mark(settings.name, swarm_key)
        self.rollout: Rollout = Rollout(home, mark, swarm, ledger, self.files, target)
        self.examples = ExampleExchange(self.network, self.authority, read_examples)
        self.tasks = self.manifests.run, self.files.run, self.rollout.run, self._resave

    def highest_version(self, tenant: str, name: str) -> int:
        """Of a specialist, in the history. A home that was restored knows only of earlier ones."""
        manifest, keys = self.manifests.ledger.current, self.network.keys
        if manifest is None or tenant not in keys.tenants:
            return 0
        versions = manifest.versions(specialist_key(keys.tag(tenant), name))
        return max((each.version for each in versions), default=0)

    async def _resave(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """A manifest or a revocation that the disk refused is written as soon as there is room."""
        task_status.started()
        while True:
            await trio.sleep(SAVE_AGAIN_S)
            if not any(disk_faults(self._home.path)):
                self.manifests.save()
                self.swarm.revocations.save()

    def _on_change(self) -> None:
        self.rollout.wake()
        self.files.keep()
