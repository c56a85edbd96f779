"""What a node signs with: its ed25519 key, and the sequence numbers of its messages.

Its peer id is the public key, spelt as libp2p spells it.
"""

import json
import secrets
import time
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

import base58
from nacl.bindings import crypto_core_ed25519_is_valid_point
from nacl.exceptions import CryptoError
from nacl.public import SealedBox
from nacl.signing import SigningKey, VerifyKey

from gnusnode.base.errors import StorageError
from gnusnode.base.home import Home, VersionedJsonFile, refuse_newer, replace_file

FORMAT = 1
KEY_BYTES = 32
SIGNATURE_BYTES = 64
BLOCK = 2**16  # sequence numbers reserved by one write
# An identity multihash of 36 bytes, around libp2p's protobuf for an ed25519 key of 32.
_PREFIX = bytes.fromhex("002408011220")


@lru_cache(maxsize=4096)
def peer_id_of(public_key: bytes) -> str:
    return base58.b58encode(_PREFIX + public_key).decode()


@lru_cache(maxsize=4096)
def public_key_of(peer_id: str) -> bytes:
    """Raises ValueError unless this is the id of an ed25519 key."""
    raw = base58.b58decode(peer_id)
    if len(raw) != len(_PREFIX) + KEY_BYTES or not raw.startswith(_PREFIX):
        raise ValueError(f"{peer_id!r} is not the peer id of an ed25519 key")
    return raw[len(_PREFIX) :]


def signed_by(public_key: bytes, data: bytes, signature: bytes) -> bool:
    try:
        VerifyKey(public_key).verify(data, signature)
    except CryptoError:
        return False
    return True


def can_encrypt_for(public_key: bytes) -> bool:
    """A key can be made that signs, and has no X25519 form. No honest node has one."""
    return crypto_core_ed25519_is_valid_point(public_key)


def encrypt_for(public_key: bytes, secret: bytes) -> bytes:
    """What only the owner of this key can `decrypt`."""
    return SealedBox(VerifyKey(public_key).to_curve25519_public_key()).encrypt(secret)


@dataclass(frozen=True)
class Identity:
    seed: bytes = field(repr=False, default_factory=lambda: secrets.token_bytes(KEY_BYTES))

    @cached_property
    def _key(self) -> SigningKey:
        return SigningKey(self.seed)

    @cached_property
    def public_key(self) -> bytes:
        return bytes(self._key.verify_key)

    @cached_property
    def peer_id(self) -> str:
        return peer_id_of(self.public_key)

    def sign(self, data: bytes) -> bytes:
        return self._key.sign(data).signature

    def decrypt(self, box: bytes) -> bytes | None:
        try:
            return SealedBox(self._key.to_curve25519_private_key()).decrypt(box)
        except CryptoError:
            return None


def load_identity(home: Home) -> Identity:
    """The home's identity, made on first use. Peers know a node by it, so damage is an error."""
    path = home.path / "identity.json"
    try:
        if not path.exists():
            _write_new(path)
        contents = json.loads(path.read_bytes())
        refuse_newer(path, contents["format"], FORMAT)
        identity = Identity(bytes.fromhex(contents["seed"]))
        if identity.peer_id != contents["peer_id"]:
            raise ValueError("the key does not match the peer id")
    except OSError as error:
        raise StorageError(f"Cannot use {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise StorageError(
            f"The identity in {path} is damaged. Restore the file, or delete it to get a new "
            "peer id."
        ) from None
    return identity


def renew_identity(home: Home) -> None:
    """Give the home a new identity, and keep the former one beside it. Raises OSError."""
    path = home.path / "identity.json"
    replace_file(path.with_name("identity.former.json"), path.read_bytes())
    _write_new(path)


def _write_new(path: Path) -> None:
    made = Identity()
    stored = {"format": FORMAT, "peer_id": made.peer_id, "seed": made.seed.hex()}
    replace_file(path, json.dumps(stored).encode())


class Sequencer:
    """Numbers that rise across restarts, whatever the clock says. Blocks are reserved on disk."""

    def __init__(self, home: Home) -> None:
        self._record = VersionedJsonFile(home.path / "sequence.json", dict[str, int])
        stored = (self._record.read() or {}).get("reserved", 0)
        # The clock only helps a node that has lost the record, or cannot write it.
        by_clock = min(max(int(time.time()), 0), 2**36) * BLOCK
        self._last = max(stored if stored < 2**53 else 0, by_clock)
        self._reserved = self._last

    def next(self) -> int:
        self._last += 1
        if self._last > self._reserved:
            self._reserved += BLOCK
            self._record.write({"reserved": self._reserved})
        return self._last
