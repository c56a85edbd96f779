"""Which tokens of an answer came from its request. Those never leave the node. No I/O.

Words are compared without case, accents or spacing. A part of one counts too, and so do a
misspelling and a transliteration. In doubt a token counts as copied, which costs a peer little:
its prompt lookup drafts such text.
"""

import codecs
import html
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from urllib.parse import unquote

from anyascii import anyascii

SHORTEST_PART = 3  # letters. Anything shorter is inside most texts by chance
STEM, NEAR = 4, 5  # letters in common that make two words alike: at their start, and anywhere

# Scripts from Hebrew on may have no spaces, or join particles to a name, so each letter is a word.
_SPACED = r"[^\W_\u0590-\U0010ffff]"
_UNIT = re.compile(rf"{_SPACED}+|\S")  # a word, which may hold digits, or else a symbol
_WORD = re.compile(rf"(?:(?!\d){_SPACED})+|[^\W\d_]")
_DIGIT = re.compile(r"\d")
_ACCENT = re.compile("[\u0300-\u036f]")
_UNSOUNDED = re.compile(r"[aeiouyhwj]|(.)(?=\1)")  # what spellings of one name disagree on
_JSON_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")
_NUMBER_WORD = re.compile(
    "zero|oh|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|hundred|thousand|double"
    "|twenty|(?:thir|for|four|fif|six|seven|eigh|nine)(?:teen|ty)"
)
# These are no secret alone. They count as copied beside the same word as in the request, or if the
# request writes them as a name: with a capital, and not as the first word of a sentence.
_FUNCTION_WORDS = frozenset(
    _WORD.findall(
        "a about after all and any are as at be been before but by could does each for from had has"
        " have how i if in into is it its many more much no not of on only or other our should some"
        " than that the their them then there these they this to use was we were what when where"
        " which who with would you your"
    )
)
_NAME = re.compile(r"(?<![.!?] )(?<!^)\b[A-Z][A-Za-z]+|\b[A-Z][A-Za-z]+\b(?! )", re.MULTILINE)
_PUNCTUATION = "\"'`.,:;"  # at the edge of a password, it is taken for the sentence's
_JOINERS = " -_./@:"  # what may be put between the parts of a name, a number or a password


