"""One tenant's graph as a file, to carry to another device. Only the tenant's key opens it."""

import hashlib
import struct

import numpy as np
from nacl.exceptions import CryptoError
from nacl.secret import Aead

from gnusnode.errors import SettingError, StorageError
from gnusnode.tenants import Tenant
from gnusnode.vtg.edges import EDGE, EDGES, Edges
from gnusnode.vtg.graph import Graph
from gnusnode.vtg.local_edges import TableKey
from gnusnode.vtg.peers.fragment import Fragment
from gnusnode.vtg.states import short_hash
from gnusnode.vtg.table import BLOCKS
from gnusnode.vtg.types import EdgeKind

FORMAT = 1
MAX_ARCHIVE_BYTES = 1_000_000_000
_MAGIC = b"gnusnode graph\n"
_HEADER = _MAGIC + bytes([FORMAT])
_SECTION = struct.Struct("<c8sI")  # what follows, its model, its length
_OWN, _FRAGMENT = b"e", b"f"


def export_graph(graph: Graph, tenant: Tenant) -> tuple[bytes, int]:
    """The file, and how many edges it holds: the node's own, shared or not, and its peers'."""
    sections: list[bytes] = []
    count = 0
    with graph.lock:
        for space, table in list(graph.own.tables.items()):
            if space[:2] == (tenant.name, short_hash(tenant.salt)) and len(table):
                edges = np.concatenate([table.block(block) for block in range(BLOCKS)])
                edges["verified"] = graph.own.now - edges["verified"]  # an age suits any clock
                sections += _SECTION.pack(_OWN, space.model, edges.nbytes), edges.tobytes()
                count += len(edges)
        for each in graph.peer_graph.holdings.get(tenant.name, ()):
            if each.label.origin != graph.peer_graph.interest.origin:
                sections += _SECTION.pack(_FRAGMENT, each.label.model, len(each.data)), each.data
                count += each.label.length
    return _HEADER + bytes(_cipher(tenant).encrypt(b"".join(sections), _HEADER)), count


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


def import_edges(graph: Graph, tenant: Tenant, by_model: dict[bytes, Edges]) -> None:
    """The operator vouches for them, so they weigh as the node's own. But the node signs only
    what it verified itself, so they come without witnesses.
    """
    for model, edges in by_model.items():
        when = graph.own.now - edges["verified"].astype(np.int64)
        for count in ("accepts", "rejects"):  # an age beyond this node's clock fades at once
            edges[count] *= np.exp2(np.minimum(when, 0) / graph.own.half_life)
        edges["verified"], edges["witnesses"] = np.maximum(when, 0), 0
        graph.absorb(TableKey(tenant.name, short_hash(tenant.salt), model), edges)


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
