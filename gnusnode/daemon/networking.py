"""Everything that talks to other nodes, connected to the local services."""

from collections.abc import Callable

import trio

from gnusnode.api.metrics import MetricSource
from gnusnode.chat.prompt.thinking import thought_marks
from gnusnode.chat.verification import VerifierRunner
from gnusnode.config import Config
from gnusnode.daemon.inference import InferenceServices
from gnusnode.daemon.membership import Membership
from gnusnode.daemon.supervisor import keep_running
from gnusnode.drafters.heads.adoption import PeerHeadEvaluator
from gnusnode.policy.learning.generations import CandidatePolicy, GenerationTracker
from gnusnode.policy.weights import Policy
from gnusnode.swarm.learning.head_exchange import HeadExchange
from gnusnode.swarm.learning.head_offers import NOTICES
from gnusnode.swarm.learning.policy_gossip import PolicyGossip
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.routing.router import Router
from gnusnode.swarm.sync.service import SyncService
from gnusnode.vtg.graph import Graph


class SwarmServices:
    """The protocols that use the graph or the model. A node with no model runs fewer of them."""

    def __init__(
        self,
        membership: Membership,
        config: Config,
        graph: Graph,
        local: InferenceServices | None,
        profile: Callable[[], Profile],
    ) -> None:
        self.heads: HeadExchange | None = None
        self.swarm, network = membership.swarm, membership.swarm.network
        if local is None:
            verifier_runner = VerifierRunner(config.verify)
            self.router = Router(None, network, config.swarm, profile, verifier_runner)
            self.sync = SyncService(network, graph, profile=profile)
            # It follows the candidate, so that members who meet only through it still agree.
            start = CandidatePolicy(Policy.of(config.policy.start))
            generations = GenerationTracker(
                start, network.identity.peer_id, config.policy.generation_s
            )
            self._tasks = [verifier_runner.run, PolicyGossip(network, generations).run]
            # It has no use for heads, but gossip passes only through nodes that subscribe.
            network.subscribe(NOTICES, lambda message: None)
            return
        engine, chat = local.engine, local.chat
        self.router = Router(
            chat,
            network,
            config.swarm,
            profile,
            chat.verifier_runner,
            chat.pin,
            model_thinks=thought_marks(engine.model.template.source) is not None,
        )
        self.sync = SyncService(
            network,
            graph,
            wait_idle=engine.wait_idle,
            profile=profile,
            policy_hash=lambda: local.policy.hash,
        )
        adoption = PeerHeadEvaluator(local.heads, local.recent_answers, engine.states)
        self.heads = HeadExchange(network, membership.files, local.heads, adoption, graph.shares)
        self._tasks = [self.heads.run, PolicyGossip(network, local.policy.generations).run]

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            for run in (self.router.run, self.sync.run, *self._tasks):
                await nursery.start(keep_running, run)
            task_status.started()

    def metric_sources(self) -> list[MetricSource]:
        meter, network = self.swarm.meter, self.swarm.network
        return [
            MetricSource("peers", "Members that this node knows.", lambda: len(network.members())),
            MetricSource(
                "last_sync_timestamp_seconds", "0 if never.", lambda: self.sync.last_pull or 0
            ),
            MetricSource("network_sent_bytes", "To peers.", lambda: meter.sent, counter=True),
            MetricSource(
                "network_received_bytes", "From peers.", lambda: meter.received, counter=True
            ),
        ]
