"""1,000 simulated nodes against 100, with 30% of messages lost, replays and churn.

    python -m tests.stress.simulator [SEED]

Sync, its announcements and the manifest are simulated on the real code. The other topics are
modelled for an hour in which every node is busy, from their real messages and windows.
"""

import sys

from gnusnode.base.constants import DRAFTERS, ROLES
from gnusnode.base.limits import HOUR_S
from gnusnode.inference.policy.learning.generations import MAX_SIGNERS
from gnusnode.inference.policy.settings import PolicySettings
from gnusnode.swarm.learning.outcome_events import WINDOW_S, Batch, Event
from gnusnode.swarm.membership.roster import REPEAT_S, Announcement
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import encode, sign
from tests.support.graphs import identity
from tests.support.manifests import churning_fleet
from tests.support.simulation import GOSSIP_COPIES, busy_swarm, converge

CHURN = 0.2


def other_topics(size):
    """Bytes in and out of one node."""

    def price(message, count):
        return 2 * GOSSIP_COPIES * count * len(encode(sign(identity(1), "topic", message)))

    name = "x" * 16
    event = Event(
        **dict.fromkeys(["state_family", "drafter_backend", "policy_hash"], name),
        **dict.fromkeys(["verification_mode", "hardware_profile"], name),
        **dict.fromkeys(["model_budget_mb", "hot_vtg_budget_mb", "count"], 300),
        **dict.fromkeys(["proposed_length", "scheduled_prefix_length", "accepted_length"], 300),
        **dict.fromkeys(["latency_saved_ms", "offset"], 1.0),
    )
    profile = Profile(drafter_backends=DRAFTERS, roles=ROLES, model=name, fingerprint=name * 4)
    announcement = Announcement(profile, ("/ip4/127.0.0.1/tcp/40000",))
    generations = HOUR_S / PolicySettings().generation_s
    return {
        "events": price(Batch(0, name * 4, (event,) * 3), size * HOUR_S / (WINDOW_S * size)),
        # A node that comes back tells everyone, which is the one cost that grows with the swarm.
        "profiles": price(announcement, size * HOUR_S / (REPEAT_S * size) + CHURN * size),
        "policy": price(event, min(size, MAX_SIGNERS) * generations),
    }


def manifests(seed):
    """Five are made, and the last two conflict. Every node must hold both, in the same order."""
    fleet = churning_fleet(1000, seed, churn=CHURN)
    seconds = fleet.run() - 600
    held = {each.heads for each in fleet.ledgers.values()}
    assert len(held) == 1, f"the nodes hold different manifests with seed {seed}"
    assert {each.manifest.change.summary for each in held.pop()} == {"slots 4", "slots 5"}
    print(
        f"1000 nodes had the last manifest {seconds:.0f} s after it was made. "
        f"KB a node for all five: {fleet.sent / 1e6:.0f}"
    )


def main(seed=1):
    manifests(seed)
    totals, synced = [], []
    for size in (100, 1000):
        simulation = busy_swarm(size, seed, churn=CHURN)
        seconds = converge(simulation)
        assert seconds is not None, f"{size} nodes did not converge with seed {seed}"
        simulation.run(HOUR_S)
        traffic = {topic: total / size for topic, total in simulation.traffic.items()}
        synced.append(sum(traffic.values()))
        traffic |= other_topics(size)
        totals.append(sum(traffic.values()))
        parts = ", ".join(f"{topic} {total / 1000:.0f}" for topic, total in traffic.items())
        print(f"{size} nodes converged {seconds:.0f} s after the last change. KB a node: {parts}")
    ratios = synced[1] / synced[0], totals[1] / totals[0]
    print("Traffic a node, 1,000 against 100: {:.2f}x for sync, {:.2f}x in all".format(*ratios))
    assert max(ratios) <= 2, f"traffic grows too fast with seed {seed}"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
