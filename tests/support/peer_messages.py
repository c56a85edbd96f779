"""One valid message of each kind that a peer can send: seeds for property tests and fuzzing."""

from gnusnode.swarm.gossip_catchup import Missed, Wanted
from gnusnode.swarm.learning.outcome_events import Batch, Event
from gnusnode.swarm.membership.handshake import Greeting, Introduction, Proof
from gnusnode.swarm.membership.revocation import Revocation
from gnusnode.swarm.membership.roster import Announcement
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import sign

ALICE = Identity(bytes([1]) * 32)
BOB = Identity(bytes([2]) * 32)

ANNOUNCEMENT = Announcement(
    Profile(
        supports_micro_speculation=True,
        active_model_budget_mb=300,
        hot_vtg_budget_mb=64,
        drafter_backends=("vtg_lookup", "schema_rule"),
        max_spec_depth=4,
        max_branch_factor=2,
        verification_modes=("target_model", "schema"),
        model="smollm2-360m",
    ),
    ("/ip4/127.0.0.1/tcp/4001",),
)
EVENT = Event(
    state_family="formatter",
    drafter_backend="vtg_lookup",
    model_budget_mb=220,
    hot_vtg_budget_mb=32,
    proposed_length=4,
    scheduled_prefix_length=3,
    accepted_length=3,
    latency_saved_ms=18.5,
    verification_mode="schema",
    hardware_profile="cpu",
    policy_hash="00ff",
    count=1,
    offset=0.25,
)
BATCH = Batch(1_700_000_000, "0123abcd", (EVENT,))
BODY = {"profile": ANNOUNCEMENT.profile, "addresses": ANNOUNCEMENT.addresses}  # with no device
ENVELOPE = sign(ALICE, "/gnus/gnus/profiles/1", BODY, 7)

MESSAGES = [
    ANNOUNCEMENT,
    BATCH,
    ENVELOPE,
    Greeting(1, "0.1.0", "gnus", bytes(16), 3, bytes(8)),
    Proof(bytes(16)),
    Introduction(ENVELOPE, (bytes(16),), 9, relays=True),
    Revocation((BOB.public_key,), ((ALICE.public_key, bytes(80)),), bytes(72)),
    Wanted(("/gnus/gnus/events/1",)),
    Missed((ENVELOPE,)),
]
