"""Elections among simulated members, on a virtual clock."""

import random

import pytest

from gnusnode.inference.policy.learning.consensus import NOTHING, CandidateElection

LENGTH_S, TICK_S = 8.0, 0.25


class Members:
    def __init__(self, held, seed=0, loss=0.0):
        self.chance, self.loss, self.now, self.claims = random.Random(seed), loss, 0.0, 0
        self.elections = [CandidateElection(LENGTH_S, self.chance, 0) for _ in held]
        for election, candidate in zip(self.elections, held, strict=True):
            election.hold(candidate, 0)

    @property
    def held(self):
        return {election.held for election in self.elections}

    def gossip(self, signer, candidate):
        for index, election in enumerate(self.elections):
            if index != signer and self.chance.random() >= self.loss:
                election.receive(str(signer), candidate, self.now)

    def run(self, seconds):
        for _ in range(int(seconds / TICK_S)):
            self.now += TICK_S
            size = len(self.elections)
            said = [
                (i, p.held) for i, p in enumerate(self.elections) if p.must_claim(self.now, size)
            ]
            for signer, candidate in said:
                self.gossip(signer, candidate)
            self.claims += len(said)
            for election in self.elections:
                for winner in list(election.winners(self.now))[:1]:
                    election.hold(winner, self.now)
        return self


def test_more_signers_win_and_then_the_lower_hash():
    assert Members("bbbaa").run(20).held == {"b"}
    assert Members("bbaa").run(20).held == {"a"}


def test_newcomers_cannot_outvote_the_one_member_that_has_learned():
    assert Members(["z", NOTHING, NOTHING, NOTHING]).run(20).held == {"z"}


@pytest.mark.parametrize("seed", range(8))
def test_many_candidates_become_one_despite_lost_claims(seed):
    held = random.Random(seed).choices("abcd", k=20)
    assert len(Members(held, seed, loss=0.3).run(60).held) == 1


def test_agreement_costs_about_the_same_at_any_size_and_then_silence():
    small, large = Members("a" * 30).run(10), Members("a" * 300).run(10)
    assert large.claims <= 2 * small.claims
    claims = small.claims
    assert small.run(300).claims == claims


def test_a_quarter_that_claims_at_the_last_moment_is_answered():
    members = Members("z" * 12).run(LENGTH_S - TICK_S)
    for liar in range(100, 104):
        members.gossip(liar, "a")
    assert members.run(40).held == {"z"}


def test_one_signer_is_one_vote_however_often_it_claims():
    members = Members("zz")
    for _ in range(40):
        members.gossip(100, "a")
        members.run(1)
    assert members.held == {"z"}
