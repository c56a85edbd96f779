"""The draft tree. A node's children are drafted only when the scheduler asks for more."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from gnusnode.base.errors import BadRequest
from gnusnode.inference.drafters.drafter import DraftContext
from gnusnode.inference.drafters.schema_rule import GrammarState
from gnusnode.inference.engine.speculation.ensemble import (
    DrafterDropped,
    DrafterEnsemble,
    ScoredGuess,
)
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.policy.decisions import Decisions
from gnusnode.inference.policy.scheduler import best_first


@dataclass(slots=True, eq=False)
class DraftPosition:
    """A place in the draft where the model will choose a token: the root, or after a node."""

    proposals: list[ScoredGuess] = field(default_factory=list)  # about that token
    children: "list[DraftNode] | None" = None  # None until the drafters have been asked

    def kept(self) -> "list[DraftNode]":
        return [child for child in self.children or () if child.scheduled]

    def learn(self, token: int) -> None:
        """Unscheduled proposals are calibrated too, so that an underrated drafter can recover."""
        for proposal in self.proposals:
            proposal.estimate.learn(proposal.guess.token == token)


@dataclass(slots=True, eq=False, kw_only=True)
class DraftNode(DraftPosition):
    """A guess, with the tokens that the grammar forces after it."""

    parent: DraftPosition
    proposal: ScoredGuess
    tokens: tuple[int, ...]
    rollback_weight: float
    survival: float = 0.0
    scheduled: bool = False

    @property
    def rows(self) -> int:
        return len(self.tokens)


class DraftBuilder:
    """A builder of one request's draft trees.

    It walks a copy of the grammar back and forth, so that the copy which decides tokens only
    ever moves forward.
    """

    def __init__(
        self,
        prompt: tuple[int, ...],
        ensemble: DrafterEnsemble,
        rule: GrammarState | None,
        decisions: Decisions,
        stop_tokens: frozenset[int],
        end: int,
        head_floor: float,
    ) -> None:
        self.ensemble = ensemble
        self._decisions = decisions
        self._stop_tokens = stop_tokens
        self._end = end  # the most tokens that prompt and answer may have
        self._head_floor = head_floor  # the least survival after which a head is asked
        self._start = len(prompt)
        self._rule = rule  # stays at the grammar's start
        self._path = DraftContext(list(prompt), len(prompt), 0, rule and rule.copy(), None, 0)
        self._trail: list[DraftNode] = []
        self._broken = False

    def follow(self, answer: list[int], hidden: Floats | None, chosen: int) -> None:
        """Move on to the end of the answer, where `hidden` chose `answer[chosen]`."""
        self._walk([])
        path = self._path
        self._extend(answer[path.committed - self._start :])
        path.committed, path.hidden, path.chosen = len(path.tokens), hidden, self._start + chosen

    def grow(self, root: DraftPosition, floor: float, branches: int) -> Iterator[DraftNode]:
        return best_first(partial(self._children, root), self._decisions, floor, branches)

    def mask(self, position: DraftPosition) -> bytes | None:
        """The tokens that the grammar allows there; None if that is not known."""
        trail = []
        while isinstance(position, DraftNode):
            trail.append(position)
            position = position.parent
        self._walk(trail[::-1])
        try:
            return self._path.rule.mask() if self._path.rule else None
        except BadRequest:
            self._broken, self._path.rule = True, None
            return None

    def _children(self, root: DraftPosition, trail: list[DraftNode]) -> Iterator[DraftNode]:
        position, survival = (trail[-1], trail[-1].survival) if trail else (root, 1.0)
        if position.children is None:
            position.children = []
            if not self._broken:
                try:
                    self._expand(position, position.children, trail)
                except BadRequest:
                    # A guess led the grammar past its limits. The real answer may never go there.
                    self._broken, self._path.rule = True, None
        for child in position.children:
            child.survival = survival * child.proposal.chance
            if child.proposal.chance >= self._decisions.threshold:
                yield child

    def _expand(
        self, position: DraftPosition, children: list[DraftNode], trail: list[DraftNode]
    ) -> None:
        self._walk(trail)
        heads = not trail or trail[-1].survival >= self._head_floor
        position.proposals = self._ask(heads=heads)
        branches = [
            proposal
            for proposal in position.proposals
            if proposal.drafter == "tiny_causal_tree"
            and proposal.guess.token != position.proposals[0].guess.token
        ]
        for proposal in position.proposals[:1] + branches[:1]:
            if tokens := self._run_after(proposal.guess.token):
                weight = self._decisions.rollback_weight
                children.append(
                    DraftNode(
                        parent=position, proposal=proposal, tokens=tokens, rollback_weight=weight
                    )
                )

    def _ask(self, *, heads: bool) -> list[ScoredGuess]:
        path = self._path
        while True:
            try:
                return self.ensemble.ask(path, heads=heads)
            except DrafterDropped:
                # The pass's masks come from this grammar, so a wrong one would change the answer.
                if self._rule:
                    path.rule = self._rule.copy()
                    path.rule.follow(path.tokens[self._start :])

    def _run_after(self, token: int) -> tuple[int, ...]:
        """A guess and what it forces; or nothing if they end the answer, which needs no row."""
        if token in self._stop_tokens:
            return ()
        run: tuple[int, ...] = (token,)
        complete = False
        if rule := self._path.rule:
            run, complete = (token, *rule.advance(token)), rule.complete
            rule.rewind(len(run))
        return () if complete or len(self._path.tokens) + len(run) >= self._end else run

    def _walk(self, trail: list[DraftNode]) -> None:
        """Rewind and extend the context until it ends with these nodes."""
        path = self._path
        while self._trail != trail[: len(self._trail)]:
            rows = self._trail.pop().rows
            del path.tokens[-rows:]
            if path.rule:
                path.rule.rewind(rows)
        for node in trail[len(self._trail) :]:
            self._extend(list(node.tokens))
            self._trail.append(node)
        path.guesses = len(trail)

    def _extend(self, tokens: list[int]) -> None:
        self._path.tokens += tokens
        if self._path.rule:
            self._path.rule.follow(tokens)
