"""One tenant's graph as a file, to carry to another device. Only the tenant's key opens it."""

import hashlib
import struct
from pathlib import Path

import numpy as np
from nacl.exceptions import CryptoError
from nacl.secret import Aead

from gnusnode.base.errors import SettingError, StorageError
from gnusnode.base.tenants import Tenant
from gnusnode.inference.vtg.edges import EDGE, EDGES, Edges
from gnusnode.inference.vtg.peers.fragment import Fragment
from gnusnode.inference.vtg.types import EdgeKind

FORMAT = 1
MAX_ARCHIVE_BYTES = 1_000_000_000
_MAGIC = b"gnusnode graph\n"
_HEADER = _MAGIC + bytes([FORMAT])
_SECTION = struct.Struct("<c8sI")  # what follows, its model, its length
_OWN, _FRAGMENT = b"e", b"f"


def pack_archive(tenant: Tenant, by_model: dict[bytes, Edges], fragments: list[Fragment]) -> bytes:
    sections = [(_OWN, model, edges.tobytes()) for model, edges in by_model.items()]
    sections += [(_FRAGMENT, each.label.model, each.data) for each in fragments]
    plain = b"".join(_SECTION.pack(what, model, len(data)) + data for what, model, data in sections)
    return _HEADER + bytes(_cipher(tenant).encrypt(plain, _HEADER))


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def open_archive(data: bytes, tenant: Tenant) -> tuple[dict[bytes, Edges], list[Fragment]]:
    """Edges by model, and fragments whose signatures are yet to be checked."""
    if not data.startswith(_MAGIC) or len(data) <= len(_HEADER):
        raise StorageError("That file is not from `gnusnode vtg export`.")
    if data[len(_MAGIC)] > FORMAT:
        raise StorageError(
            f"That export has format {data[len(_MAGIC)]}, from a newer gnusnode; this one reads "
            f"up to {FORMAT}. Upgrade."
        )
    try:
        return _sections(_cipher(tenant).decrypt(data[len(_HEADER) :], _HEADER))
    except CryptoError:
        raise SettingError(
            f"That export is damaged, or was not made for the tenant {tenant.name!r} with this "
            "node's key. Both devices need the same swarm.key_file, or the tenant's key_file."
        ) from None
    except (ValueError, struct.error) as error:
        raise StorageError(f"That export is malformed: {error}.") from None


def _cipher(tenant: Tenant) -> Aead:
    """From the salt, since a device invited after a revocation has another key in its file."""
    return Aead(hashlib.blake2b(key=tenant.salt, person=b"export", digest_size=32).digest())


def _sections(data: bytes) -> tuple[dict[bytes, Edges], list[Fragment]]:
    by_model, fragments, at = {}, [], 0
    while at < len(data):
        what, model, length = _SECTION.unpack_from(data, at)
        at += _SECTION.size + length
        if what == _FRAGMENT:
            fragments.append(Fragment.unpack(data[at - length : at]))
        else:
            by_model[model] = _checked(np.frombuffer(data, EDGES, length // EDGE.size, at - length))
    return by_model, fragments


def _checked(edges: Edges) -> Edges:
    """Anyone can write a public tenant's export."""
    counts = np.concatenate([edges["accepts"], edges["rejects"]])
    if not ((counts >= 0) & (counts < 1e9)).all() or (edges["kind"] >= len(EdgeKind)).any():
        raise ValueError("an edge is out of range")
    return edges.copy()
