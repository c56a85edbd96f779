"""A request as the output head reads it: its words, their states, and vectors of the whole."""

import hashlib
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from gnusnode.base.numerals import number, numeral_value, numerals
from gnusnode.inference.chat.job import Job
from gnusnode.inference.model.sentence_encoder import load_encoder
from gnusnode.inference.model.tokenizer import Tokenizer
from gnusnode.inference.output_head.arithmetic import Array, Blocks, total

_NGRAM_BUCKETS, _SPELLING_BUCKETS = 2048, 256  # of a request, and of a word
# Thai, Lao, Burmese, Khmer, kana and Han have no spaces, so each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# Accents and vowel signs belong to their word, though Python does not count them as letters.
_MARKS = "\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0970-\u0dff"
_WORD = re.compile(rf"\d+|(?:[^\W\d{_UNSPACED}]|[{_MARKS}])+|\S")


@dataclass(frozen=True, eq=False)
class Conversation:
    """A request's turns, without its instructions."""

    turns: tuple[str, ...]
    words: Array  # each one's start and end in `text`, and how many turns follow its own
    positions: Array  # of each word's last token in the prompt
    sentence: Array | None  # the encoder's vector of the last turn

    @classmethod
    def of(
        cls, job: Job, prompt: Sequence[int], tokenizer: Tokenizer, *, encode: bool
    ) -> "Conversation":
        said = [each.content.strip() for each in job.messages if each.role != "system"]
        said = said if job.prompt is None else [tokenizer.decode(prompt).strip()]
        turns = tuple(filter(None, said)) or ("-",)
        words, start = [], 0
        for index, turn in enumerate(turns):
            later = len(turns) - 1 - index
            words += [(start + w.start(), start + w.end(), later) for w in _WORD.finditer(turn)]
            start += len(turn) + 1
        positions = _positions(turns, [tokenizer.piece(token) for token in prompt])
        sentence = load_encoder().encode(turns[-1]) if encode else None
        return cls(turns, np.array(words, np.int32), positions, sentence)

    @property
    def text(self) -> str:
        return "\n".join(self.turns)

    @property
    def key(self) -> str:
        """Equal for requests that differ only in case and spacing."""
        return hashlib.sha256(_plain(self.text).encode()).hexdigest()[:16]

    def names(self, value: str) -> bool:
        """Whether it holds the words of a label, which is JSON text, in whatever case."""
        return _plain(value.strip('"').replace("_", " ")) in _plain(self.text.replace("_", " "))

    def places(self, phrase: str) -> list[tuple[int, int]]:
        """The first and the last word of each span that spells the phrase."""
        text, (starts, ends, _) = self.text, self.words.T.tolist()
        last_words = {end: index for index, end in enumerate(ends)}
        return [
            (first, last_words[start + len(phrase)])
            for first, start in enumerate(starts)
            if phrase and text.startswith(phrase, start) and start + len(phrase) in last_words
        ]

    def numbers(self, notation: str) -> list[tuple[int, int, float]]:
        """The first word, the last word and the value of each whole number."""
        found = []
        for numeral in numerals(self.text, notation):
            first, after = np.searchsorted(self.words[:, 0], numeral.span()).tolist()
            value = numeral_value(numeral[0], notation)
            if value is not None:
                found.append((first, after - 1, value))
        return found

    def cuts_number(self, value: str, notation: str) -> bool:
        """Whether a value, which is JSON text, has only a part of one of its numbers."""
        spaced = notation[0] + " "  # `1 234` may be one number, whatever was taught.
        wholes = {each[0] for each in numerals(self.text, spaced)}
        amounts = {numeral_value(whole, notation) for whole in wholes} - {None}
        joined = " ".join(_digits(whole) for whole in wholes if not whole.isdigit())
        quoted = wholes if '"' in value else ()
        return any(
            _digits(part) in joined and part not in quoted and number(part, ".") not in amounts
            for part in (each[0] for each in numerals(value, spaced))
        )

    def word_blocks(self, states: Array) -> Blocks:
        """A line for each word: the model's state, and what the word looks like.

        A state tells more of the next word than of its own, so the spelling is there too.
        """
        text, looks, words = self.text, [], []
        for start, end, later in self.words.tolist():
            words.append(text[start:end])
            first, glued = text[start], start > 0 and not text[start - 1].isspace()
            turn = later == 0, later == 1, later % 2, 1 / (1 + later), math.sqrt(later) / 2
            looks.append((first.isupper(), first.isdigit(), not first.isalnum(), glued, *turn))
        spellings = {word: ngram_vector(word, _SPELLING_BUCKETS) for word in set(words)}
        spelling = np.array([spellings[word] for word in words])
        return {"state": states, "looks": np.array(looks, np.float32), "spelling": spelling}

    def states(self, by_position: Mapping[int, Array]) -> tuple[Array, Blocks]:
        """From the prompt's states: each word's, and the blocks that they give of the whole."""
        words = np.array([by_position[position] for position in self.positions.tolist()])
        mean = (total(words) / len(words)).astype(np.float16)
        return words, {"mean": mean, "last": by_position[max(by_position)]}

    def text_blocks(self) -> dict[str, Array]:
        """The vectors of the whole that need no pass of the model."""
        blocks = {"ngrams": ngram_vector(self.text, _NGRAM_BUCKETS)}
        return blocks if self.sentence is None else blocks | {"sentence": self.sentence}


def ngram_vector(text: str, buckets: int) -> Array:
    """Hashed runs of 3 to 5 characters, which need no language and survive typos. Of length 1."""
    padded = f" {_plain(text)} "
    ngrams = {padded[at : at + n] for n in (3, 4, 5) for at in range(len(padded) - n + 1)}
    codes = np.array([zlib.crc32(ngram.encode()) for ngram in ngrams], np.int64)
    counts = np.bincount(codes % buckets, np.where(codes >> 31, 1, -1), buckets)
    return np.asarray(counts / math.sqrt(max(float(counts @ counts), 1.0)), np.float16)


def words_of(text: str) -> set[str]:
    """In lower case, without punctuation."""
    return {word for word in _WORD.findall(text.casefold().replace("_", " ")) if word[0].isalnum()}


def _digits(numeral: str) -> str:
    return "".join(filter(str.isdigit, numeral))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _positions(turns: Sequence[str], pieces: Sequence[bytes]) -> Array:
    """A template is a program, which does not say where it put a turn, so this searches.

    It goes from the end, since the instructions may quote a turn. The words of one that the
    template rewrote all get the token before the next turn.
    """
    prompt = b"".join(pieces)
    limit, ends = len(prompt), list[int]()
    for turn in reversed(turns):
        start = prompt.rfind(turn.encode(), 0, limit)
        stops = [word.end() for word in _WORD.finditer(turn)]
        sizes = (len(turn[a:b].encode()) for a, b in zip([0, *stops], stops, strict=False))
        ends[:0] = [start + end if start >= 0 else limit for end in accumulate(sizes)]
        limit = start if start >= 0 else limit
    return np.searchsorted(np.cumsum([len(piece) for piece in pieces]), ends).astype(np.int32)
