"""Revocation: an operator's signed order to replace every key, for everyone but some.

A revocation holds one new secret, encrypted for each member that stays. Every key's second half is
derived from that secret (`keys.rotate`). Of revocations that were made without knowledge of each
other, the highest gives the secret, and all of them shut their devices out.
"""

import hashlib
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated

import structlog
from msgspec import Meta
from nacl.exceptions import CryptoError
from nacl.secret import Aead

from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.base.limits import MAX_PEERS
from gnusnode.base.tenants import KEY_BYTES, LASTING_BYTES
from gnusnode.swarm.membership.operators import Operators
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
MAX_HELD = 8  # revocations

Box = Annotated[bytes, Meta(max_length=96)]


@dataclass(frozen=True)
class Revocation:
    """A signed order to replace the keys. Its envelope's sequence number is its epoch."""

    revoked: Annotated[tuple[PublicKey, ...], Meta(max_length=MAX_PEERS)]
    kept: Annotated[tuple[tuple[PublicKey, Box], ...], Meta(max_length=MAX_PEERS + 1)]
    for_invited: Box  # the secret under the new swarm key, for devices that join later


def issue(
    operator: Identity, lasting: bytes, epoch: int, kept: Collection[str], revoked: Collection[str]
) -> Envelope:
    """`lasting` is the swarm key's stable half."""
    secret = secrets.token_bytes(KEY_BYTES)
    staying = [public_key_of(peer_id) for peer_id in sorted(set(kept) - set(revoked))]
    swarm_key = rotate(lasting, secret)
    revocation = Revocation(
        revoked=tuple(public_key_of(peer_id) for peer_id in sorted(revoked)),
        kept=tuple((key, encrypt_for(key, secret)) for key in staying if can_encrypt_for(key)),
        for_invited=bytes(_cipher(swarm_key).encrypt(secret)),
    )
    return sign(operator, DOMAIN, revocation, epoch)


def rank(envelope: Envelope | None) -> tuple[int, bytes]:
    """Orders revocations by epoch, then by hash. The highest gives the keys."""
    if envelope is None:
        return 0, b""
    return envelope.sequence, hashlib.sha256(envelope.body).digest()[:8]


@dataclass(frozen=True)
class StoredDecrees:
    """The contents of `decree.json`, in hex."""

    decree: str = ""  # the highest revocation
    secret: str = ""
    others: tuple[str, ...] = ()
    appointments: tuple[str, ...] = ()


class RevocationStore:
    """Holds the operator's keys and the revocations in force, and keeps `keys` in step."""

    def __init__(self, home: Home, identity: Identity, keys: Keys) -> None:
        self.operators = Operators((keys.swarm_key or b"")[:LASTING_BYTES])
        self.held: dict[Envelope, Revocation] = {}  # the highest first
        self.revoked: frozenset[str] = frozenset()
        self.kept: frozenset[str] = frozenset()  # by the highest
        self.digest = b""  # of all that it holds
        self.saved = True
        self._identity = identity
        self._keys = keys
        self._key_in_file = keys.swarm_key
        self._record = VersionedJsonFile(home.path / "decree.json", StoredDecrees)
        if stored := self._record.read():
            try:
                revocations = _from_hex([stored.decree, *stored.others])
                self._merge(
                    revocations, _from_hex(stored.appointments), bytes.fromhex(stored.secret)
                )
            except (BadPeer, ValueError) as error:
                log.warning("stored revocation not used", cause=str(error))

    @property
    def latest(self) -> Envelope | None:
        return next(iter(self.held), None)

    def adopt(self, *revocations: Envelope, appointments: Sequence[Envelope] = ()) -> bool:
        """Returns whether any was news. Raises `BadPeer`, and then nothing has changed."""
        before = self.digest
        self._merge(revocations, appointments, self._keys.secret)
        if self.digest == before:
            return False
        self.saved = False
        self.save()
        epoch, keys = rank(self.latest)[0], len(self.operators.chain)
        log.info("keys replaced", epoch=epoch, revoked=len(self.revoked), appointments=keys)
        return True

    def save(self) -> None:
        """Call it again from time to time: the disk may have been full."""
        if not self.saved:
            highest, *others = [encode(each).hex() for each in self.held] or [""]
            chain = tuple(encode(each).hex() for each in self.operators.chain)
            secret = (self._keys.secret or b"").hex()
            self.saved = self._record.write(StoredDecrees(highest, secret, tuple(others), chain))

    def _merge(
        self, envelopes: Sequence[Envelope], chain: Sequence[Envelope], former_secret: bytes | None
    ) -> None:
        operators = self.operators.extended(chain)
        known = {
            each: self.held.get(each) or _open(each, operators)
            for each in (*self.held, *envelopes)
            if not operators.has_lapsed(each)
        }
        self.operators.chain, self.held = operators.chain, {}
        revoked: set[bytes] = set()
        for envelope in sorted(known, key=rank, reverse=True):
            adds_some = not revoked.issuperset(known[envelope].revoked)
            if not self.held or (adds_some and len(self.held) < MAX_HELD):
                self.held[envelope] = known[envelope]
                revoked.update(known[envelope].revoked)
        highest = next(iter(self.held.values()), None)
        self.revoked = frozenset(map(peer_id_of, revoked))
        self.kept = frozenset(peer_id_of(key) for key, _ in (highest.kept if highest else ()))
        # A device that was left out must not fall back to keys older than those it had.
        self._keys.secret = (self._secret_of(highest) or former_secret or None) if highest else None
        signatures = b"".join(each.signature for each in (*operators.chain, *self.held))
        self.digest = signatures and hashlib.sha256(signatures).digest()[:16]

    def _secret_of(self, revocation: Revocation) -> bytes | None:
        if box := dict(revocation.kept).get(self._identity.public_key):
            return self._identity.decrypt(box)
        try:
            return _cipher(self._key_in_file or b"").decrypt(revocation.for_invited)
        except CryptoError:
            return None


def _open(envelope: Envelope, operators: Operators) -> Revocation:
    if not operators.accepts(envelope):
        raise BadPeer("a revocation that this swarm's operator did not sign")
    return verify(envelope, DOMAIN, Revocation, MAX_DECREE_BYTES)


def _from_hex(texts: Sequence[str]) -> list[Envelope]:
    return [decode(bytes.fromhex(each), Envelope, MAX_DECREE_BYTES) for each in texts if each]


def _cipher(swarm_key: bytes) -> Aead:
    return Aead(derive(swarm_key, b"decree"))
