"""Whose signature commands a swarm. No I/O.

The swarm key's stable half is a hash of the first operator's public key, so a key file is all that
a device needs to recognise that one. Later keys are named in a chain of appointments, each signed
by a key of the one before. A node never gives up a link that it holds, so a key that was replaced
cannot appoint another.
"""

import hashlib
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta

from gnusnode.base.tenants import KEY_BYTES, LASTING_BYTES
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.keys import derive
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, PublicKey, decode, encode, sign, verify

DOMAIN = "/gnus/operators/1"
MAX_KEYS = 8
MAX_APPOINTMENTS = 256
MAX_BYTES = 1024

Sha256 = Annotated[bytes, Meta(min_length=32, max_length=32)]


@dataclass(frozen=True)
class Appointment:
    """Its envelope's sequence number is its place in the chain, from 1."""

    keys: Annotated[tuple[PublicKey, ...], Meta(min_length=1, max_length=MAX_KEYS)]
    # The manifests and revocations that were in force. They stay so, whichever key signed them.
    upheld: Annotated[tuple[Sha256, ...], Meta(max_length=16)]


def lasting_half(operator_key: bytes) -> bytes:
    return derive(operator_key, b"operator", size=LASTING_BYTES)


def new_swarm_key(operator: Identity) -> bytes:
    return lasting_half(operator.public_key) + secrets.token_bytes(KEY_BYTES - LASTING_BYTES)


@dataclass
class Operators:
    lasting: bytes  # the swarm key's stable half
    chain: tuple[Envelope, ...] = ()

    @property
    def appointed(self) -> tuple[bytes, ...]:
        """The keys that may sign now. None is known by value before the first appointment."""
        return _read(self.chain[-1]).keys if self.chain else ()

    def may_sign(self, key: bytes) -> bool:
        return key in self.appointed if self.chain else lasting_half(key) == self.lasting

    def accepts(self, order: Envelope) -> bool:
        """Of its signer only: the caller verifies the signature."""
        if self.may_sign(order.key):
            return True
        return bool(self.chain) and _digest(order) in _read(self.chain[-1]).upheld

    def has_lapsed(self, order: Envelope) -> bool:
        """Whether a replaced key signed it. An honest member may still hold such an order."""
        if self.accepts(order):
            return False
        first = lasting_half(order.key) == self.lasting
        return first or any(order.key in _read(link).keys for link in self.chain)

    def extended(self, chain: Sequence[Envelope]) -> "Operators":
        """With the further links of another node's chain. Raises `BadPeer`."""
        if any(mine != theirs for mine, theirs in zip(self.chain, chain, strict=False)):
            raise BadPeer("another appointment of the operator's keys than this node has")
        operators = self
        for link in chain[len(self.chain) :]:
            if not operators.may_sign(link.key) or link.sequence != len(operators.chain) + 1:
                raise BadPeer("an appointment that this swarm's operator did not sign")
            verify(link, DOMAIN, Appointment, MAX_BYTES)
            operators = replace(operators, chain=(*operators.chain, link))
        return operators

    def appoint(self, by: Identity, keys: Iterable[bytes], upheld: Iterable[Envelope]) -> Envelope:
        appointment = Appointment(tuple(keys), tuple(map(_digest, upheld)))
        return sign(by, DOMAIN, appointment, len(self.chain) + 1)


def _read(link: Envelope) -> Appointment:
    return decode(link.body, Appointment, MAX_BYTES)


def _digest(order: Envelope) -> bytes:
    return hashlib.sha256(encode(order)).digest()
