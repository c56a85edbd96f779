"""Bytes to typed messages and back. No I/O.

A message is a frozen dataclass, sent as a msgpack map. Its annotations are its checks: bound each
field with `Annotated[..., Meta(...)]`, and raise ValueError in `__post_init__` for the rest.
Unknown fields are skipped, so that a later release can add some.
"""

from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from gnusnode.base.errors import GnusError
from gnusnode.swarm.protocol.identity import (
    KEY_BYTES,
    SIGNATURE_BYTES,
    Identity,
    peer_id_of,
    signed_by,
)

T = TypeVar("T")

MAX_CAUSE = 200

Count = Annotated[int, Meta(ge=0, lt=2**53)]  # exact in JavaScript too
Name = Annotated[str, Meta(max_length=128, pattern=r"\A[ -~]*\Z")]  # safe to log and to print
Tag = Annotated[bytes, Meta(min_length=8, max_length=8)]  # of a tenant: see `Keys.tag`
PublicKey = Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Signature = Annotated[bytes, Meta(min_length=SIGNATURE_BYTES, max_length=SIGNATURE_BYTES)]


class BadPeer(GnusError):
    """A peer sent what no honest node sends. The peer is penalized for it."""


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes, kind: type[T], max_bytes: int) -> T:
    if len(data) > max_bytes:
        raise BadPeer(f"a message of {len(data)} bytes, where {max_bytes} is the limit")
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError, ValueError, OverflowError) as error:
        # The error may quote the peer, so it is escaped and cut.
        raise BadPeer(f"a malformed message: {ascii(str(error))[1:-1][:MAX_CAUSE]}") from None


def printable(text: str) -> str:
    """The nearest `Name` to some text that the operator chose, such as a model's file name."""
    return "".join(letter if " " <= letter <= "~" else "?" for letter in text)[:128]


@dataclass(frozen=True)
class Envelope:
    """A message that anyone can pass on and nobody can alter. It nests in other messages."""

    key: PublicKey
    sequence: Count
    body: bytes
    signature: Signature

    @property
    def signer(self) -> str:
        return peer_id_of(self.key)


def sign(identity: Identity, domain: str, message: object, sequence: int = 0) -> Envelope:
    """`domain` says what the message is, so that its signature is good for nothing else."""
    body = encode(message)
    signature = identity.sign(_signed_bytes(domain, sequence, body))
    return Envelope(identity.public_key, sequence, body, signature)


def verify(envelope: Envelope, domain: str, kind: type[T], max_bytes: int) -> T:
    signed = _signed_bytes(domain, envelope.sequence, envelope.body)
    if not signed_by(envelope.key, signed, envelope.signature):
        raise BadPeer(f"a wrong signature on {domain}")
    return decode(envelope.body, kind, max_bytes)


def _signed_bytes(domain: str, sequence: int, body: bytes) -> bytes:
    return b"gnus signed\0" + domain.encode() + b"\0" + sequence.to_bytes(8, "big") + body
