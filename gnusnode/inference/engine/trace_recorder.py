"""Drafting again along a finished answer, to record what any policy would have had to work with."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gnusnode.base.constants import DRAFTERS, DrafterName
from gnusnode.inference.drafters.drafter import NEURAL
from gnusnode.inference.engine.sequence import Sequence
from gnusnode.inference.engine.speculation.draft_tree import DraftBuilder, DraftNode, DraftPosition
from gnusnode.inference.engine.speculation.ensemble import DrafterTimer
from gnusnode.inference.engine.speculation.speculator import Speculator, situation_of
from gnusnode.inference.policy.decisions import MAX_BLOCK, MAX_BRANCHES, Decisions
from gnusnode.inference.policy.outcome import SpeculationStats
from gnusnode.inference.policy.replay.single import DENOISER, replay
from gnusnode.inference.policy.replay.trace import Trace, TracedGuess, TracedPosition

# Another policy may trust a guess that this one would never draw.
FLOOR = 0.08
# Traced in one answer. Tracing delays the next request, and for longer where it asks heads.
MAX_POSITIONS, MAX_HEAD_POSITIONS = 192, 64
PROBE_POSITIONS = 4  # enough to tell whether two choices of heads differ
STATE_LENGTHS = (1, 2, 4, 8)


def shadow_of(sequence: Sequence, speculator: Speculator) -> SpeculationStats | None:
    """In shadow mode (§24.15.1), what speculation would have done for this answer."""
    if sequence.request.speculation != "shadow":
        return None
    # Only this policy is replayed, so no other drafter may hide or change its guesses.
    trace = _trace(sequence, speculator, sequence.decisions, learn=sequence.request.learn)
    return replay(trace, sequence.decisions, speculator.costs)


def record_trace(sequence: Sequence, speculator: Speculator, idle: Callable[[], bool]) -> None:
    """Call it before the graph learns the answer, or the graph would seem to know it."""
    if not speculator.wants_trace(sequence.request):
        return
    began, unpruned = time.thread_time(), _unpruned(sequence.decisions)
    if not speculator.has_any(NEURAL, sequence.request, unpruned):
        trace = _trace(sequence, speculator, unpruned, MAX_POSITIONS)
    elif sequence.keeps_hidden:
        trace = _with_heads(sequence, speculator, unpruned)
    else:
        return  # None was wanted when this answer began. The next will keep its states.
    ms = 1000 * (time.thread_time() - began)
    speculator.policy_service.record(replace(trace, ms=ms, held_up=not idle()))


def _with_heads(sequence: Sequence, speculator: Speculator, decisions: Decisions) -> Trace:
    draft = partial(_trace, sequence, speculator, most=MAX_HEAD_POSITIONS)
    role_heads = replace(decisions, drafters=decisions.drafters - {DENOISER})
    general = replace(role_heads, head="general")
    trace = draft(role_heads)
    probe = partial(draft, most=PROBE_POSITIONS)
    if probe(general).positions != probe(role_heads).positions:
        trace = replace(trace, general=draft(general).positions)
    if speculator.has_any([DENOISER], sequence.request, decisions):
        denoised = draft(decisions)
        trace = replace(trace, denoised=denoised.positions, guess_ms=denoised.guess_ms)
    lookups = replace(decisions, drafters=decisions.drafters - NEURAL)
    return replace(trace, lookups=draft(lookups).positions)


def _unpruned(decisions: Decisions) -> Decisions:
    return replace(
        decisions,
        drafters=frozenset(DRAFTERS),
        trust={},
        depth=MAX_BLOCK,
        threshold=0,
        branches=MAX_BRANCHES,
        head="role",
        width=MAX_BLOCK,
    )


def _trace(
    sequence: Sequence,
    speculator: Speculator,
    decisions: Decisions,
    most: int | None = None,
    *,
    learn: bool = False,
) -> Trace:
    request, output, timer = sequence.request, sequence.output, DrafterTimer()
    skipped = output.forced if request.allows("schema_rule") else set()
    every = [index for index in range(len(output.ids)) if index not in skipped]
    free = every[:most]
    drafting = speculator.draft(request, decisions, sequence.rule, output.limit, timer, learn=learn)
    floor = min(FLOOR, speculator.costs.break_even)
    positions = _positions(drafting, sequence, free, decisions.branches, floor)
    tokens, start = sequence.tokens, len(request.prompt)
    # A trace never leaves this process, so the process's own hash salt will do.
    salt = hash(request.topic.tenant)
    return Trace(
        tenant=request.topic.tenant,
        situation=situation_of(request),
        positions=positions,
        guess_ms=timer.guess_ms(speculator.timer),
        states=tuple(
            tuple(hash((salt, *tokens[max(start + i - n, 0) : start + i])) for n in STATE_LENGTHS)
            for i in free
        ),
        follows=tuple(hash((salt, output.ids[i])) for i in free),
        tail=len(output.ids) - sum(position.rows for position in positions) if free == every else 0,
        shape=sequence.shape,
    )


def _positions(
    drafting: DraftBuilder, sequence: Sequence, free: list[int], branches: int, floor: float
) -> tuple[TracedPosition, ...]:
    answer, positions, root = sequence.output.ids, [], DraftPosition()
    for chosen, index in itertools.pairwise([-1, *free]):
        drafting.follow(answer[:index], sequence.hidden.get(chosen), chosen)
        nodes = list(drafting.grow(root, floor, branches))
        right = _right(root, answer[index : free[-1]])
        positions.append(
            TracedPosition(index - chosen, _traced_guesses(nodes, right), _heads(root))
        )
        root.learn(answer[index])
        # Lookups would say the same again from one token on. A head has a new state there.
        root = right[0] if right and not drafting.ensemble.neural else DraftPosition()
    return tuple(positions)


def _heads(position: DraftPosition) -> tuple[DrafterName, ...]:
    return tuple(sorted(NEURAL.intersection(proposal.drafter for proposal in position.proposals)))


def _right(position: DraftPosition, answer: list[int]) -> list[DraftNode]:
    """The guesses under `position` that match the answer."""
    right: list[DraftNode] = []
    at = 0
    while node := next(
        (
            node
            for node in position.children or ()
            if tuple(answer[at : at + node.rows]) == node.tokens
        ),
        None,
    ):
        right.append(node)
        position, at = node, at + node.rows
    return right


def _traced_guesses(nodes: list[DraftNode], right: list[DraftNode]) -> tuple[TracedGuess, ...]:
    places: dict[DraftPosition, int] = {node: place for place, node in enumerate(nodes)}
    matching = set(right)
    guesses = []
    for node in nodes:
        proposal = node.proposal
        runner_up = (
            (other.drafter, other.estimate.odds)
            for other in node.parent.proposals
            if other.drafter != proposal.drafter and other.guess.token == proposal.guess.token
        )
        guesses.append(
            TracedGuess(
                parent=places.get(node.parent, -1),
                drafter=proposal.drafter,
                odds=proposal.estimate.odds,
                rows=node.rows,
                right=node in matching,
                runner_up=next(runner_up, None),
                heads=_heads(node),
            )
        )
    return tuple(guesses)
