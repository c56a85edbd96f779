"""Whether two system prompts ask for the same thing. No I/O, and linear time.

They do if their words are the same but for a few typos, once case, spacing, punctuation, dates and
the name of the business are set aside. Any other word may change the job, as "not" or "German"
does, so no share of equal words is enough.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest

WORDS_A_TYPO = 10  # a long prompt may have had more than two
IsWord = Callable[[str], bool]

_BUSINESS = (
    "(?i:shop|store|branch|business|company|firm|brand|restaurant|caf[eé]|bakery|pizzeria|bar|diner"
    "|bistro|deli|kitchen|hotel|bank|clinic|pharmacy|market|garage|salon|kiosk|location|inc|ltd"
    "|gmbh|filiale|laden|tienda|magasin|negozio|loja|winkel)"
)
_STAFF = (
    "(?:assistant|agent|bot|chatbot|clerk|cashier|receptionist|desk|helpdesk|team|work|working"
    "|takes? orders|customers?|guests?)"
)
# These stand where a name does, and say what the job is.
_LANGUAGES = re.compile(
    r"\b(?:\w+(?:lish|nish|dish|kish|ese|[ai]lian|ssian|nian|rian|gian)|French|German|Dutch|Greek"
    r"|Arabic|Hindi|Hebrew|Korean|Czech|Thai|Latin|Python|Java\w*|TypeScript|SQL|Rust|Go|C|JSON)\b"
)
_CAPITAL = r"[A-ZÀ-ÖØ-Þ][\w'’-]{0,30}+"  # noqa: RUF001
_PROPER = rf"{_CAPITAL}(?: (?:& )?{_CAPITAL}){{0,4}}+"
_NAME = re.compile(
    rf"\b(?:at|bei|chez) (?:the )?{_PROPER}(?! level)"
    rf"|\b(?P<kept>{_STAFF}|{_BUSINESS}),? (?:for|of|called|named) (?:the )?{_PROPER}"
    rf"|\b(?:for|of|in|from) (?:the )?(?:{_CAPITAL} (?:& )?){{1,4}}{_BUSINESS}\b"
    rf"|(?<=\bare ){_PROPER}(?<=['’]s)"  # noqa: RUF001
    rf"|(?<=\bthe ){_PROPER}(?= {_BUSINESS}\b)"
)
_MONTH = r"(?i:jan|feb|mar|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]{0,6}\b\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_DATE = re.compile(
    r"\b(?:\d{4}[-/]\d\d?[-/]\d\d?(?:T[\d:.+-]{5,22}Z?)?|\d\d?[./-]\d\d?[./-]\d{2,4}"
    rf"|{_DAY} (?:of |de )?[^\W\d]{{3,10}},? (?:de )?(?:19|20)\d\d"
    rf"|{_MONTH} {_DAY}(?:,? \d{{4}})?|{_DAY} {_MONTH}|{_MONTH} \d{{4}}"
    r"|\d\d?:\d\d(?::[\d.+:]{2,16})?(?: ?(?i:[ap]m))?(?: [A-Z]{2,3}T| UTC)?"
    r"|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day)(?!\w)"
)
# All that a sentence may have besides, if it only says when or where the model is at work.
_ASIDE_WORDS = re.compile(
    rf"{_BUSINESS}|todays?|current(?:ly)?|local|date|day|time|datetime|now|right|note|that|the|is"
    "|its?|and|at|on|in|of|for|to|this|our|your?|youre|we|are|work(?:ing)?|name|called|welcome"
    "|mon|tue|wed|thu|fri|sat|sun|heute|ist|der|datum|aktuelles|uhr|[a-z]+tag|mittwoch|aujourdhui"
    "|nous|sommes|le|la|hoy|es|el|fecha|oggi|è|il|data|hoje|é|vandaag|het"
)
_SENTENCE_END = re.compile(r"(?<!\s\d\.)(?<!\s\d\d\.)(?<=[.!?])\s|\n")
_WORD = re.compile(r"\w+|[<>=+%$€£]|-(?=\d)")
_SLIPS = ({"a", "an"}, {"you", "your"}, {"then", "than"}, {"to", "too"})
_FIRST_UNSPACED_SCRIPT = "\u0590"  # from here on, one letter often makes another word


@dataclass(frozen=True)
class Wording:
    """A prompt, split into what says the job and what only says when and where."""

    words: tuple[str, ...]
    details: tuple[str, ...]  # the sentences with a date or a name
    timeless: str  # the prompt without the sentences that have nothing else

    @classmethod
    def of(cls, text: str) -> "Wording":
        words, details, timeless = [], [], text
        for line in _SENTENCE_END.split(text):
            sentence = " ".join(line.split())
            general = _NAME.sub(_without_name, _DATE.sub("", sentence))
            if _is_aside(sentence, general):
                details.append(sentence)
                timeless = timeless.replace(line, "", 1)
                continue
            if general != sentence:
                details.append(sentence)
            words += words_of(general)
        undoubled = tuple(word for word, _ in groupby(words))
        return cls(undoubled, tuple(details), timeless.strip())

    def without(self, words: set[str]) -> "Wording":
        return replace(self, words=tuple(word for word in self.words if word not in words))

    def says_the_same(self, other: "Wording", is_word: IsWord) -> bool:
        if "".join(self.words) == "".join(other.words):
            return True
        if len(self.words) != len(other.words):
            return False
        changed = [pair for pair in zip(self.words, other.words, strict=True) if pair[0] != pair[1]]
        few = len(changed) <= max(2, len(self.words) // WORDS_A_TYPO)
        return few and all(is_typo(one, another, is_word) for one, another in changed)


def words_of(text: str) -> list[str]:
    return _WORD.findall(re.sub("['’]", "", text).casefold())  # noqa: RUF001


def _without_name(found: re.Match[str]) -> str:
    return found[0] if _LANGUAGES.search(found[0]) else found["kept"] or ""


def _is_aside(sentence: str, general: str) -> bool:
    """Such as "Today is 2 May." or "Shop: Blue Door"."""
    words = words_of(general)
    if general != sentence and all(map(_ASIDE_WORDS.fullmatch, words)):
        return True
    label, colon, value = re.sub(r" is (?:called )?", ":", sentence, count=1).partition(":")
    is_name = re.fullmatch(rf"\W*(?:the )?(?:{_PROPER}|\d+)(?:,? #?(?:{_PROPER}|\d+))?\W*", value)
    names_business = colon and is_name and re.search(rf"\b{_BUSINESS}", label)
    return bool(names_business) and all(map(_ASIDE_WORDS.fullmatch, words_of(label)))


def is_typo(one: str, other: str, is_word: IsWord) -> bool:
    """Two letters swapped; or one added, lost or changed, unless both are words: date, data."""
    if {one, other} in _SLIPS:
        return True
    if not (one + other).isalpha() or max(one + other) >= _FIRST_UNSPACED_SCRIPT:
        return False
    same = next(at for at, (a, b) in enumerate(zip_longest(one, other)) if a != b)
    a, b = one[same:], other[same:]
    if a[:2] == b[:2][::-1] and a[2:] == b[2:]:
        return True
    one_letter = a[1:] == b[1:] or a[1:] == b or a == b[1:]
    # A first letter can negate a word, and three letters are often a code.
    long_enough = same > 0 and max(len(one), len(other)) > 3
    return one_letter and long_enough and not (is_word(one) and is_word(other))
