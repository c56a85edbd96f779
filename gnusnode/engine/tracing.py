"""Drafting again along a finished answer, to record what any policy would have had to work with."""

import itertools
import time
from dataclasses import replace
from typing import Literal

from gnusnode.engine.draft import Drafting, Node, Stem
from gnusnode.engine.sequence import Sequence
from gnusnode.engine.speculator import Speculator, situation_of
from gnusnode.policy.decisions import MAX_BLOCK, MAX_BRANCHES, Decisions
from gnusnode.policy.outcome import Account
from gnusnode.policy.replay import replay
from gnusnode.policy.trace import Link, Stop, Trace

# Another policy may trust a guess that this one would never draw.
FLOOR = 0.08
STATE_LENGTHS = (1, 2, 4, 8)


def shadow_of(sequence: Sequence, speculator: Speculator) -> Account | None:
    """In shadow mode (§24.15.1), what speculation would have done for this answer."""
    if sequence.request.speculation != "shadow":
        return None
    trace = trace_of(sequence, speculator, learn=sequence.request.learn)
    return replay(trace, sequence.decisions, speculator.costs)


def trace_of(sequence: Sequence, speculator: Speculator, *, learn: bool = False) -> Trace:
    """Call it before the graph learns the answer, or the graph would seem to know it."""
    began = time.thread_time()
    request, output = sequence.request, sequence.output
    free = [index for index in range(len(output.ids)) if index not in output.forced]

    def open_with(head: Literal["role", "general"], learn: bool) -> Drafting:
        decisions = replace(sequence.decisions, drafters=frozenset(request.drafters), head=head)
        return speculator.open(
            request, _unpruned(decisions), sequence.rule, output.limit, learn=learn
        )

    drafting = open_with("role", learn)
    stops = _stops(drafting, sequence, free)
    general = _stops(open_with("general", False), sequence, free) if drafting.panel.neural else ()
    tokens, start = sequence.tokens, len(request.prompt)
    # A trace never leaves this process, so the process's own hash salt will do.
    salt = hash(request.topic.tenant)
    return Trace(
        tenant=request.topic.tenant,
        situation=situation_of(request),
        stops=stops,
        guess_ms=drafting.panel.guess_ms,
        states=tuple(
            tuple(hash((salt, *tokens[max(start + i - n, 0) : start + i])) for n in STATE_LENGTHS)
            for i in free
        ),
        follows=tuple(hash((salt, output.ids[i])) for i in free),
        general=general,
        ms=1000 * (time.thread_time() - began),
    )


def _unpruned(decisions: Decisions) -> Decisions:
    return replace(
        decisions, trust={}, depth=MAX_BLOCK, threshold=0, width=MAX_BLOCK, branches=MAX_BRANCHES
    )


def _stops(drafting: Drafting, sequence: Sequence, free: list[int]) -> tuple[Stop, ...]:
    answer, stops, root = sequence.output.ids, [], Stem()
    for chosen, index in itertools.pairwise([-1, *free]):
        drafting.follow(answer[:index], sequence.hidden.get(chosen), chosen)
        nodes = list(drafting.grow(root, FLOOR, MAX_BRANCHES))
        right = _right(root, answer[index : free[-1]])
        stops.append(Stop(index - chosen, _links(nodes, right)))
        root.learn(answer[index])
        # Lookups would say the same again from one token on. A network has a new state there.
        root = right[0] if right and not drafting.panel.neural else Stem()
    return tuple(stops)


def _right(stem: Stem, answer: list[int]) -> list[Node]:
    """The guesses under `stem` that the answer bears out."""
    right: list[Node] = []
    at = 0
    while node := next(
        (node for node in stem.children or () if tuple(answer[at : at + node.rows]) == node.tokens),
        None,
    ):
        right.append(node)
        stem, at = node, at + node.rows
    return right


def _links(nodes: list[Node], right: list[Node]) -> tuple[Link, ...]:
    places: dict[Stem, int] = {node: place for place, node in enumerate(nodes)}
    borne_out = set(right)
    links = []
    for node in nodes:
        claim = node.claim
        seconded = (
            (other.drafter, other.estimate.odds)
            for other in node.parent.claims
            if other.drafter != claim.drafter and other.guess.token == claim.guess.token
        )
        links.append(
            Link(
                parent=places.get(node.parent, -1),
                drafter=claim.drafter,
                odds=claim.estimate.odds,
                rows=node.rows,
                right=node in borne_out,
                seconded=next(seconded, None),
            )
        )
    return tuple(links)
