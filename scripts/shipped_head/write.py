"""The model writes its own requests and answers them, many at once, with no engine around it."""

import random
import re
import tomllib
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gnusnode.inference.engine.kv_cache import common_prefix
from gnusnode.inference.model.forward import Floats, Row
from gnusnode.inference.model.loading import Model
from gnusnode.inference.model.messages import Message
from gnusnode.teaching.heads.requests import WordLists, read_builtin

CONTEXT = 20_480  # for all the texts in a pass
MAX_ANSWER = 220
SAMPLED = 0.4  # the share of answers that are drawn; the others are greedy
_LOOP = 14  # an answer ends where it says this many tokens for the third time
_SPANS = {"…": 70, "¶": 150}  # the most tokens of each
_RANGE = 7  # a drawn token's logit is at most this far below the best


@dataclass
class Text:
    """A request and its answer, as far as they are written."""

    tokens: list[int] = field(default_factory=list)
    start: int = 0  # of the answer
    states: list[Floats] = field(default_factory=list)  # that chose the answer's tokens
    fed: int = 0


# Yields where it needs the model, and is sent the logits and the state after the text so far.
Script = Generator[None, tuple[Floats, Floats], None]


class Writer:
    """Writes texts without end. The same seed gives the same texts."""

    def __init__(self, model: Model, seed: int) -> None:
        self._model = model
        self._random = random.Random(seed)
        self._kinds = tomllib.loads(Path(__file__).with_name("openings.toml").read_text("utf-8"))
        spellings = (model.tokenizer.piece(token) for token in range(model.runtime.vocab_size // 2))
        words = [each[1:].decode() for each in spellings if re.fullmatch(rb" \w[a-z]{3,}", each)]
        lists = {
            "word": ";".join(filter(str.islower, words)),
            "Name": ";".join(filter(str.istitle, words)),
        }
        self._words = WordLists(read_builtin()["words"] | lists, self._random)

    def __iter__(self) -> Iterator[Text]:
        runtime = self._model.runtime
        open_texts: dict[int, tuple[Text, Script]] = {}
        while True:
            for sequence in set(range(runtime.max_scored)) - open_texts.keys():
                open_texts[sequence] = self._begin(sequence, open_texts)
            rows: list[Row] = []
            choosing = []
            for sequence, (text, _) in open_texts.items():
                end = min(len(text.tokens), text.fed + runtime.max_rows - len(rows))
                last = len(text.tokens) - 1
                rows += [
                    Row(text.tokens[at], at, (sequence,), at == last) for at in range(text.fed, end)
                ]
                choosing += [sequence] * (end > last)
                text.fed = end
            output = runtime.run(rows, hidden=True)
            assert output.hidden is not None
            for sequence, logits, state in zip(choosing, output.logits, output.hidden, strict=True):
                try:
                    open_texts[sequence][1].send((logits, state))
                except StopIteration:
                    yield open_texts.pop(sequence)[0]

    def _begin(self, sequence: int, others: dict[int, tuple[Text, Script]]) -> tuple[Text, Script]:
        """It shares the cells of the longest start that another text has."""
        text = Text()
        script = self._script(text)
        next(script)
        shared = {
            other: min(common_prefix(text.tokens[:-1], each.tokens), each.fed)
            for other, (each, _) in others.items()
        }
        source = max(shared, key=shared.__getitem__, default=sequence)
        text.fed = shared.get(source, 0)
        self._model.runtime.share(source, sequence, text.fed)
        return text, script

    def _script(self, text: Text) -> Script:
        kinds = list(self._kinds.values())
        kind = self._random.choices(kinds, [each["share"] for each in kinds])[0]
        drawn: dict[str, str] = {}
        system = self._words.expand(self._random.choice(kind["system"]), drawn)
        user = self._words.expand(self._random.choice(kind["user"]), drawn)
        turns = [Message("system", system)] * bool(system) + [Message("user", user)]
        for part in re.split(" ?([…¶])", self._model.template.write(turns)):
            if part in _SPANS:
                yield from self._finish(text, part)
            else:
                text.tokens += self._model.tokenizer.encode(part, special=True)
        yield from self._answer(text)

    def _finish(self, text: Text, span: str) -> Script:
        """Write up to the end of a line or a paragraph, and leave that end to the opening."""
        tokenizer, end = self._model.tokenizer, b"\n" if span == "…" else b"\n\n"
        for count in range(_SPANS[span]):
            logits, _ = yield
            token = self._draw(logits, 1.0 if count < 4 else 0.8)
            piece = tokenizer.piece(token)
            if token in self._model.stop_tokens or end in piece:
                text.tokens += tokenizer.encode(piece.split(end)[0].decode(errors="ignore"))
                return
            text.tokens.append(token)

    def _answer(self, text: Text) -> Script:
        text.start = len(text.tokens)
        temperature = 0.8 * (self._random.random() < SAMPLED)
        runs: dict[tuple[int, ...], int] = {}
        for _ in range(MAX_ANSWER):
            logits, state = yield
            text.tokens.append(self._draw(logits, temperature))
            text.states.append(state.astype(np.float16))
            run = tuple(text.tokens[-_LOOP:])
            runs[run] = runs.get(run, 0) + 1
            if text.tokens[-1] in self._model.stop_tokens or runs[run] > 2:
                return

    def _draw(self, logits: Floats, temperature: float) -> int:
        best = int(logits.argmax())
        if not temperature:
            return best
        near = np.flatnonzero(logits > logits[best] - _RANGE * temperature)
        weights = np.exp((logits[near] - logits[best]) / temperature)
        return self._random.choices(near.tolist(), weights.tolist())[0]
