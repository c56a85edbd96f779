"""The services of one configuration, with their status, profile and commands."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import cast

import trio

from gnusnode import __version__
from gnusnode.base import failures
from gnusnode.base.constants import MB, VERIFIERS, Json
from gnusnode.base.errors import Unavailable
from gnusnode.base.home import Home
from gnusnode.base.wakeup import Wakeup
from gnusnode.fleet.manifest.document import Manifest
from gnusnode.fleet.status.faults import disk_faults, rollout_faults, speed_faults
from gnusnode.fleet.status.messages import MAX_FAULTS, Report, RolloutState, Tally, as_cause
from gnusnode.fleet.status.service import FleetStatus
from gnusnode.inference.api.activity import Activity
from gnusnode.inference.api.backend import Backend, Control
from gnusnode.inference.api.metrics import NodeStatus
from gnusnode.inference.api.model_details import ModelDetails
from gnusnode.inference.chat.job import Answer, Answerer, Delta, Job
from gnusnode.inference.chat.verification import VerifierRunner
from gnusnode.inference.drafters.heads.adoption import PeerHeadEvaluator
from gnusnode.inference.model.loading import Model
from gnusnode.inference.model.sampling import RecommendedSampling
from gnusnode.inference.policy.learning.generations import CandidatePolicy, GenerationTracker
from gnusnode.inference.policy.outcome import Outcome
from gnusnode.inference.policy.weights import Policy
from gnusnode.inference.vtg.graph import Graph
from gnusnode.node.admin.fleet import fleet_controls
from gnusnode.node.admin.heads import head_controls
from gnusnode.node.admin.policy import policy_controls
from gnusnode.node.admin.specialists import fleet_model_controls, specialist_controls
from gnusnode.node.admin.swarm import swarm_controls
from gnusnode.node.admin.tenant_data import TenantStore, feedback_controls, forget_controls
from gnusnode.node.admin.vtg import graph_controls
from gnusnode.node.config import Config
from gnusnode.node.inference import InferenceServices
from gnusnode.node.membership import Membership, read_keys
from gnusnode.node.supervisor import keep_running, start_stoppable
from gnusnode.swarm.learning.head_exchange import HeadExchange
from gnusnode.swarm.learning.head_offers import NOTICES
from gnusnode.swarm.learning.policy_gossip import PolicyGossip
from gnusnode.swarm.membership.models import is_outnumbered, other_models
from gnusnode.swarm.protocol.profile import DeviceInfo, Profile
from gnusnode.swarm.protocol.wire import printable
from gnusnode.swarm.routing.router import Router
from gnusnode.swarm.sync.service import SyncService
from gnusnode.teaching.feedback import FeedbackStore
from gnusnode.teaching.specialists.store import SpecialistStore


class Services:
    """The graph, the inference services if there is a model, and the swarm's protocols if any.

    Their tasks are of two kinds. Those that answer run to the end. The upkeep, which writes to the
    home and serves peers, ends at `retire`, so that the next services can take it over.
    """

    def __init__(
        self,
        home: Home,
        config: Config,
        model: Model | None,
        *,
        membership: Membership | None = None,
        activity: Activity | None = None,
        rollout_state: Callable[[], RolloutState] = RolloutState,
        waiting: Callable[[], str | None] = lambda: None,
    ) -> None:
        """It reads the home and may measure the model, so call it in a thread.

        `waiting` says why the node has no model yet.
        """
        self.home, self.config, self.model = home, config, model
        self.keys = read_keys(home, config)
        self.identity = self.keys.identity
        self.activity = activity or Activity()
        self.rollout_state, self.waiting = rollout_state, waiting
        self.feedback = FeedbackStore(home, config.tenants)
        fingerprint = model.fingerprint if model else None
        self.graph = Graph(home.path / "vtg", config.vtg, fingerprint, self.keys.tenants)
        self.local: InferenceServices | None = None
        try:
            if model:
                self.local = InferenceServices(
                    home,
                    config,
                    model,
                    self.graph,
                    self.identity.peer_id,
                    share_outcome=self._share_outcome,
                    ask_peer=self._ask_peer,
                )
        except BaseException:
            self.graph.close()
            raise
        # With no model it holds what `teach` makes for the fleet, and serves none of it.
        idle = SpecialistStore(home, config.specialists, None)
        self._store = self.local.specialists if self.local else idle
        self._membership = membership
        self._swarm = membership.swarm if membership else None
        self._router: Router | None = None
        self._sync: SyncService | None = None
        self._head_exchange: HeadExchange | None = None
        self.retired = False
        self._jobs = 0
        self._job_ended = Wakeup()

    # Tasks

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        try:
            async with trio.open_nursery() as nursery:
                if self.local:
                    await nursery.start(self.local.run)
                else:
                    await self._store.load_all(self.keys.tenants)
                self._stop_upkeep = await start_stoppable(nursery, partial(self._upkeep, nursery))
                task_status.started()
        finally:
            if not self.retired:  # after which the shard is the next services'
                self.graph.close()

    async def retire(self) -> None:
        """Save all, and write no more. Jobs are still answered, but teach the node nothing."""
        self.retired = True
        await self._stop_upkeep()

    async def _upkeep(self, answering: trio.Nursery, task_status: trio.TaskStatus[None]) -> None:
        membership = self._membership
        with membership.serving(self) if membership else nullcontext():
            async with trio.open_nursery() as nursery:
                await nursery.start(self.graph.run)
                await nursery.start(self.feedback.run)
                if self.local:
                    await nursery.start(self.local.upkeep)
                peer_id, specialists = self.identity.peer_id, self._specialists_at_work
                self._fleet = FleetStatus(
                    peer_id, self._swarm, self.report, specialists, self._manifest
                )
                if membership:
                    await self._serve_peers(membership, answering, nursery)
                task_status.started()

    async def _serve_peers(
        self, membership: Membership, answering: trio.Nursery, upkeep: trio.Nursery
    ) -> None:
        """Start the protocols that use the graph or the model. With no model there are fewer."""
        config, local, graph = self.config, self.local, self.graph
        network = membership.swarm.network
        if local:
            engine, chat = local.engine, local.chat
            self._router = Router(
                self, network, config.swarm, self.profile, chat.verifier_runner, chat.pin
            )
            self._sync = SyncService(
                network,
                graph,
                wait_idle=engine.wait_idle,
                profile=self.profile,
                policy_hash=lambda: local.policy.hash,
            )
            adoption = PeerHeadEvaluator(local.heads, local.recent_answers, engine.states)
            self._head_exchange = HeadExchange(
                network, membership.files, local.heads, adoption, graph.shares
            )
            generations = local.policy.generations
        else:
            verifier_runner = VerifierRunner(config.verify)
            await answering.start(keep_running, verifier_runner.run)
            self._router = Router(None, network, config.swarm, self.profile, verifier_runner)
            self._sync = SyncService(network, graph, profile=self.profile)
            # It has no use for heads, but gossip passes only through nodes that subscribe.
            network.subscribe(NOTICES, lambda message: None)
            # It follows the candidate, so that members who meet only through it still agree.
            start = CandidatePolicy(Policy.of(config.policy.start))
            generations = GenerationTracker(
                start, self.identity.peer_id, config.policy.generation_s
            )
        gossip = PolicyGossip(network, generations)
        await membership.go_online()
        await answering.start(keep_running, self._router.run)
        for protocol in self._sync, self._head_exchange, gossip:
            if protocol:
                await upkeep.start(keep_running, protocol.run)

    # Jobs

    @property
    def answerer(self) -> Answerer | None:
        return self._router or (self.local.chat if self.local else None)

    @asynccontextmanager
    async def answer(self, job: Job) -> AsyncIterator[AsyncIterator[Delta | Answer]]:
        """With this node's model, for the router. A peer's job thus counts as a client's does."""
        assert self.local
        with self.busy():
            async with self.local.chat.answer(job) as events:
                yield events

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._jobs += 1
        try:
            yield
        finally:
            self._jobs -= 1
            self._job_ended.set()

    async def becomes_idle(self, limit_s: float = math.inf) -> bool:
        with trio.move_on_after(limit_s):
            while self._jobs:
                await self._job_ended.wait()
        return not self._jobs

    def _share_outcome(self, outcome: Outcome) -> None:
        if self._swarm:
            self._swarm.observe(outcome)

    def _ask_peer(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Delta | Answer]]:
        if self._router is None:
            raise Unavailable("This node has no peers to ask.")
        return self._router.answer_elsewhere(job)

    # What the node says of itself

    @property
    def stalled(self) -> bool:
        """Whether only a restart can make the model answer again."""
        return self._breakdown() is not None

    def trouble(self) -> str | None:
        return self._breakdown() or self.waiting()

    def _breakdown(self) -> str | None:
        if self.model and self.model.runtime.file.overwritten:
            return "The model's file was overwritten. Restart the node."
        return "Decoding has stalled." if self.local and self.local.engine.stalled else None

    def faults(self) -> Iterator[str]:
        yield from filter(None, [self.trouble(), self.activity.metrics_fault])
        yield from rollout_faults(self.rollout_state())
        yield from self._swarm.faults() if self._swarm else ()
        yield from disk_faults(self.home.path)
        if fault := self.graph.stats().fault:
            yield f"The graph is not saved: {fault}."
        if self._swarm and self._swarm.transport:
            yield from self._swarm.transport.faults()
        yield from speed_faults(self.activity.slowdown)
        members, profile = self._swarm.network.members() if self._swarm else [], self.profile()
        if is_outnumbered(profile, members):
            yield from filter(None, [other_models(profile, members)])
        if self.local and self.local.specialists.refused:
            yield "A specialist is not served. The device's log says why."
        yield from failures.describe()

    def report(self) -> Report:
        """What this device tells its fleet."""
        status, activity = self.status(), self.activity
        before = activity.answers_before
        return Report(
            DeviceInfo(status["version"], status["name"], status["labels"]),
            printable(status["profile"]["model"]),
            rollout=self.rollout_state(),
            uptime_s=activity.uptime_s,
            requests=activity.requests,
            errors=activity.errors,
            latency_ms=activity.latency_ms,
            mean_confidence=activity.mean_confidence,
            faults=tuple(map(as_cause, status["faults"]))[:MAX_FAULTS],
            answers=Tally(**activity.answers),
            answers_before=Tally(**before) if before else None,
        )

    def _manifest(self) -> Manifest | None:
        fleet = self._membership and self._membership.fleet
        return fleet.manifests.ledger.current if fleet else None

    def backend(
        self, answerer: Answerer, settled: Callable[[], Awaitable[None]], control: Control
    ) -> Backend:
        """What the HTTP server serves. `answerer` passes its jobs on to `self.answerer`."""
        model, local = self.model, self.local
        return Backend(
            answerer if self.answerer else None,
            model=model.name if model else "none",
            defaults=self.config.model,
            status=self.status,
            trouble=self.trouble,
            fleet=self._fleet.gather,
            control=control,
            settled=settled,
            recommended=model.sampling if model else RecommendedSampling(),
            specialists=self._specialists,
            assign=local.chat.assign if local else lambda job: job,
            feedback=self.feedback,
            details=ModelDetails.of(model) if model else ModelDetails(),
        )

    def profile(self) -> Profile:
        config = self.config
        if not self.local:
            return Profile(hot_vtg_budget_mb=int(config.vtg.budget_mb))
        engine, model = self.local.engine, self.local.engine.model
        return Profile(
            supports_micro_speculation=model.runtime.can_rewind and not config.safe_mode,
            active_model_budget_mb=config.model.budget_mb or -(-model.size_bytes // MB),
            hot_vtg_budget_mb=int(config.vtg.budget_mb),
            drafter_backends=self.local.drafters,
            max_spec_depth=config.policy.max_depth,
            max_branch_factor=config.policy.max_branches,
            verification_modes=("target_model", *VERIFIERS),
            model=model.name[-64:],
            fingerprint=model.fingerprint.hex(),
            kernels=model.runtime.kernels,
            context=model.runtime.context,
            roles=self.local.chat.roles,
            device_class=self.local.policy.device_class,
            serves_others=config.swarm.serve_others,
            slots=config.engine.slots,
            load=engine.running + engine.queued,
        )

    def status(self) -> NodeStatus:
        device = self.config.node.device()
        status = NodeStatus(
            version=__version__,
            peer_id=self.identity.peer_id,
            name=device.name,
            labels=device.labels,
            faults=list(self.faults()),
            safe_mode=self.config.safe_mode,
            profile=asdict(self.profile()),
            vtg=asdict(self.graph.stats()),
            addresses=[],
            peers=[],
            events={"sent": 0, "received": 0},
            last_sync=self._sync.last_pull if self._sync else None,
            exact=None,
            model=None,
            engine=None,
            policy=None,
            specialists=self._specialists_at_work(),
        )
        if self.local:
            status |= self.local.status()
        if self._swarm:
            status |= cast(NodeStatus, self._swarm.status())
        return status

    def _specialists(self) -> list[Json]:
        return self.local.specialists.describe() if self.local else []

    def _specialists_at_work(self) -> list[Json]:
        return self.activity.with_answers(self._specialists())

    def controls(self, *more_stores: TenantStore) -> Control:
        local = self.local
        fleet = self._membership and self._membership.fleet
        stores = [
            *([fleet.files.forget] if fleet else []),
            local.forget if local else self._store.forget,
            *more_stores,
        ]
        controls = dict(graph_controls(self.graph))
        controls |= forget_controls(self.home, self.graph, self.feedback, stores)
        controls |= feedback_controls(self.feedback)
        if self._swarm:
            controls |= swarm_controls(self._swarm, self.model)
        if fleet:
            controls |= fleet_controls(fleet, self._fleet)
        published = fleet.highest_version if fleet else None
        controls |= specialist_controls(self._store, self.model, self.keys.tenants, published)
        if not local:
            controls |= fleet_model_controls(self.config.model, self._membership)
        else:
            controls |= policy_controls(local.policy)
            controls |= head_controls(
                local.heads, local.recent_answers, self._head_exchange, self.keys.tenants
            )
        return controls
