"""What the swarm's and the tenants' keys are used for. No I/O."""

import hashlib
import hmac
from collections.abc import Collection, Mapping

from nacl.exceptions import CryptoError
from nacl.secret import Aead

from gnusnode.base.tenants import KEY_BYTES, LASTING_BYTES, Tenant
from gnusnode.swarm.protocol.wire import BadPeer

SEAL_OVERHEAD = Aead.NONCE_SIZE + Aead.MACBYTES
PROOF_BYTES = 16


def derive(key: bytes, purpose: bytes, data: bytes = b"", size: int = 32) -> bytes:
    return hashlib.blake2b(purpose + b"\0" + data, key=key, digest_size=size).digest()


def rotate(key: bytes, secret: bytes) -> bytes:
    """A key after a revocation. It takes both the old key and the secret to work it out."""
    stable = key[:LASTING_BYTES]
    return stable + derive(secret, b"rotate", stable, KEY_BYTES - LASTING_BYTES)


def prove(key: bytes, subject: str, prover: str, verifier: str) -> bytes:
    """Noise has proved who the two peers are, so a proof that names them needs no nonce."""
    return derive(key, b"proof", f"{prover}\0{verifier}\0{subject}".encode(), PROOF_BYTES)


class Keys:
    """The keys as they are now. A revocation changes them while the node runs."""

    def __init__(self, tenants: Mapping[str, Tenant], swarm_key: bytes | None = None) -> None:
        # A private tenant has no entry, so nothing of it can be sealed or proved.
        self.tenants = {name: each for name, each in tenants.items() if each.scope != "private"}
        self.secret: bytes | None = None  # that of the latest revocation
        self._swarm_key = swarm_key
        self._by_tag = {self.tag(name): name for name in self.tenants}

    @property
    def swarm_key(self) -> bytes | None:
        return self._swarm_key and self._current(self._swarm_key)

    def tenant_key(self, tenant: str) -> bytes:
        held = self.tenants[tenant]
        return held.key if held.scope == "public" else self._current(held.key)

    def tag(self, tenant: str) -> bytes:
        """Stands for a tenant on the wire: 8 bytes that only holders of its key can read."""
        return derive(self.tenants[tenant].salt, b"tag", size=8)

    def tenant_tagged(self, tag: bytes) -> str | None:
        return self._by_tag.get(tag)

    def seal(self, tenant: str, plain: bytes, context: bytes = b"") -> bytes:
        """Seal when sending, not when storing: what a revoked key sealed no longer opens."""
        return bytes(self._cipher(tenant).encrypt(plain, context))

    def unseal(self, tenant: str, sealed: bytes, context: bytes = b"") -> bytes:
        try:
            return self._cipher(tenant).decrypt(sealed, context)
        except CryptoError:
            raise BadPeer("data that the tenant's key does not open") from None

    def proofs(self, prover: str, verifier: str) -> tuple[bytes, ...]:
        """One for each tenant that this node shares, in an order that tells nothing."""
        return tuple(sorted(self._proof(name, prover, verifier) for name in self.tenants))

    def proved(self, proofs: Collection[bytes], prover: str, verifier: str) -> frozenset[str]:
        """The tenants whose key both this node and the prover hold."""
        expected = {name: self._proof(name, prover, verifier) for name in self.tenants}
        return frozenset(
            name
            for name, right in expected.items()
            if any(hmac.compare_digest(right, proof) for proof in proofs)
        )

    def _current(self, key: bytes) -> bytes:
        return rotate(key, self.secret) if self.secret else key

    def _cipher(self, tenant: str) -> Aead:
        return Aead(derive(self.tenant_key(tenant), b"seal", tenant.encode()))

    def _proof(self, tenant: str, prover: str, verifier: str) -> bytes:
        return prove(self.tenant_key(tenant), f"tenant {tenant}", prover, verifier)
