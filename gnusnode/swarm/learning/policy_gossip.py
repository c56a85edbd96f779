"""The policy on the wire: scores, claims, and fetching a candidate. See protocols/policy.md."""

import random
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import structlog
import trio
from msgspec import Meta

from gnusnode.inference.policy.learning.consensus import NOTHING, CandidateElection
from gnusnode.inference.policy.learning.eggroll import PAIRS, PairScores
from gnusnode.inference.policy.learning.generations import (
    MAX_SIGNERS,
    CandidatePolicy,
    GenerationTracker,
)
from gnusnode.inference.policy.weights import POLICY_BYTES, Policy
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol import wire
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.network import (
    GossipMessage,
    GossipTopic,
    Member,
    Stream,
    StreamProtocol,
    Unreachable,
)
from gnusnode.swarm.protocol.wire import BadPeer, Envelope

log = structlog.get_logger()

Hash = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
HashOrNothing = Annotated[str, Meta(pattern=r"\A([0-9a-f]{32})?\Z")]
Vote = Annotated[int, Meta(ge=-1, le=1)]


@dataclass(frozen=True)
class Scores:
    parent: Hash
    votes: Annotated[tuple[Vote, ...], Meta(min_length=PAIRS, max_length=PAIRS)]


@dataclass(frozen=True)
class Claim:
    candidate: HashOrNothing


@dataclass(frozen=True)
class CandidateRequest:
    held: HashOrNothing
    wanted: HashOrNothing = NOTHING


@dataclass(frozen=True)
class CandidateRecipe:
    parent: Annotated[bytes, Meta(min_length=POLICY_BYTES, max_length=POLICY_BYTES)]
    scores: Annotated[tuple[Envelope, ...], Meta(min_length=1, max_length=MAX_SIGNERS)]


@dataclass(frozen=True)
class CandidateReply:
    held: HashOrNothing
    recipe: CandidateRecipe | None = None


# Scores are signed apart from their gossip, so that they stay good if the swarm is renamed.
SCORES_DOMAIN = "policy-scores/1"
MAX_SCORES_BYTES = 320

SCORES = GossipTopic("policy-scores/1", Envelope, max_bytes=MAX_SCORES_BYTES, per_minute=120)
CLAIMS = GossipTopic("policy-claims/1", Claim, max_bytes=128, per_minute=360)
FETCH = StreamProtocol("policy/1", max_bytes=16_384)

POLL_LENGTH = 0.4  # of a generation
TICKS = 40  # in a round of the election
MAX_SOURCES = 4  # peers asked for one candidate
MAX_GREETINGS = 64


def seal(pair_scores: PairScores, identity: Identity) -> Envelope:
    if pair_scores.proof:
        return wire.decode(pair_scores.proof, Envelope, MAX_SCORES_BYTES)
    return wire.sign(identity, SCORES_DOMAIN, Scores(pair_scores.parent, pair_scores.votes))


