"""The edge record: a state, a token that followed it, and its accept and reject counts."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

STATE_BYTES = 8
MAX_FANOUT = 6  # edges from one state
COMMON = 0  # the family of an edge that several families verified
COPIED = 2**32 - 1  # the placeholder for a run of tokens that an answer took from its request

# An edge's `conversations` is a 32-bit Bloom filter, in which each conversation sets this many.
CONVERSATION_BITS = 4
ALL_CONVERSATIONS = 2**32 - 1


EDGES = np.dtype(
    [
        ("state", "<u8"),
        ("token", "<u4"),
        ("accepts", "<f4"),  # how often the token followed the state, as of `verified`
        ("rejects", "<f4"),  # how often another did
        ("verified", "<u4"),  # on the graph's clock, which counts answers
        ("conversations", "<u4"),
        ("family", "<u4"),
        ("kind", "u1"),
        ("depth", "u1"),  # how many tokens the state covers
    ]
)
EDGE = struct.Struct("<8sIffIIIBB")  # the same 34 bytes, one edge at a time
Edges = NDArray[np.void]


def conversation_bits(conversation: str) -> int:
    """Always the same bits, so repeats of one conversation never look like a second one."""
    order = hashlib.blake2b(conversation.encode(), digest_size=32).digest()
    return sum(1 << bit for bit in sorted(range(32), key=order.__getitem__)[:CONVERSATION_BITS])


def seen_in(edges: Edges, conversations: int) -> NDArray[np.bool_]:
    """Which edges were certainly verified in at least this many distinct conversations."""
    return np.asarray(
        np.bitwise_count(edges["conversations"]) > CONVERSATION_BITS * (conversations - 1)
    )


def decay(edges: Edges, now: int, half_life: float) -> NDArray[np.float64]:
    """2 ** (-age / half_life)."""
    return np.asarray(np.exp2(np.minimum(edges["verified"].astype(float) - now, 0) / half_life))


def decayed(edges: Edges, half_life: float) -> Edges:
    """A table's edges, each with its counts as of its state's latest visit, which comes first."""
    latest = edges[np.arange(len(edges)) - group_ranks(group_starts(edges["state"]))]
    edges = edges.copy()
    edges["accepts"] *= np.exp2((edges["verified"].astype(float) - latest["verified"]) / half_life)
    edges["rejects"] = np.maximum(latest["accepts"] + latest["rejects"] - edges["accepts"], 0)
    return edges


def expected_savings(edges: Edges) -> NDArray[np.float64]:
    """The passes that each edge may save: expected recurrences * acceptance rate."""
    accepts = edges["accepts"].astype(float)
    # A context that was seen once is less likely to recur the longer it is.
    recurrence = np.where(accepts > 1, accepts - 0.5, 1 / (2 + edges["depth"] / 2))
    return np.asarray(recurrence * accepts / (accepts + edges["rejects"] + 0.5))


def find(wanted: Edges, edges: Edges) -> NDArray[np.intp]:
    """For each of `wanted`, the row of `edges` with the same state and token, or -1."""
    if not len(edges):
        return np.full(len(wanted), -1)
    sought, keys = wanted["state"] ^ wanted["token"], edges["state"] ^ edges["token"]
    order = np.argsort(keys)
    rows = order[np.searchsorted(keys, sought, sorter=order) % len(keys)]
    return np.where(keys[rows] == sought, rows, -1)


def group_starts(*columns: NDArray[np.generic]) -> NDArray[np.bool_]:
    """In sorted columns, the rows that differ from the row before."""
    first = np.zeros(len(columns[0]), bool)
    first[:1] = True
    for column in columns:
        first[1:] |= column[1:] != column[:-1]
    return first


def group_ranks(first: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Each row's index in its group, given `group_starts`."""
    rows = np.arange(len(first))
    return np.asarray(rows - np.maximum.accumulate(np.where(first, rows, 0)))