class RequestText:
    """All that a request says, and the names that its schema and tools spell out."""

    def __init__(
        self, texts: Iterable[str], spelled: Iterable[str], piece: Callable[[int], bytes]
    ) -> None:
        self._raw = "\n".join(texts)
        self._spelled = {_folded(name).strip() for name in spelled} - {""}
        self._piece = piece

    def looks_copied(self, token: int) -> bool:
        """A quick guess at `copied` from one token, since a draft has no hindsight."""
        piece = self._piece(token).decode(errors="replace")
        if piece == " " or _DIGIT.search(piece) or "\ufffd" in piece:
            return True
        letters = _words_of(_folded(piece)).strip()
        if not letters or (piece.startswith(" ") and letters in self._harmless):
            return False
        sought = f" {letters}" if piece.startswith(" ") else letters
        return sought in self._words and sought not in self._spelled_words

    def copied(self, answer: Sequence[int]) -> set[int]:
        """The positions of the tokens that hold any part of what the answer took."""
        text, owners = self._decoded(answer)
        units = list(_UNIT.finditer(text))
        taken = self._taken([unit[0] for unit in units])
        spans = [unit.span() for unit, is_taken in zip(units, taken, strict=True) if is_taken]
        characters = {at for start, end in spans for at in range(start, end)}
        for (_, start), (end, _) in pairwise(spans):
            gap = text[start:end]
            if not gap.strip(_JOINERS) or text[start - 1 : end + 1] in self._unspaced:
                characters.update(range(start, end))
        characters.difference_update(self._spelled_in(text))
        return {position for at in characters for position in owners[at]}

    @cached_property
    def _text(self) -> str:
        """In each form that an answer may give it: as it is, unescaped, and in Latin letters."""
        unescaped = _JSON_ESCAPE.sub(lambda code: chr(int(code[1], 16)), self._raw)
        unescaped = html.unescape(unquote(unescaped))
        forms = dict.fromkeys([self._raw, unescaped, anyascii(unescaped)])
        return _folded("\n".join(forms))

    @cached_property
    def _words(self) -> str:
        return _words_of(self._text)

    @cached_property
    def _letters(self) -> str:
        return self._words.replace(" ", "")

    @cached_property
    def _consonants(self) -> set[str]:
        """Of each word that has enough to be known by them, as "Müller" is in "Mueller"."""
        words = _UNSOUNDED.sub("", self._words).split()
        return {word for word in words if len(word) >= SHORTEST_PART}

    @cached_property
    def _unspaced(self) -> str:
        return "".join(self._text.split())

    @cached_property
    def _harmless(self) -> frozenset[str]:
        return _FUNCTION_WORDS - {name.lower() for name in _NAME.findall(self._raw)}

    @cached_property
    def _spelled_words(self) -> str:
        return _words_of(" ".join(self._spelled))

    def _decoded(self, answer: Sequence[int]) -> tuple[str, list[range]]:
        """The folded text, and for each of its characters the tokens that hold its bytes."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        parts, owners, first = [], [], 0
        for position, token in enumerate(answer):
            decoded = decoder.decode(self._piece(token), final=position == len(answer) - 1)
            part = _folded(decoded) or "\ufffd" * len(decoded)  # a lone accent is a token too
            parts.append(part)
            owners += [range(first, position + 1)] * len(part)
            unfinished, _ = decoder.getstate()
            if not unfinished:
                first = position + 1
            elif decoded:
                first = position
        return "".join(parts), owners

    def _taken(self, units: list[str]) -> list[bool]:
        """For each word and symbol of an answer, whether it is the request's."""
        words = [at for at, unit in enumerate(units) if unit.isalnum()]
        known = {word for word in {units[at] for at in words} if self._has_any_form(word)}
        taken = [unit in known or self._has_sign(unit) for unit in units]
        for left, right in pairwise(words):  # as in a phrase, or a name spelt letter by letter
            if units[left] + units[right] in self._letters:
                taken[left] = taken[right] = True
        if units and f" {units[-1]}" in self._words:  # the answer may be cut off inside a name
            taken[-1] = True
        # A symbol is part of a password if it has the same neighbour in the request.
        may_be_part = [
            is_taken or not (unit.isalnum() or unit in _PUNCTUATION)
            for unit, is_taken in zip(units, taken, strict=True)
        ]
        for left, right in pairwise(range(len(units))):
            touching = units[left][-1] + units[right][0]
            if may_be_part[left] and may_be_part[right] and touching in self._unspaced:
                taken[left] = taken[right] = True
        return taken

    def _has_sign(self, unit: str) -> bool:
        """Such as an emoji, a vowel sign, or half of a character."""
        return unit == "\ufffd" or (not unit.isascii() and unit in self._unspaced)

    def _has_any_form(self, word: str) -> bool:
        return any(map(self._has_word, {word, *_WORD.findall(anyascii(word).lower())}))

    def _has_word(self, word: str) -> bool:
        if _DIGIT.search(word):  # a number has too many spellings to be matched
            return True
        if _NUMBER_WORD.fullmatch(word) and _DIGIT.search(self._text):
            return True
        if word in self._harmless:
            return False
        if len(word) < SHORTEST_PART:
            return f" {word}" in self._words
        short_words = _parts(word, range(SHORTEST_PART, NEAR)) - self._harmless  # "Bobs", "MrBob"
        return (
            word in self._letters
            or f" {word[:STEM]}" in self._words
            or _UNSOUNDED.sub("", word) in self._consonants
            or any(f" {part} " in self._words for part in short_words)
            or any(part in self._letters for part in _parts(word, [NEAR]))
        )

    def _spelled_in(self, text: str) -> Iterator[int]:
        """The characters of each name that stands alone, as a key or a whole value does."""
        for name in self._spelled:
            start = text.find(name)
            while start >= 0:
                end = start + len(name)
                neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
                if not any(each.isalnum() or each in _JOINERS for each in neighbours):
                    yield from range(start, end)
                start = text.find(name, end)


def _folded(text: str) -> str:
    """Without case, accents, or the differences between forms of one character."""
    if text.isascii():
        return text.lower()
    return _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold())


def _parts(word: str, lengths: Iterable[int]) -> set[str]:
    return {word[at : at + length] for length in lengths for at in range(len(word) - length + 1)}


def _words_of(text: str) -> str:
    """With a space before and after each, so that a search can ask for a word's start or end."""
    return f" {' '.join(_WORD.findall(text))} "
