"""Simulated nodes for the policy benchmarks. They run the real buffer, scoring and promotion.

Only the network is made up: all scores reach every node, through the real wire format.
"""

import random

import numpy as np
import structlog

from gnusnode.inference.policy.costs import DeviceTraits
from gnusnode.inference.policy.learning import eggroll
from gnusnode.inference.policy.learning.fitness import (
    HeldOutEvaluation,
    ReplaySample,
    assess,
    score,
)
from gnusnode.inference.policy.learning.generations import CandidatePolicy, GenerationTracker
from gnusnode.inference.policy.learning.replay_buffer import ReplayBuffer
from gnusnode.inference.policy.learning.rollout import PolicyRollout
from gnusnode.inference.policy.replay.shard_simulator import ShardSimulator
from gnusnode.inference.policy.settings import PolicySettings
from gnusnode.inference.policy.weights import Policy
from gnusnode.swarm.learning.policy_gossip import SCORES_DOMAIN, Scores, seal, unseal
from gnusnode.swarm.protocol import wire
from gnusnode.swarm.protocol.identity import Identity

structlog.configure(logger_factory=structlog.ReturnLoggerFactory())


def device_with(costs):
    return DeviceTraits(costs, model_mb=276, vtg_mb=64, settings=PolicySettings())


def buffer_of(traces, device):
    buffer = ReplayBuffer(device)
    for trace in traces:
        buffer.record(trace)
        buffer.prepare_next()
    return buffer


class TestSet:
    """Traces that no node trains on or holds back."""

    def __init__(self, traces, device):
        shards = ShardSimulator(device)
        self.device = device
        self.samples = [
            ReplaySample.of(t, device.costs, shards) for t in traces if len(t.positions) > 1
        ]
        self._known = {}

    def fitness(self, policy):
        """As a speed-up over plain decoding: the geometric mean."""
        if policy not in self._known:
            self._known[policy] = float(np.exp(assess(policy, self.samples, self.device).mean()))
        return self._known[policy]


class Honest:
    def __init__(self, name, buffer, device, start):
        self.chance = random.Random(name)
        self.identity = Identity(self.chance.randbytes(32))
        self.buffer, self.device = buffer, device
        self.rollout = PolicyRollout(start, start, start)

    def pair_scores(self, parent):
        return score(parent, self.identity.peer_id, self.buffer.batch(self.chance), self.device)

    def send(self, parent, received):
        return seal(self.pair_scores(parent), self.identity)

    def review(self, candidate):
        policies = candidate, self.rollout.active, self.rollout.start
        self.rollout.review(*(_evaluation(one, self.buffer, self.device) for one in policies))


class Inverter(Honest):
    """Does the work, and says the opposite."""

    def send(self, parent, received):
        pair_scores = self.pair_scores(parent)
        opposite = Scores(pair_scores.parent, tuple(-vote for vote in pair_scores.votes))
        return wire.sign(self.identity, SCORES_DOMAIN, opposite)


class Saboteur(Honest):
    """Votes to turn the lookups off. Honest votes push back only once that begins to work."""

    def send(self, parent, received):
        harm = -eggroll.population(parent, self.identity.peer_id)[:, :, :2].sum(axis=(1, 2))
        return seal(eggroll.vote(parent, self.identity.peer_id, harm), self.identity)


class Replayer(Honest):
    """Sends again what others have signed, in this generation or an earlier one."""

    def send(self, parent, received):
        return self.chance.choice(received)


class NotANumber(Honest):
    def send(self, parent, received):
        votes = (float("nan"), *[1] * (eggroll.PAIRS - 1))
        return wire.sign(self.identity, SCORES_DOMAIN, Scores(parent.hash, votes))


def evolve(nodes, generations):
    """Yields the candidate of each generation."""
    tracker, received = (
        GenerationTracker(CandidatePolicy(nodes[0].rollout.start), "observer", 1),
        [],
    )
    for now in range(generations):
        for node in nodes:
            received.append(node.send(tracker.candidate.policy, received))
            try:
                tracker.take(unseal(received[-1]), now)
            except wire.BadPeer:
                received.pop()
        tracker.advance(now + 1)
        yield tracker.candidate.policy


def learn(traces, device, start, nodes, generations):
    """The rollout that a node ends up with, in a swarm of devices like it."""
    buffer = buffer_of(traces, device)
    fleet = [Honest(f"node {n}", buffer, device, Policy.of(start)) for n in range(nodes)]
    for candidate in evolve(fleet, generations):
        fleet[0].review(candidate)
    return fleet[0].rollout


_EVALUATIONS = {}


def _evaluation(policy, buffer, device):
    if (policy, buffer) not in _EVALUATIONS:
        _EVALUATIONS[policy, buffer] = HeldOutEvaluation.of(policy, buffer.held_back, device)
    return _EVALUATIONS[policy, buffer]
