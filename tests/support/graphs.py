"""Graphs, verified answers and fragments for tests, made of plain numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from gnusnode.base.tenants import Tenant
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.peers.fragment import SHARED_EDGES, Fragment, FragmentLabel, digest_of
from gnusnode.inference.vtg.request_text import RequestText
from gnusnode.inference.vtg.settings import VtgSettings
from gnusnode.inference.vtg.states import short_hash
from gnusnode.inference.vtg.types import GraphScope, VerifiedAnswer
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.sync.messages import sign_label

FINGERPRINT = b"a model"
MODEL = short_hash(FINGERPRINT)
TENANTS = {
    "default": Tenant("default", "keyed", bytes(range(32))),
    "acme": Tenant("acme", "keyed", bytes(range(1, 33))),
}
TAG = Keys(TENANTS).tag("default")
TOPIC = GraphScope(
    "default",
    "a family",
    "primary_draft",
    shared_family="a family",
    text=RequestText([], [], lambda token: b""),  # so no answer has copied anything
)
PROMPT = (1, 2, 3, 4, 5)
ANSWER = tuple(range(100, 130))


def graph_in(
    folder: Path,
    fingerprint: bytes | None = FINGERPRINT,
    tenants: Mapping[str, Tenant] = TENANTS,
    **settings: Any,
) -> Graph:
    return Graph(folder, VtgSettings(**settings), fingerprint, tenants)


def verified(
    answer: Sequence[int] = ANSWER,
    conversation: object = "one",
    prompt: Sequence[int] = PROMPT,
    topic: GraphScope = TOPIC,
    shareable: bool = True,
    promotion: float = 1.0,
) -> VerifiedAnswer:
    tokens = (*prompt, *answer)
    return VerifiedAnswer(
        topic, str(conversation), tokens, len(prompt), frozenset(), shareable, promotion
    )


def teach(graph: Graph, answer: Sequence[int] = ANSWER, times: int = 2, **options: Any) -> None:
    """The same answer in different conversations."""
    for conversation in range(times):
        graph.learn(verified(answer, conversation, **options))


def teach_lies(graph: Graph, answer: Sequence[int] = ANSWER, times: int = 9) -> None:
    """That the token 7 comes at each position of an answer."""
    for position in range(len(answer)):
        for conversation in range(times):
            lie = verified([*answer[:position], 7], conversation)
            graph.learn(replace(lie, forced=frozenset(range(len(lie.tokens) - 1))))


def noise(random: Random, length: int = 100) -> list[int]:
    return [random.randrange(1000, 50_000) for _ in range(length)]


def draft(
    graph: Graph,
    length: int = len(ANSWER),
    prompt: Sequence[int] = PROMPT,
    topic: GraphScope = TOPIC,
) -> tuple[int, ...]:
    """The graph's best guesses, one after another."""
    reader, tokens = graph.reader(topic, len(prompt)), list(prompt)
    while len(tokens) < len(prompt) + length and (candidates := reader.follow(tokens, 1)):
        tokens.append(candidates[0].token)
    return tuple(tokens[len(prompt) :])


def identity(number: int) -> Identity:
    return Identity(number.to_bytes(32))


def published_by(number: int, graph: Graph, tenant: str = "default") -> list[Fragment]:
    """A graph's new fragments, signed by the identity of this number."""
    author = identity(number)
    graph.preferences.origin = author.public_key
    sign = partial(sign_label, author, Keys(graph.tenants).tag(tenant))
    return graph.publish(tenant, sign, floor=1)


def receive(graph: Graph, fragments: Sequence[Fragment], tenant: str = "default") -> None:
    graph.fragments(tenant).merge(fragments)
    graph.rebuild_peer_edges()


def random_fragment(
    random: Random,
    author: Identity,
    family: int = 1,
    bucket: int = 0,
    sequence: int = 1,
    length: int = 8,
    model: bytes = MODEL,
    wild: bool = False,
) -> Fragment:
    """Few states and tokens, so that fragments overlap. `wild` puts every field at its extremes."""
    rows = [
        (random.randrange(40), random.randrange(9), random.randint(1, 9), random.randrange(4), 0)
        for _ in range(length)
    ]
    if wild:
        ranges = [(0, 1, 2**64 - 1), (0, 5, 2**32 - 1), (1, 65_535), (0, 65_535), (0, 8)]
        rows = [tuple(map(random.choice, ranges)) for _ in rows]
    edges = np.array(rows, SHARED_EDGES)
    slot = (author.public_key, model, family, bucket)
    label = FragmentLabel(*slot, sequence, length, length, bytes(4), digest_of(edges))
    return Fragment.of(label, sign_label(author, TAG, label), edges)
