"""Micro-diffusion (§24.8): fill the holes of a small block together, the surest first.

The holes are the next few free choices. The skeleton between them is what the grammar forces.
Each step denoises every hole, and lays the best fills that the grammar allows along the skeleton,
which shows the next step what stands before each. Sure fills settle, and the rest are masked again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gnusnode.constants import DrafterName
from gnusnode.drafters.drafter import DraftContext, DraftRequest, Guess, Guesser
from gnusnode.drafters.heads.architecture import CUE, HOLES
from gnusnode.drafters.heads.fill_patterns import FillPatterns
from gnusnode.drafters.heads.inference import HeadSession, Hole
from gnusnode.drafters.heads.python_syntax import breaks_python
from gnusnode.drafters.heads.store import HeadStore
from gnusnode.model.forward import Floats
from gnusnode.model.tokenizer import Tokenizer
from gnusnode.vtg.graph import Graph
from gnusnode.vtg.types import VerifiedAnswer

STEPS = 4  # for one block. A step is taken only when the engine asks for an unsettled hole
MIN_CONFIDENCE = 0.8
MIN_SURVIVAL = 0.05  # the block ends where its chance of surviving falls below this

_PATTERN, _CUED, _UNCUED = range(3)  # what a fill came from


class MicroDiffusion:
    """The drafter that guesses a block of tokens with a denoising head."""

    name: DrafterName = "micro_diffusion"

    def __init__(self, heads: HeadStore, graph: Graph, tokenizer: Tokenizer) -> None:
        self._heads, self._tokenizer = heads, tokenizer
        self._patterns = FillPatterns(graph, tokenizer.size)

    def open(self, draft_request: DraftRequest) -> Guesser | None:
        if not (head := self._heads.choose("micro_diffusion", draft_request)):
            return None
        return _Denoiser(
            draft_request,
            HeadSession(head, len(draft_request.prompt)),
            self._patterns,
            self._tokenizer,
        )

    def learn(self, verified: VerifiedAnswer) -> None:
        if "micro_diffusion" in self._heads.loaded:
            self._patterns.learn(verified)


@dataclass(slots=True)
class _Slot:
    cue: list[int]
    guess: Guess | None = None
    settled: bool = False
    run: tuple[int, ...] = ()  # the fill, and the skeleton up to the next hole

    @property
    def hole(self) -> Hole:
        return Hole(self.cue, self.guess.token if self.guess and self.settled else None)


class _Denoiser:
    def __init__(
        self,
        draft_request: DraftRequest,
        session: HeadSession,
        patterns: FillPatterns,
        tokenizer: Tokenizer,
    ) -> None:
        self._draft_request, self._session = draft_request, session
        self._patterns, self._tokenizer = patterns, tokenizer
        self._origin = DraftContext([], 0, 0, None, None, -1)  # where the block begins
        self._slots: list[_Slot] = []
        self._steps = 0

    def __call__(self, path: DraftContext) -> Sequence[Guess]:
        if path.hidden is None or path.guesses >= HOLES:
            return ()
        index = self._find(path)
        if index is None:
            self._origin = replace(path, tokens=list(path.tokens), rule=None)
            self._slots, self._steps, index = [], 0, 0
            self._lay(path, index, None)
        if not self._slots[index].settled and self._steps < STEPS:
            self._steps += 1
            holes = [slot.hole for slot in self._slots]
            self._lay(path, index, self._session.denoise(self._origin, holes))
        guess = self._slots[index].guess
        return [guess] if guess else ()

    def _find(self, path: DraftContext) -> int | None:
        """The hole that the path ends at, if it has followed the block so far."""
        origin, at = self._origin, len(self._origin.tokens)
        if path.committed != origin.committed or path.tokens[:at] != origin.tokens:
            return None
        for index, slot in enumerate(self._slots):
            if at == len(path.tokens):
                return index
            if not slot.run or tuple(path.tokens[at : at + len(slot.run)]) != slot.run:
                break
            at += len(slot.run)
        return None

    def _lay(self, path: DraftContext, first: int, probabilities: Floats | None) -> None:
        """Fill the holes from `first` on, walking the grammar. The path ends at that hole."""
        slots, rule = self._slots[:first], path.rule
        laid: list[int] = []
        survival = 1.0
        while len(slots) < HOLES:
            slot = self._fill(len(slots), (path.tokens[-CUE:] + laid)[-CUE:], path, probabilities)
            slots.append(slot)
            if not slot.guess or slot.guess.token in self._tokenizer.ends:
                break
            slot.run = (slot.guess.token, *(rule.advance(slot.guess.token) if rule else ()))
            laid += slot.run
            survival *= slot.guess.chance
            if survival < MIN_SURVIVAL or (rule and rule.complete):
                break
        if rule and laid:
            rule.rewind(len(laid))
        self._slots = slots
        if self._draft_request.topic.role == "code" and not rule:
            self._prune(path, first)

    def _fill(
        self, index: int, cue: list[int], path: DraftContext, probabilities: Floats | None
    ) -> _Slot:
        rule = path.rule
        old = self._slots[index] if index < len(self._slots) else _Slot([])
        if old.settled and old.guess:
            # If the skeleton has moved, its fill is invalid, as is output that saw that fill.
            holds = old.cue == cue and (not rule or rule.allows(old.guess.token))
            return old if holds else _Slot(cue)
        usual = self._patterns.usual(self._draft_request.topic, cue) if rule else None
        if rule and usual and usual.probability >= MIN_CONFIDENCE and rule.allows(usual.token):
            return _Slot(cue, Guess(*usual, HOLES * _PATTERN + index), settled=True)
        if probabilities is None or not (
            choices := self._session.choose(probabilities[index], 1, rule)
        ):
            return _Slot(cue)
        chance = self._session.head.calibrated(choices[0].probability)
        evidence = HOLES * (_CUED if old.cue == cue else _UNCUED) + index
        return _Slot(
            cue, Guess(choices[0].token, chance, evidence), settled=chance >= MIN_CONFIDENCE
        )

    def _prune(self, path: DraftContext, first: int) -> None:
        """End the block before the line break of a line that Python's compiler refuses."""
        decode, answer = self._tokenizer.decode, path.tokens[len(self._draft_request.prompt) :]
        for index, slot in enumerate(self._slots[first:], first):
            ends_line = bool(slot.run) and b"\n" in self._tokenizer.piece(slot.run[0])
            if ends_line and breaks_python(decode(answer), decode(slot.run)):
                self._slots[index:] = [_Slot(slot.cue, settled=True)]
                return
            answer += slot.run