def unseal(envelope: Envelope) -> PairScores:
    scores = wire.verify(envelope, SCORES_DOMAIN, Scores, MAX_SCORES_BYTES // 2)
    return PairScores(scores.parent, envelope.signer, scores.votes, wire.encode(envelope))


def recompute(recipe: CandidateRecipe, wanted: str) -> CandidatePolicy:
    try:
        candidate = CandidatePolicy(Policy(recipe.parent), tuple(map(unseal, recipe.scores)))
    except ValueError as error:
        raise BadPeer(f"a malformed candidate: {error}") from None
    if candidate.hash != wanted:
        raise BadPeer("a candidate whose scores do not give its hash")
    return candidate


class PolicyGossip:
    """The exchange of scores and claims with peers, which adopts the winning candidate."""

    def __init__(self, network: PeerNetwork, generations: GenerationTracker) -> None:
        self._network, self._generations = network, generations
        self._length_s = POLL_LENGTH * generations.generation_s
        self._election = CandidateElection(self._length_s, random.Random(), trio.current_time())
        self._sent: PairScores | None = None
        self._joined, self._to_greet = trio.open_memory_channel[str](MAX_GREETINGS)
        network.subscribe(SCORES, self._on_scores)
        network.subscribe(CLAIMS, self._on_claim)
        network.serve(FETCH, self._serve)
        network.on_join(self._on_join)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        for member in self._network.members():
            self._on_join(member)
        won, to_follow = trio.open_memory_channel[dict[str, list[str]]](0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._greet)
            nursery.start_soon(self._follow, to_follow)
            task_status.started()
            while True:
                await self._publish_due()
                # If a fetch is still running, the next round will name the same winners.
                if winners := self._election.winners(trio.current_time()):
                    with suppress(trio.WouldBlock):
                        won.send_nowait(winners)
                await trio.sleep(self._length_s / TICKS)

    async def _publish_due(self) -> None:
        network, generations = self._network, self._generations
        generations.advance(trio.current_time())  # a node with no model has nothing else that would
        generations.swarm_size, generations.muted = network.size, network.near_cap
        pair_scores = generations.scores.get(generations.signer)
        if pair_scores and pair_scores != self._sent:
            self._sent = pair_scores
            await network.publish(SCORES, seal(pair_scores, network.identity))
        held = self._held()
        if self._election.must_claim(trio.current_time(), network.size):
            await network.publish(CLAIMS, Claim(held))

    def _held(self) -> str:
        """This node's candidate, which it also records in the election."""
        candidate = self._generations.candidate
        self._election.hold(candidate.hash if candidate.scores else NOTHING, trio.current_time())
        return self._election.held

    def _count_claim(self, signer: str, candidate: str) -> None:
        self._held()
        self._election.receive(signer, candidate, trio.current_time())

    def _on_scores(self, received: GossipMessage[Envelope]) -> None:
        if received.message.signer != received.signer:
            raise BadPeer("scores under another member's name")
        self._generations.take(unseal(received.message), trio.current_time())

    def _on_claim(self, received: GossipMessage[Claim]) -> None:
        self._count_claim(received.signer, received.message.candidate)

    def _on_join(self, member: Member) -> None:
        if member.connected:
            with suppress(trio.WouldBlock):
                self._joined.send_nowait(member.peer_id)

    async def _greet(self) -> None:
        """A new neighbour may come from the far side of a partition. Compare candidates."""
        async for peer_id in self._to_greet:
            if self._held() != NOTHING:  # otherwise the neighbour will call, if it has one
                await self._ask(peer_id, NOTHING)

    async def _follow(self, won: trio.MemoryReceiveChannel[dict[str, list[str]]]) -> None:
        async for winners in won:
            for wanted, signers in winners.items():
                if candidate := await self._fetch(wanted, signers):
                    log.info("candidate adopted", candidate=wanted, signers=len(signers))
                    self._generations.adopt(candidate, trio.current_time())
                    break

    async def _fetch(self, wanted: str, signers: list[str]) -> CandidatePolicy | None:
        """Ask its signers first. Other neighbours may have it too, and cannot forge it."""
        neighbours = [member.peer_id for member in self._network.members() if member.connected]
        random.shuffle(neighbours)
        near = [peer_id for peer_id in neighbours if peer_id in signers]
        sources = [*near, *neighbours][: MAX_SOURCES - 1]
        for peer_id in dict.fromkeys([*sources, random.choice(signers)]):
            if candidate := await self._ask(peer_id, wanted):
                return candidate
        return None

    async def _ask(self, peer_id: str, wanted: str) -> CandidatePolicy | None:
        with suppress(Unreachable, BadPeer), trio.move_on_after(FETCH.timeout_s):
            async with self._network.open(peer_id, FETCH) as stream:
                await stream.send(CandidateRequest(self._held(), wanted))
                reply = await stream.receive(CandidateReply)
                if wanted == NOTHING:
                    self._count_claim(peer_id, reply.held)
                elif reply.recipe:
                    return recompute(reply.recipe, wanted)
        return None

    async def _serve(self, stream: Stream) -> None:
        ask = await stream.receive(CandidateRequest)
        if ask.wanted == NOTHING:
            self._count_claim(stream.member.peer_id, ask.held)
        await stream.send(CandidateReply(self._held(), self._recipe(ask.wanted)))

    def _recipe(self, wanted: str) -> CandidateRecipe | None:
        """The previous candidate is served too, since a generation may close during a round."""
        identity = self._network.identity
        for candidate in self._generations.candidate, self._generations.previous:
            scores = candidate.scores
            # Scores made under an identity since deleted cannot be signed any more.
            provable = all(one.proof or one.signer == identity.peer_id for one in scores)
            if candidate.hash == wanted and scores and provable:
                sealed = tuple(seal(one, identity) for one in scores)
                return CandidateRecipe(candidate.parent.data, sealed)
        return None
