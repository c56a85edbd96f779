"""The services of one configuration, with their status, profile, commands and metrics."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, nullcontext
from dataclasses import asdict, replace

import trio

from gnusnode import __version__, failures
from gnusnode.admin.fleet import fleet_controls
from gnusnode.admin.heads import head_controls
from gnusnode.admin.policy import policy_controls
from gnusnode.admin.specialists import specialist_controls
from gnusnode.admin.swarm import swarm_controls
from gnusnode.admin.tenant_data import TenantStore, feedback_controls, forget_controls
from gnusnode.admin.vtg import graph_controls
from gnusnode.api.activity import Activity
from gnusnode.api.backend import Backend, Control
from gnusnode.api.metrics import MetricSource
from gnusnode.api.model_details import ModelDetails
from gnusnode.chat.job import Answer, Answerer, Delta, Job
from gnusnode.config import Config
from gnusnode.constants import MB, VERIFIERS, Json
from gnusnode.daemon.inference import InferenceServices
from gnusnode.daemon.membership import LocalNode, Membership, read_keys
from gnusnode.daemon.networking import SwarmServices
from gnusnode.errors import Unavailable
from gnusnode.feedback.store import FeedbackStore
from gnusnode.fleet.rollout_state import RolloutState, as_cause
from gnusnode.fleet.status.faults import disk_faults, rollout_faults, speed_faults
from gnusnode.fleet.status.messages import MAX_FAULTS, Report
from gnusnode.fleet.status.service import FleetStatus
from gnusnode.home import Home
from gnusnode.model.loading import Model
from gnusnode.model.sampling import RecommendedSampling
from gnusnode.policy.outcome import Outcome
from gnusnode.swarm.membership.models import is_outnumbered, other_models
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import printable
from gnusnode.vtg.graph import Graph


class Services:
    """The graph, the inference services if there is a model, and the swarm's if there is one."""

    def __init__(
        self, home: Home, config: Config, model: Model | None, activity: Activity | None = None
    ) -> None:
        """It reads the home and may measure the model, so call it in a thread."""
        self.home, self.config, self.model = home, config, model
        self.keys = read_keys(home, config)
        self.identity = self.keys.identity
        self.activity = activity or Activity()
        self.rollout_state: Callable[[], RolloutState] = RolloutState
        self.waiting: Callable[[], str | None] = lambda: None  # why it has no model yet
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
        self.peers: SwarmServices | None = None
        self._membership: Membership | None = None

    @asynccontextmanager
    async def running(self, membership: Membership | None = None) -> AsyncIterator[None]:
        with closing(self.graph):
            async with trio.open_nursery() as nursery:
                await nursery.start(self.graph.run)
                await nursery.start(self.feedback.run)
                if self.local:
                    await nursery.start(self.local.run)
                with membership.serving(self._as_member()) if membership else nullcontext():
                    await self._connect(membership, nursery)
                    yield
                nursery.cancel_scope.cancel()

    async def _connect(self, membership: Membership | None, nursery: trio.Nursery) -> None:
        self._membership = membership
        specialists = self.local.specialists.describe if self.local else list
        swarm = membership.swarm if membership else None
        self._fleet = FleetStatus(self.identity.peer_id, swarm, self.report, specialists)
        if membership:
            self.peers = SwarmServices(
                membership, self.config, self.graph, self.local, self.profile
            )
            await membership.go_online()
            await nursery.start(self.peers.run)

    def _as_member(self) -> LocalNode:
        member = LocalNode(self.profile, self.config.node, self.feedback.read, self.graph.shares)
        return replace(member, seed=self.local.engine.calibration.seed) if self.local else member

    def _share_outcome(self, outcome: Outcome) -> None:
        if self.peers:
            self.peers.swarm.observe(outcome)

    def _ask_peer(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Delta | Answer]]:
        if self.peers is None:
            raise Unavailable("This node has no peers to ask.")
        return self.peers.router.answer_elsewhere(job)

    @property
    def answerer(self) -> Answerer | None:
        return self.peers.router if self.peers else self.local.chat if self.local else None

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
        yield from filter(None, [self.trouble()])
        yield from rollout_faults(self.rollout_state())
        yield from disk_faults(self.home.path)
        if fault := self.graph.stats().fault:
            yield f"The graph is not saved: {fault}."
        yield from speed_faults(self.activity.slowdown)
        members, profile = self.peers.swarm.network.members() if self.peers else [], self.profile()
        if is_outnumbered(profile, members):
            yield from filter(None, [other_models(profile, members)])
        if self.local and self.local.specialists.refused:
            yield "A specialist is not served. The device's log says why."
        yield from failures.describe()

    def report(self) -> Report:
        """What this device tells its fleet."""
        activity = self.activity
        return Report(
            self.config.node.device(),
            printable(self.profile().model),
            rollout=self.rollout_state(),
            uptime_s=activity.uptime_s,
            requests=activity.requests,
            errors=activity.errors,
            latency_ms=activity.latency_ms,
            mean_confidence=activity.mean_confidence,
            faults=tuple(map(as_cause, self.faults()))[:MAX_FAULTS],
        )

    def backend(self, answerer: Answerer, server_store: TenantStore) -> Backend:
        """What the HTTP server serves. `answerer` passes its jobs on to `self.answerer`."""
        model, local = self.model, self.local
        return Backend(
            answerer if self.answerer else None,
            model=model.name if model else "none",
            defaults=self.config.model,
            status=self.status,
            trouble=self.trouble,
            fleet=self._fleet.gather,
            control=self.controls(server_store),
            kernels=model.runtime.kernels if model else "none",
            metric_sources=self.metric_sources(),
            recommended=model.sampling if model else RecommendedSampling(),
            specialists=local.specialists.describe if local else list,
            has_specialist=local.chat.has_specialist if local else lambda _: False,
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

    def status(self) -> Json:
        device = self.config.node.device()
        status: Json = {
            "version": __version__,
            "peer_id": self.identity.peer_id,
            "name": device.name,
            "labels": device.labels,
            "faults": list(self.faults()),
            "safe_mode": self.config.safe_mode,
            "profile": asdict(self.profile()),
            "vtg": asdict(self.graph.stats()),
            "addresses": [],
            "peers": [],
            "events": {"sent": 0, "received": 0},
            "exact": None,
            "model": None,
            "engine": None,
            "policy": None,
            "specialists": [],
        }
        if self.local:
            status |= self.local.status()
        return status | self.peers.swarm.status() if self.peers else status

    def controls(self, *more_stores: TenantStore) -> Control:
        local, peers = self.local, self.peers
        fleet = self._membership and self._membership.fleet
        stores = [
            *([fleet.files.forget] if fleet else []),
            *([local.forget] if local else []),
            *more_stores,
        ]
        controls = dict(graph_controls(self.graph))
        controls |= forget_controls(self.home, self.graph, self.feedback, stores)
        controls |= feedback_controls(self.feedback)
        if peers:
            controls |= swarm_controls(peers.swarm, self.model)
        if fleet:
            controls |= fleet_controls(fleet, self._fleet, self.profile)
        if local:
            controls |= policy_controls(local.policy)
            controls |= specialist_controls(
                local.specialists, local.engine.model, self.keys.tenants
            )
            controls |= head_controls(
                local.heads, local.recent_answers, peers.heads if peers else None, self.keys.tenants
            )
        return controls

    def metric_sources(self) -> list[MetricSource]:
        stats = self.graph.stats
        sources = [
            MetricSource("vtg_edges", "Edges in use.", lambda: stats().edges),
            MetricSource("vtg_bytes", "The shard's size on disk.", lambda: stats().bytes),
            MetricSource("vtg_budget_bytes", "The shard's budget.", lambda: stats().budget_bytes),
            MetricSource(
                "disk_written_bytes", "By the shard.", lambda: stats().written_bytes, True
            ),
        ]
        if self.local:
            engine = self.local.engine
            sources += [
                MetricSource(
                    "running_requests", "Requests that have a slot.", lambda: engine.running
                ),
                MetricSource(
                    "queued_requests", "Requests that wait for one.", lambda: engine.queued
                ),
            ]
        return sources + self.peers.metric_sources() if self.peers else sources
