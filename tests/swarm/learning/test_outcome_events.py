from dataclasses import replace

import pytest
import trio

from gnusnode.inference.policy.decisions import RequestFeatures
from gnusnode.inference.policy.outcome import DrafterStats, Outcome, SpeculationStats
from gnusnode.swarm.learning import outcome_events
from gnusnode.swarm.learning.outcome_events import EVENTS, WINDOW_S
from gnusnode.swarm.membership.roster import PROFILES, Announcement
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import sign
from tests.support.hosts import hosts_in, until
from tests.support.peer_messages import BATCH, EVENT

PROFILE = Profile(fingerprint=BATCH.fingerprint, device_class="cpu", active_model_budget_mb=300)


def outcome(family="family", learn=True, ok=True):
    return Outcome(
        tenant="acme",
        situation=RequestFeatures("formatter", "with a system prompt", "schema"),
        policy_hash="hash",
        account=SpeculationStats(9, 3, {"vtg_lookup": DrafterStats(8, 7, 6, 50.0)}, (), 30.0, 80.0),
        verdicts={"schema": ok},
        offsets={"vtg_lookup": 0.5},
        learn=learn,
        shared_family=family,
    )


def deliver(swarm, topic, signer, message):
    domain = swarm.network.domain(topic)
    swarm.network.consider(domain, sign(signer, domain, message), signer.peer_id)


async def test_outcomes_are_summed_and_reach_even_a_later_newcomer(tmp_path):
    received, seeds = [], []
    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub")
        hub.network.subscribe(EVENTS, received.append)
        worker = await hosts.start("worker", hub, profile=lambda: PROFILE)
        for each in outcome(), outcome(ok=False), outcome("secret", learn=False):
            worker.observe(each)
        await until(lambda: received)
        (event,) = received[0].message.events
        assert (event.count, event.proposed_length, event.accepted_length) == (2, 16, 12)
        assert (event.latency_saved_ms, event.model_budget_mb) == (100, 300)
        assert event.verdicts == {"schema": (1, 1)}
        assert b"acme" not in received[0].envelope.body
        assert worker.status()["events"]["sent"] == hub.status()["events"]["received"] == 1

        await hosts.stop(worker)
        await hosts.start(
            "new", hub, profile=lambda: PROFILE, seed=lambda *seed: seeds.append(seed)
        )
        await until(lambda: seeds)
        assert seeds == [("family", "vtg_lookup", 0.5)]


async def test_a_seed_is_the_median_over_signers_of_the_same_model_and_device(tmp_path):
    seeds = {}
    async with hosts_in(tmp_path) as hosts:
        node = hosts.build(
            "node", profile=lambda: PROFILE, seed=lambda *seed: seeds.update({seed[:2]: seed[2]})
        )
        liar = Identity()
        for signer, change, fingerprint in [
            (Identity(), {"offset": 1.0}, BATCH.fingerprint),
            (Identity(), {"offset": 2.0}, BATCH.fingerprint),
            (liar, {"offset": 8.0}, BATCH.fingerprint),
            (Identity(), {"offset": 8.0}, "another model"),
            (Identity(), {"offset": 8.0, "hardware_profile": "gpu"}, BATCH.fingerprint),
            (Identity(), {"offset": 8.0, "event_type": "later"}, BATCH.fingerprint),
            (Identity(), {"drafter_backend": "unknown"}, BATCH.fingerprint),
        ]:
            batch = replace(BATCH, fingerprint=fingerprint, events=(replace(EVENT, **change),) * 9)
            deliver(node, EVENTS, signer, batch)
        assert seeds == {("formatter", "vtg_lookup"): 2.0}
        node.network.penalize(liar.peer_id, "lies", 5)
        assert seeds == {("formatter", "vtg_lookup"): 1.5}


@pytest.mark.parametrize("size", [2, 20])
async def test_a_busy_swarm_of_any_size_sends_about_as_many_batches(tmp_path, autojump_clock, size):
    async with hosts_in(tmp_path) as hosts:
        node = hosts.build("node")
        for _ in range(size - 1):
            deliver(node, PROFILES, Identity(), Announcement(Profile()))
        hosts.nursery.start_soon(node.events.run)
        for _ in range(1000):
            node.observe(outcome())
            await trio.sleep(1)
        assert node.events.sent * size == pytest.approx(1000 / WINDOW_S, rel=0.15)


async def test_the_largest_batch_fits_its_topic(tmp_path):
    names = (
        "state_family",
        "drafter_backend",
        "verification_mode",
        "hardware_profile",
        "policy_hash",
    )
    event = replace(EVENT, **dict.fromkeys(names, "x" * 128), proposed_length=2**52, count=2**52)
    async with hosts_in(tmp_path) as hosts:
        batch = replace(BATCH, events=(event,) * outcome_events.MAX_BATCH)
        assert len(hosts.build("node").network.sign(EVENTS, batch).body) <= EVENTS.max_bytes
