"""Two devices with one identity, as when both were made from one disk image.

Each run of a node has a random `instance`, and signs any instance but its own when asked. So a
node's own instance, signed with its own key, proves that another device is running with that key.
Nobody else can make such a proof, and none from an earlier run is of any use.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from gnusnode.swarm.protocol.frames import Frames
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.network import Stream, StreamProtocol
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, sign, verify

CLONE = StreamProtocol("clone/1", max_bytes=256, timeout_s=2, max_streams=4, per_minute=600)
DOMAIN = "/gnus/clone/1"
INSTANCE_BYTES = 16
ADVICE = "If this home is a copy of another device's, stop the node and run `gnusnode reset`"

Instance = Annotated[bytes, Meta(min_length=INSTANCE_BYTES, max_length=INSTANCE_BYTES)]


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
                await stream.send(sign(self._identity, DOMAIN, claim.instance))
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
    if proof.signer != peer_id or verify(proof, DOMAIN, bytes, CLONE.max_bytes) != instance:
        raise BadPeer("a proof of a clone that proves nothing")
