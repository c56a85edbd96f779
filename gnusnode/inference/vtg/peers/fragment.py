"""The fragment format.

The signature covers the label, and the label holds a hash of the edges. `protocols/sync.md` gives
the bytes.
"""

import hashlib
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gnusnode.inference.vtg.edges import Edges
from gnusnode.inference.vtg.types import EdgeKind

MAX_EDGES = 512
MAX_BUCKETS = 32  # for one origin and family
# Sequences start here. Releases before 0.3 numbered theirs lower, and put copied text in them.
FIRST_SEQUENCE = 2**52

LABEL = struct.Struct("<32s8sIBQHH4s16s")
SLOT_BYTES = 45  # a label begins with its slot
SIGNATURE_BYTES = 64
SHARED_EDGES = np.dtype(
    [("state", "<u8"), ("token", "<u4"), ("accepts", "<u2"), ("rejects", "<u2"), ("kind", "u1")]
)
MAX_FRAGMENT_BYTES = LABEL.size + SIGNATURE_BYTES + MAX_EDGES * SHARED_EDGES.itemsize

Slot = tuple[bytes, bytes, int, int]  # origin, model, family, bucket


class FragmentLabel(NamedTuple):
    """A fragment's header: enough for a node to decide whether to fetch it."""

    origin: bytes  # an ed25519 public key
    model: bytes
    family: int
    bucket: int
    sequence: int
    length: int  # edges in this fragment
    extent: int  # edges in all the origin's buckets of this family
    traits: bytes  # a byte each for the origin's roles, policy, device class and verifiers
    digest: bytes

    @property
    def slot(self) -> Slot:
        return self[:4]

    @property
    def version(self) -> tuple[int, bytes]:
        """The higher replaces the lower. An origin that signs twice cannot split the swarm."""
        return self.sequence, self.pack()

    @property
    def size(self) -> int:
        return LABEL.size + SIGNATURE_BYTES + self.length * SHARED_EDGES.itemsize

    def pack(self) -> bytes:
        return LABEL.pack(*self)

    @classmethod
    def unpack_all(cls, data: bytes) -> list["FragmentLabel"]:
        """Raises ValueError."""
        if len(data) % LABEL.size:
            raise ValueError("a label is cut short")
        labels = list(map(cls._make, LABEL.iter_unpack(data)))
        for label in labels:
            if label.bucket >= MAX_BUCKETS or label.length > MAX_EDGES or label.sequence >= 2**53:
                raise ValueError("a label is out of range")
        return labels


@dataclass(frozen=True, slots=True)
class Fragment:
    """A small, immutable set of edges that one node verified and signed."""

    label: FragmentLabel
    data: bytes  # the label, the signature, the edges

    @classmethod
    def of(cls, label: FragmentLabel, signature: bytes, edges: Edges) -> "Fragment":
        return cls(label, label.pack() + signature + edges.tobytes())

    @classmethod
    def unpack(cls, data: bytes) -> "Fragment":
        """Checks all but the signature. Raises ValueError."""
        labels = FragmentLabel.unpack_all(data[: LABEL.size])
        if not labels or labels[0].size != len(data):
            raise ValueError("a fragment is not as long as its label says")
        fragment = cls(labels[0], data)
        edges = fragment.edges
        if digest_of(edges) != fragment.label.digest:
            raise ValueError("a fragment's edges are not those of its label")
        if len(edges) and (edges["kind"].max() >= len(EdgeKind) or not edges["accepts"].all()):
            raise ValueError("a fragment has an edge of no known kind, or never accepted")
        return fragment

    @property
    def signature(self) -> bytes:
        return self.data[LABEL.size : LABEL.size + SIGNATURE_BYTES]

    @property
    def edges(self) -> Edges:
        return np.frombuffer(self.data, SHARED_EDGES, offset=LABEL.size + SIGNATURE_BYTES)


def digest_of(edges: Edges) -> bytes:
    return hashlib.blake2b(edges.tobytes(), digest_size=16).digest()
