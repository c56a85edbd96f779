"""Policy gossip between real hosts."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from gnusnode.inference.policy.learning import eggroll
from gnusnode.inference.policy.learning.eggroll import PAIRS, PairScores
from gnusnode.inference.policy.learning.generations import CandidatePolicy, GenerationTracker
from gnusnode.inference.policy.weights import MAX_GENERATION, Policy
from gnusnode.swarm.learning.policy_gossip import (
    FETCH,
    SCORES_DOMAIN,
    CandidateRecipe,
    CandidateReply,
    PolicyGossip,
    Scores,
    recompute,
    seal,
    unseal,
)
from gnusnode.swarm.protocol import wire
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.wire import BadPeer, Envelope
from tests.support.hosts import hosts_in, peer_id, swarm_of, until

GENERATION_S = 3.0
START = Policy.of("default")
ALICE, BOB = Identity(b"a" * 32), Identity(b"b" * 32)
VECTORS = Path(__file__).parents[3] / "protocols" / "vectors" / "policy.json"


def scores(identity, parent=START, vote=1):
    return seal(PairScores(parent.hash, identity.peer_id, (vote,) * PAIRS), identity)


def candidate_by(identity, parent=START):
    return CandidatePolicy(parent, (unseal(scores(identity, parent)),))


def member(swarm, candidate=None):
    generations = GenerationTracker(
        candidate or CandidatePolicy(START), peer_id(swarm), GENERATION_S
    )
    return generations, PolicyGossip(swarm.network, generations)


async def test_members_recompute_the_same_bytes_from_each_others_scores(tmp_path):
    members = []
    async with swarm_of(tmp_path, 3, prepare=lambda _, swarm: members.append(member(swarm))):
        trackers = [generations for generations, _ in members]
        async with trio.open_nursery() as nursery:
            for _, gossip in members:
                await nursery.start(gossip.run)
            for generations in trackers[:2]:
                generations.take(
                    PairScores(START.hash, generations.signer, (1,) * PAIRS), trio.current_time()
                )
            await until(lambda: all(len(generations.scores) == 2 for generations in trackers))
            nursery.cancel_scope.cancel()
    for generations in trackers:
        generations.advance(trio.current_time() + GENERATION_S)
    assert len({generations.candidate.policy.data for generations in trackers} - {START.data}) == 1


async def test_a_late_joiner_fetches_the_candidate_and_can_pass_it_on(tmp_path):
    learned = candidate_by(ALICE, Policy.of("default", 41))
    async with hosts_in(tmp_path) as hosts:
        last = []
        for name, held in ("old", learned), ("new", None), ("newer", None):
            swarm = hosts.build(name, *last)
            generations, gossip = member(swarm, held)
            await hosts.run(swarm)
            await hosts.nursery.start(gossip.run)
            await until(lambda generations=generations: generations.candidate.hash == learned.hash)
            for earlier in last:
                await hosts.stop(earlier)
            last = [swarm]
    assert generations.candidate.policy.generation == 42


async def test_more_signers_beat_a_lower_hash_and_a_higher_generation(tmp_path):
    ours = candidate_by(ALICE)
    boasts = (candidate_by(BOB, Policy.of("default", MAX_GENERATION - n)) for n in range(99))
    held = [ours, ours, next(one for one in boasts if one.hash < ours.hash)]
    members = []

    def prepare(index, swarm):
        members.append(member(swarm, held[index]))

    async with swarm_of(tmp_path, 3, prepare=prepare), trio.open_nursery() as nursery:
        for _, gossip in members:
            await nursery.start(gossip.run)
        await until(lambda: len({generations.candidate.hash for generations, _ in members}) == 1)
        nursery.cancel_scope.cancel()
    assert members[2][0].candidate.hash == ours.hash


@pytest.mark.parametrize("vote", [float("nan"), float("inf"), 2, None])
def test_scores_that_are_not_signs_are_refused(vote):
    with pytest.raises(BadPeer, match="malformed"):
        unseal(wire.sign(ALICE, SCORES_DOMAIN, Scores(START.hash, (vote, *[0] * (PAIRS - 1)))))


@pytest.mark.parametrize(
    ("envelopes", "cause"),
    [
        ((scores(ALICE, vote=-1),), "do not give its hash"),
        ((scores(ALICE), scores(ALICE)), "one set of scores"),
        ((scores(ALICE, Policy.of("fixed")),), "one set of scores"),
        ((replace(scores(BOB), key=ALICE.public_key),), "wrong signature"),
    ],
)
def test_a_candidate_that_does_not_follow_from_its_scores_is_refused(envelopes, cause):
    with pytest.raises(BadPeer, match=cause):
        recompute(CandidateRecipe(START.data, envelopes), candidate_by(ALICE).hash)


HONEST = wire.encode(CandidateReply("", CandidateRecipe(START.data, (scores(ALICE),))))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, len(HONEST) - 1), st.integers(0, 255))
def test_a_damaged_reply_gives_the_wanted_candidate_or_none(place, byte):
    wanted = candidate_by(ALICE)
    try:
        damaged = HONEST[:place] + bytes([byte]) + HONEST[place + 1 :]
        recipe = wire.decode(damaged, CandidateReply, FETCH.max_bytes).recipe
        assert recipe is None or recompute(recipe, wanted.hash) == wanted
    except BadPeer:
        pass


def test_the_largest_candidate_fits_one_frame():
    signers = [Identity(bytes([n]) * 32) for n in range(32)]
    reply = CandidateReply(START.hash, CandidateRecipe(START.data, tuple(map(scores, signers))))
    assert wire.decode(wire.encode(reply), CandidateReply, FETCH.max_bytes) == reply


def test_the_published_vectors():
    vectors = json.loads(VECTORS.read_text())
    assert {name: Policy.of(name).hash for name in ("default", "fixed")} == vectors["starts"]
    parent = Policy(bytes.fromhex(vectors["parent"]))
    assert parent.hash == vectors["parent_hash"]
    envelopes = []
    for each in vectors["scores"]:
        identity = Identity(bytes.fromhex(each["seed"]))
        envelopes.append(wire.decode(bytes.fromhex(each["envelope"]), Envelope, 1000))
        assert unseal(envelopes[-1]) == PairScores(
            parent.hash, each["signer"], tuple(each["votes"])
        )
        assert envelopes[-1] == wire.sign(
            identity, SCORES_DOMAIN, Scores(parent.hash, each["votes"])
        )
        assert eggroll.directions(parent.hash, each["signer"])[0, 0].tolist() == each["first_row"]
    child = recompute(CandidateRecipe(parent.data, tuple(envelopes)), vectors["child_hash"])
    assert child.policy.data.hex() == vectors["child"]
