"""The handshake by which two connected peers find out whether they are in the same swarm.

Both sides send, then read, three times: a Greeting, a Proof and an Introduction. Between the
first two, they exchange their revocations and appointments, if those differ.

It also finds clones: two devices with one identity, as when both were made from one disk image.
Each run of a node has a random `instance`, and signs any instance but its own when asked. So a
node's own instance, signed with its own key, proves that another device is running with that key.
Nobody else can make such a proof, and none from an earlier run is of any use.
"""

import hmac
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import UNSET, Meta, UnsetType

from gnusnode import __version__
from gnusnode.base.errors import GnusError
from gnusnode.base.tenants import LASTING_BYTES
from gnusnode.swarm.membership.operators import MAX_APPOINTMENTS
from gnusnode.swarm.membership.revocation import MAX_DECREE_BYTES, MAX_HELD, RevocationStore, rank
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.keys import PROOF_BYTES, Keys, prove
from gnusnode.swarm.protocol.network import Frames, Stream, StreamProtocol
from gnusnode.swarm.protocol.wire import BadPeer, Count, Envelope, Name, sign, verify

VERSION = 1
MAX_TENANTS = 256
# Its id and the Greeting's first two fields never change, so any two releases can say how they
# differ.
HELLO = StreamProtocol("hello/1", max_bytes=MAX_DECREE_BYTES + 1000, max_streams=1)

MAX_PROTOCOLS = 64

CLONE = StreamProtocol("clone/1", max_bytes=256, timeout_s=2, max_streams=4, per_minute=600)
CLONE_DOMAIN = "/gnus/clone/1"
INSTANCE_BYTES = 16
ADVICE = "If this home is a copy of another device's, stop the node and run `gnusnode reset`"

Instance = Annotated[bytes, Meta(min_length=INSTANCE_BYTES, max_length=INSTANCE_BYTES)]
Digest = Annotated[bytes, Meta(max_length=PROOF_BYTES)]


class HandshakeRefused(GnusError):
    """The peer is not of this swarm, or this node is not."""


@dataclass(frozen=True)
class Greeting:
    version: Count
    release: Name
    swarm: Name = ""
    kinship: Digest = b""  # proves the swarm key's stable half; empty with no key
    epoch: Count = 0
    decree: Digest = b""
    decrees: Digest | UnsetType = UNSET  # of all that it holds. Release 0.2.0 holds only `decree`


@dataclass(frozen=True)
class Decrees:
    appointments: Annotated[tuple[Envelope, ...], Meta(max_length=MAX_APPOINTMENTS)]
    revocations: Annotated[int, Meta(ge=0, le=MAX_HELD)]  # that follow, each in its own frame


@dataclass(frozen=True)
class Proof:
    membership: Digest  # proves the whole key, as it is now


@dataclass(frozen=True)
class Introduction:
    announcement: Envelope
    tenants: Annotated[tuple[Digest, ...], Meta(max_length=MAX_TENANTS)] = ()
    members_known: Count = 1
    relays: bool = False
    crowded: bool = False  # it will hang up soon: find others through it, and go to them
    protocols: Annotated[tuple[Name, ...], Meta(max_length=MAX_PROTOCOLS)] = ()  # that it serves
    instance: Instance = bytes(INSTANCE_BYTES)
    unsaved: bool | UnsetType = UNSET  # true while its disk refuses a revocation or appointment


