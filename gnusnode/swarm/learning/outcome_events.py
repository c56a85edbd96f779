"""Outcome events (§24.13): summed, gossiped, and used to seed a new family's calibration."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated

import trio
from msgspec import Meta

from gnusnode.base.constants import DRAFTERS, DrafterName
from gnusnode.base.limits import LruDict
from gnusnode.base.wakeup import Wakeup
from gnusnode.inference.policy.outcome import Outcome
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.network import GossipMessage, GossipTopic
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import Count, Envelope, Name

GATHER_S = 1.0
WINDOW_S = 5.0  # times the swarm's size, so the whole swarm sends about one batch in this long
NEAR_CAP_WINDOW_S = 3600.0
MAX_BATCH = 24
MAX_PENDING = 256
MAX_KEPT = 64  # batches, for newcomers
MAX_FAMILIES = 1024
MAX_SIGNERS = 15  # whose offsets are kept for one family and drafter
MAX_OFFSET = 8.0
MAX_SAVED_MS = 1e12
MAX_VERIFIERS = 8
EVENT_TYPE = "micro_speculation_outcome"

Seed = Callable[[str, DrafterName, float], None]


@dataclass(frozen=True, kw_only=True)
class Event:
    """One drafter's outcomes in one family. Lengths and time are sums over `count` answers."""

    event_type: Name = EVENT_TYPE  # a receiver ignores any other
    state_family: Name
    drafter_backend: Name
    model_budget_mb: Count
    hot_vtg_budget_mb: Count
    proposed_length: Count
    scheduled_prefix_length: Count
    accepted_length: Count
    latency_saved_ms: Annotated[float, Meta(ge=-MAX_SAVED_MS, le=MAX_SAVED_MS)]
    verification_mode: Name
    hardware_profile: Name
    policy_hash: Name
    count: Count
    offset: Annotated[float, Meta(ge=-MAX_OFFSET, le=MAX_OFFSET)]  # the signer's calibration
    # For each verifier, how many of the answers it passed and how many it failed.
    verdicts: Annotated[dict[Name, tuple[Count, Count]], Meta(max_length=MAX_VERIFIERS)] = field(
        default_factory=dict
    )

    def added_to(self, earlier: "Event") -> "Event":
        verdicts = dict(earlier.verdicts)
        for name, (passed, failed) in self.verdicts.items():
            passed_before, failed_before = verdicts.get(name, (0, 0))
            verdicts[name] = (passed_before + passed, failed_before + failed)
        return replace(
            self,
            proposed_length=earlier.proposed_length + self.proposed_length,
            scheduled_prefix_length=earlier.scheduled_prefix_length + self.scheduled_prefix_length,
            accepted_length=earlier.accepted_length + self.accepted_length,
            latency_saved_ms=earlier.latency_saved_ms + self.latency_saved_ms,
            count=earlier.count + self.count,
            verdicts=verdicts,
        )


@dataclass(frozen=True)
class Batch:
    time: Count  # Unix seconds by the signer's clock, which nothing relies on
    fingerprint: Name
    events: Annotated[tuple[Event, ...], Meta(max_length=MAX_BATCH)]


EVENTS = GossipTopic("events/1", Batch, max_bytes=24_576, per_minute=MAX_KEPT)


def events_of(outcome: Outcome, profile: Profile) -> Iterable[Event]:
    for drafter, stats in outcome.account.by_drafter.items():
        yield Event(
            state_family=outcome.shared_family,
            drafter_backend=drafter,
            model_budget_mb=profile.active_model_budget_mb,
            hot_vtg_budget_mb=profile.hot_vtg_budget_mb,
            proposed_length=int(stats.proposed),
            scheduled_prefix_length=int(stats.scheduled),
            accepted_length=int(stats.accepted),
            latency_saved_ms=float(stats.saved_ms),
            verification_mode=outcome.situation.verifier or "target_model",
            hardware_profile=profile.device_class,
            policy_hash=outcome.policy_hash,
            count=1,
            offset=max(-MAX_OFFSET, min(MAX_OFFSET, float(outcome.offsets.get(drafter, 0)))),
            verdicts={name: (int(ok), int(not ok)) for name, ok in outcome.verdicts.items()},
        )


class OutcomeGossip:
    """The publisher and receiver of outcome events on `events/1`."""

    def __init__(self, network: PeerNetwork, profile: Callable[[], Profile], seed: Seed) -> None:
        self.sent = 0
        self.received = 0
        self._network = network
        self._profile = profile
        self._seed = seed
        self._pending: LruDict[tuple[str, ...], Event] = LruDict(MAX_PENDING)
        self._kept: LruDict[tuple[str, str], Envelope] = LruDict(MAX_KEPT)  # by signer and family
        self._offsets: LruDict[tuple[str, DrafterName], LruDict[str, float]] = LruDict(MAX_FAMILIES)
        self._wakeup = Wakeup()
        network.subscribe(EVENTS, self._on_batch)
        network.on_join(lambda _: self._wakeup.set())
        network.on_quarantine(self._forget)

    def observe(self, outcome: Outcome) -> None:
        if not outcome.learn:
            return
        for event in events_of(outcome, self._profile()):
            key = (event.state_family, event.drafter_backend, event.verification_mode)
            earlier = self._pending.get(key)
            self._pending[key] = event.added_to(earlier) if earlier else event
        self._wakeup.set()

    def kept(self) -> Iterable[Envelope]:
        """Oldest first, so that a signer's latest offset is the one that counts."""
        return dict.fromkeys(self._kept.values())

    async def run(self) -> None:
        while True:
            if not (self._pending and self._network.members()):
                await self._wakeup.wait()
                continue
            await trio.sleep(GATHER_S)
            await self._send()
            window_s = WINDOW_S * self._network.size
            least_s = NEAR_CAP_WINDOW_S if self._network.near_cap else 0
            await trio.sleep(max(window_s, least_s))

    async def _send(self) -> None:
        busiest = sorted(self._pending, key=lambda key: -self._pending[key].count)[:MAX_BATCH]
        events = tuple(self._pending.pop(key) for key in busiest)
        batch = Batch(max(0, int(time.time())), self._profile().fingerprint, events)
        self._keep(batch, await self._network.publish(EVENTS, batch))
        self.sent += len(events)

    def _on_batch(self, received: GossipMessage[Batch]) -> None:
        self.received += len(received.message.events)
        self._keep(received.message, received.envelope)
        profile = self._profile()
        if received.message.fingerprint != profile.fingerprint:
            return
        for event in received.message.events:
            alike = (
                event.event_type == EVENT_TYPE and event.hardware_profile == profile.device_class
            )
            if alike and event.drafter_backend in DRAFTERS:
                key = (event.state_family, event.drafter_backend)
                offsets = self._offsets.get(key, LruDict(MAX_SIGNERS))
                offsets[received.signer] = event.offset
                self._offsets[key] = offsets
                self._seed(*key, statistics.median(offsets.values()))

    def _keep(self, batch: Batch, envelope: Envelope) -> None:
        for event in batch.events:
            self._kept[envelope.signer, event.state_family] = envelope

    def _forget(self, peer_id: str) -> None:
        for kept in [key for key in self._kept if key[0] == peer_id]:
            del self._kept[kept]
        for key, offsets in self._offsets.items():
            if offsets.pop(peer_id, None) is not None:
                self._seed(*key, statistics.median(offsets.values() or [0.0]))
