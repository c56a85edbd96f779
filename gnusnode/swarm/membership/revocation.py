"""Revocation: an operator's signed order to replace every key, for everyone but some.

The swarm key's stable half is a hash of the operator's public key, so a key file is all that a
device needs to recognise its operator. A revocation holds one new secret, encrypted for each member
that stays. Every key's second half is derived from that secret (`keys.rotate`).
"""

import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

import structlog
from msgspec import Meta
from nacl.exceptions import CryptoError
from nacl.secret import Aead

from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.base.limits import MAX_PEERS
from gnusnode.base.tenants import KEY_BYTES, LASTING_BYTES
from gnusnode.swarm.protocol.identity import (
    Identity,
    can_encrypt_for,
    encrypt_for,
    peer_id_of,
    public_key_of,
)
from gnusnode.swarm.protocol.keys import Keys, derive, rotate
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, PublicKey, decode, encode, sign, verify

log = structlog.get_logger()

DOMAIN = "/gnus/decree/1"
MAX_DECREE_BYTES = 700_000

Box = Annotated[bytes, Meta(max_length=96)]


@dataclass(frozen=True)
class Revocation:
    """A signed order to replace the keys. Its envelope's sequence number is its epoch."""

    revoked: Annotated[tuple[PublicKey, ...], Meta(max_length=MAX_PEERS)]
    kept: Annotated[tuple[tuple[PublicKey, Box], ...], Meta(max_length=MAX_PEERS + 1)]
    for_invited: Box  # the secret under the new swarm key, for devices that join later


def lasting_half(operator_key: bytes) -> bytes:
    return derive(operator_key, b"operator", size=LASTING_BYTES)


def new_swarm_key(operator: Identity) -> bytes:
    return lasting_half(operator.public_key) + secrets.token_bytes(KEY_BYTES - LASTING_BYTES)


def issue(
    operator: Identity, epoch: int, kept: Collection[str], revoked: Collection[str]
) -> Envelope:
    secret = secrets.token_bytes(KEY_BYTES)
    staying = [public_key_of(peer_id) for peer_id in sorted(set(kept) - set(revoked))]
    swarm_key = rotate(lasting_half(operator.public_key), secret)
    revocation = Revocation(
        revoked=tuple(public_key_of(peer_id) for peer_id in sorted(revoked)),
        kept=tuple((key, encrypt_for(key, secret)) for key in staying if can_encrypt_for(key)),
        for_invited=bytes(_cipher(swarm_key).encrypt(secret)),
    )
    return sign(operator, DOMAIN, revocation, epoch)


def rank(envelope: Envelope | None) -> tuple[int, bytes]:
    """Orders revocations by epoch, then by hash. The highest is in force."""
    if envelope is None:
        return 0, b""
    return envelope.sequence, hashlib.sha256(envelope.body).digest()[:8]


class RevocationStore:
    """Holds the latest revocation, and keeps `keys` in step with it."""

    def __init__(self, home: Home, identity: Identity, keys: Keys) -> None:
        self.latest: Envelope | None = None
        self.revoked: frozenset[str] = frozenset()
        self.kept: frozenset[str] = frozenset()
        self._identity = identity
        self._keys = keys
        self._key_in_file = keys.swarm_key
        self._record = VersionedJsonFile(home.path / "decree.json", dict[str, str])
        self._unsaved = False
        if stored := self._record.read():
            try:
                envelope = decode(bytes.fromhex(stored["decree"]), Envelope, MAX_DECREE_BYTES)
                self._apply(envelope, self._check(envelope), bytes.fromhex(stored["secret"]))
            except (BadPeer, KeyError, ValueError) as error:
                log.warning("stored revocation not used", cause=str(error))

    def adopt(self, envelope: Envelope) -> bool:
        """Applies a revocation if it outranks the one held. Returns whether it did."""
        revocation = self._check(envelope)
        if rank(envelope) <= rank(self.latest):
            return False
        self._apply(envelope, revocation, self._keys.secret)
        self._unsaved = True
        self.save()
        log.info("keys replaced", epoch=envelope.sequence, revoked=len(self.revoked))
        return True

    def save(self) -> None:
        """Call it again from time to time: the disk may have been full."""
        if self._unsaved:
            stored = {
                "decree": encode(self.latest).hex(),
                "secret": (self._keys.secret or b"").hex(),
            }
            self._unsaved = not self._record.write(stored)

    def _check(self, envelope: Envelope) -> Revocation:
        if lasting_half(envelope.key) != (self._key_in_file or b"")[:LASTING_BYTES]:
            raise BadPeer("a revocation that this swarm's operator did not sign")
        return verify(envelope, DOMAIN, Revocation, MAX_DECREE_BYTES)

    def _apply(
        self, envelope: Envelope, revocation: Revocation, former_secret: bytes | None
    ) -> None:
        self.latest = envelope
        self.revoked = frozenset(map(peer_id_of, revocation.revoked))
        self.kept = frozenset(peer_id_of(key) for key, _ in revocation.kept)
        # A device that was left out must not fall back to keys older than those it had.
        self._keys.secret = self._secret_of(revocation) or former_secret or None

    def _secret_of(self, revocation: Revocation) -> bytes | None:
        if box := dict(revocation.kept).get(self._identity.public_key):
            return self._identity.decrypt(box)
        try:
            return _cipher(self._key_in_file or b"").decrypt(revocation.for_invited)
        except CryptoError:
            return None


def _cipher(swarm_key: bytes) -> Aead:
    return Aead(derive(swarm_key, b"decree"))