@dataclass(frozen=True)
class Handshake:
    """One side of `/gnus/hello/1`."""

    swarm: str
    me: str
    keys: Keys
    revocations: RevocationStore
    adopt: Callable[..., None]  # as `RevocationStore.adopt`

    async def exchange(
        self, frames: Frames, peer: str, introduce: Callable[[], Introduction]
    ) -> Introduction:
        revocation, decrees = self.revocations.latest, self.revocations.digest
        kinship = self._kinship(self.me, peer)
        await frames.send(
            Greeting(VERSION, __version__, self.swarm, kinship, *rank(revocation), decrees)
        )
        greeting = await frames.receive(Greeting)
        self._check_greeting(greeting, peer)

        if greeting.decrees is not UNSET:
            if greeting.decrees != decrees:
                await self._exchange_decrees(frames, peer)
        elif rank(revocation) > (greeting.epoch, greeting.decree):
            await frames.send(revocation)
        elif rank(revocation) < (greeting.epoch, greeting.decree):
            self.adopt(await frames.receive(Envelope))

        await frames.send(Proof(self._membership(self.me, peer)))
        proof = await frames.receive(Proof)
        self._check_proof(proof, peer)

        await frames.send(replace(introduce(), unsaved=UNSET if self.revocations.saved else True))
        introduction = await frames.receive(Introduction)
        self._check_proof(proof, peer)  # a revocation may have come meanwhile
        return introduction

    async def _exchange_decrees(self, frames: Frames, peer: str) -> None:
        """In turns, since two sides that each send much and read nothing would block."""
        held, chain = tuple(self.revocations.held), self.revocations.operators.chain
        mine = Decrees(chain, len(held)), *held
        first, last = (mine, ()) if self.me < peer else ((), mine)
        for message in first:
            await frames.send(message)
        theirs = await frames.receive(Decrees)
        revocations = [await frames.receive(Envelope) for _ in range(theirs.revocations)]
        for message in last:
            await frames.send(message)
        self.adopt(*revocations, appointments=theirs.appointments)

    def _check_proof(self, proof: Proof, peer: str) -> None:
        if self.me in self.revocations.revoked:
            raise HandshakeRefused("the operator has revoked this node")
        if peer in self.revocations.revoked:
            raise HandshakeRefused("the operator has revoked it")
        if not hmac.compare_digest(proof.membership, self._membership(peer, self.me)):
            raise HandshakeRefused(
                "its swarm key is not this node's. If keys were replaced, whichever of the two "
                "was left out needs a new `gnusnode swarm invite`"
            )

    def _check_greeting(self, greeting: Greeting, peer: str) -> None:
        if greeting.version != VERSION:
            raise HandshakeRefused(
                f"it speaks protocol version {greeting.version} (gnusnode {greeting.release}) "
                f"and this node speaks {VERSION}. Upgrade the older"
            )
        if greeting.swarm != self.swarm:
            raise HandshakeRefused(
                f"its swarm.name is {greeting.swarm!r} and this node's is {self.swarm!r}"
            )
        if greeting.kinship and not self.keys.swarm_key:
            raise HandshakeRefused("it has a swarm key and this node has none. Set swarm.key_file")
        if self.keys.swarm_key and not greeting.kinship:
            raise HandshakeRefused("it has no swarm key and this node has one")
        if not hmac.compare_digest(greeting.kinship, self._kinship(peer, self.me)):
            raise HandshakeRefused("its swarm key is not this node's. Compare their swarm.key_file")

    def _kinship(self, prover: str, verifier: str) -> bytes:
        key = self.keys.swarm_key
        return prove(key[:LASTING_BYTES], f"kin {self.swarm}", prover, verifier) if key else b""

    def _membership(self, prover: str, verifier: str) -> bytes:
        key = self.keys.swarm_key
        return prove(key, f"member {self.swarm}", prover, verifier) if key else b""


@dataclass(frozen=True)
class CloneClaim:
    """Without a proof it asks for one. With one, it tells the receiver that it is a clone."""

    instance: Instance
    proof: Envelope | None = None


class CloneWitness:
    """The serving side of `/gnus/clone/1`."""

    def __init__(self, identity: Identity, on_cloned: Callable[[], None]) -> None:
        self.instance = secrets.token_bytes(INSTANCE_BYTES)
        self._identity, self._on_cloned = identity, on_cloned

    async def answer(self, stream: Stream) -> None:
        claim = await stream.receive(CloneClaim)
        if claim.proof is None:
            if claim.instance != self.instance:
                await stream.send(sign(self._identity, CLONE_DOMAIN, claim.instance))
            return
        _check(claim.proof, self._identity.peer_id, self.instance)
        self._on_cloned()


async def ask_for_proof(frames: Frames, peer_id: str, instance: bytes) -> CloneClaim:
    """Have a connected peer sign the instance of a newcomer that has the same peer id."""
    await frames.send(CloneClaim(instance))
    proof = await frames.receive(Envelope)
    _check(proof, peer_id, instance)
    return CloneClaim(instance, proof)


def _check(proof: Envelope, peer_id: str, instance: bytes) -> None:
    if proof.signer != peer_id or verify(proof, CLONE_DOMAIN, bytes, CLONE.max_bytes) != instance:
        raise BadPeer("a proof of a clone that proves nothing")
