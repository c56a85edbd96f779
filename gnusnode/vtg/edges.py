"""The one edge format: a state, a token that followed it, and how that has gone."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

STATE_BYTES = 8
MAX_FANOUT = 6  # edges from one state
COMMON = 0  # the family of an edge that several families verified

# A conversation marks this many of an edge's 32 witness bits.
WITNESS_BITS = 4
ALL_WITNESSES = 2**32 - 1


EDGES = np.dtype(
    [
        ("state", "<u8"),
        ("token", "<u4"),
        ("accepts", "<f4"),  # how often the token followed the state, as of `verified`
        ("rejects", "<f4"),  # how often another did
        ("verified", "<u4"),  # on the graph's clock, which counts answers
        ("witnesses", "<u4"),
        ("family", "<u4"),
        ("kind", "u1"),
        ("depth", "u1"),  # how many tokens the state covers
    ]
)
EDGE = struct.Struct("<8sIffIIIBB")  # the same 34 bytes, one edge at a time
Edges = NDArray[np.void]


def witness(conversation: str) -> int:
    """Bits that stand for a conversation. No number of repeats can look like a second one."""
    order = hashlib.blake2b(conversation.encode(), digest_size=32).digest()
    return sum(1 << bit for bit in sorted(range(32), key=order.__getitem__)[:WITNESS_BITS])


def witnessed(edges: Edges, conversations: int) -> NDArray[np.bool_]:
    """Which edges have more witness bits than fewer conversations could have set."""
    return np.asarray(np.bitwise_count(edges["witnesses"]) > WITNESS_BITS * (conversations - 1))


def fading(edges: Edges, now: int, half_life: float) -> NDArray[np.float64]:
    return np.asarray(np.exp2(np.minimum(edges["verified"].astype(float) - now, 0) / half_life))


def settled(edges: Edges, half_life: float) -> Edges:
    """A table's edges, each with its counts as of its state's latest visit, which comes first."""
    latest = edges[np.arange(len(edges)) - places(starts(edges["state"]))]
    edges = edges.copy()
    edges["accepts"] *= np.exp2((edges["verified"].astype(float) - latest["verified"]) / half_life)
    edges["rejects"] = np.maximum(latest["accepts"] + latest["rejects"] - edges["accepts"], 0)
    return edges


def worth(edges: Edges) -> NDArray[np.float64]:
    """The passes that each edge may save: how often it will be met, times how often it is right.

    Edges are all one size, so this is also their worth per byte.
    """
    accepts = edges["accepts"].astype(float)
    # A context that was seen once comes back the less often the longer it is.
    recurrence = np.where(accepts > 1, accepts - 0.5, 1 / (2 + edges["depth"] / 2))
    return np.asarray(recurrence * accepts / (accepts + edges["rejects"] + 0.5))


def starts(*columns: NDArray[np.generic]) -> NDArray[np.bool_]:
    """In sorted columns, the rows that differ from the row before."""
    first = np.zeros(len(columns[0]), bool)
    first[:1] = True
    for column in columns:
        first[1:] |= column[1:] != column[:-1]
    return first


def places(first: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Each row's place in its group, given `starts`."""
    rows = np.arange(len(first))
    return np.asarray(rows - np.maximum.accumulate(np.where(first, rows, 0)))
