"""Micro-diffusion (§24.8): fill the holes of a small block together, the surest first.

The holes are the next few free choices. The skeleton between them is what the grammar forces.
Each step denoises every hole, and lays the best fills that the grammar allows along the skeleton,
which shows the next step what stands before each. Sure fills settle, and the rest are masked again.
"""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gnusnode.base.constants import DrafterName
from gnusnode.inference.drafters.drafter import DraftContext, DraftRequest, Guess, Guesser
from gnusnode.inference.drafters.heads.architecture import CUE, HOLES
from gnusnode.inference.drafters.heads.inference import HeadSession, Hole, TokenProbability
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.model.tokenizer import Tokenizer
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.types import Anchor, EdgeKind, GraphScope, VerifiedAnswer

STEPS = 4  # for one block. A step is taken only when the engine asks for an unsettled hole
MIN_CONFIDENCE = 0.8
MIN_SURVIVAL = 0.05  # the block ends where its chance of surviving falls below this

_PATTERN, _CUED, _UNCUED = range(3)  # what a fill came from

MAX_HOLES = 64  # learned from one answer
_SKELETON = 4  # tokens that name a hole, such as a key and its colon

MAX_CHARACTERS = 2000  # beyond this, parsing Python would cost more than a rejected row

_OPEN_FENCE = re.compile(r"```(?:python3?|py)\n((?:(?!```).)*)\Z", re.DOTALL)
_ESCAPE = re.compile(r"\\.")
_ALLOW_INCOMPLETE = 0x4000 | 0x200  # as `codeop` asks, which is not safe on threads
_UNFINISHED = ("incomplete input", "never closed", "unterminated triple", "expected an indented")


class MicroDiffusion:
    """The drafter that guesses a block of tokens with a denoising head."""

    name: DrafterName = "micro_diffusion"

    def __init__(self, heads: HeadStore, graph: Graph, tokenizer: Tokenizer) -> None:
        self._heads, self._tokenizer = heads, tokenizer
        self._patterns = FillPatterns(graph, tokenizer.size)

    def open(self, draft_request: DraftRequest) -> Guesser | None:
        if not (head := self._heads.choose("micro_diffusion", draft_request)):
            return None
        session = HeadSession(head, len(draft_request.prompt))
        return _Denoiser(draft_request, session, self._patterns, self._tokenizer)

    def learn(self, verified: VerifiedAnswer) -> None:
        if "micro_diffusion" in self._heads.loaded:
            self._patterns.learn(verified)


class FillPatterns:
    """The graph's record (§24.7) of the token that usually follows each run of forced tokens."""

    def __init__(self, graph: Graph, vocab_size: int) -> None:
        self._graph = graph
        self._vocab_size = vocab_size  # a peer may name any number as a token

    def usual(self, topic: GraphScope, cue: Sequence[int]) -> TokenProbability | None:
        for token, accepts, rejects in self._graph.recall(topic, _anchor(cue)):
            if token < self._vocab_size:
                return TokenProbability(token, accepts / (accepts + rejects + 1))
        return None

    def learn(self, verified: VerifiedAnswer) -> None:
        tokens, forced = verified.tokens, verified.forced
        holes = sorted(at + 1 for at in forced if at + 1 not in forced and at + 1 < len(tokens))
        for at in holes[:MAX_HOLES]:
            quotes = range(at - _SKELETON, at + 1)
            self._graph.note(verified, _anchor(tokens[:at]), tokens[at], quotes)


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
        choices = probabilities is not None and self._session.choose(probabilities[index], 1, rule)
        if not choices:
            return _Slot(cue)
        chance = self._session.head.calibrated(choices[0].probability)
        evidence = HOLES * (_CUED if old.cue == cue else _UNCUED) + index
        guess = Guess(choices[0].token, chance, evidence)
        return _Slot(cue, guess, settled=chance >= MIN_CONFIDENCE)

    def _prune(self, path: DraftContext, first: int) -> None:
        """End the block before the line break of a line that Python's compiler refuses."""
        decode, answer = self._tokenizer.decode, path.tokens[len(self._draft_request.prompt) :]
        for index, slot in enumerate(self._slots[first:], first):
            ends_line = bool(slot.run) and b"\n" in self._tokenizer.piece(slot.run[0])
            if ends_line and breaks_python(decode(answer), decode(slot.run)):
                self._slots[index:] = [_Slot(slot.cue, settled=True)]
                return
            answer += slot.run


def _anchor(before: Sequence[int]) -> Anchor:
    return Anchor(EdgeKind.FILL_PATTERN, str(list(before[-_SKELETON:])))


def breaks_python(answer: str, addition: str) -> bool:
    """Whether `addition` ends a line that is the first error in the answer's open code block."""
    block = _OPEN_FENCE.search(answer + addition)
    if not block or len(block[1]) > MAX_CHARACTERS:
        return False
    lines = block[1].rpartition("\n")[0]
    return not _may_go_on(lines) and _may_go_on(lines.rpartition("\n")[0])


def _may_go_on(code: str) -> bool:
    """The code is parsed, and never run."""
    # An odd escape would make the parser print a warning that quotes the answer.
    source = _ESCAPE.sub("__", code) + "\n"
    try:
        compile(source, "<draft>", "exec", ast.PyCF_ONLY_AST | _ALLOW_INCOMPLETE, dont_inherit=True)
    except SyntaxError as error:
        return any(sign in error.msg for sign in _UNFINISHED)
    except (ValueError, MemoryError, RecursionError):
        return False
    return True
