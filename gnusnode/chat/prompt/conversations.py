"""Which conversation a request belongs to. Text is shared only once it recurs in several.

A conversation is known by the words of its first question, whatever their case and spacing, and
whatever the time in them. Taking two conversations for one only shares less, so in doubt we do.
"""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field

from gnusnode.chat.job import Job
from gnusnode.limits import LruDict
from gnusnode.tenants import Tenant
from gnusnode.vtg.edges import NO_CONVERSATION

END_CHARACTERS = 2000  # a long message is known by this much of each end
RAW_WORDS = 48  # a raw prompt has no turns, so its start stands for the conversation
MAX_TURNS, MAX_OPENINGS = 8192, 256  # remembered for each tenant
LATEST_TURNS = 4  # of a request. The earlier ones came with earlier requests
TIME_WORDS = 8  # that may come with a time, as in "The current time is"

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_TIME = re.compile(
    rf"""\d{{4}}[-/.]\d\d?[-/.]\d\d?t? | \d\d?[-/.]\d\d?[-/.]\d{{2,4}} | \d{{8}}t\d{{6}}z?
    | \d\d?[:h]\d\d(?::\d\d(?:[.,]\d{{1,9}})?)?(?:\ ?[ap]\.?m\b)?(?:z|[+-]\d\d:?\d\d)?
    | \b\d\d?\ ?[ap]\.?m\b | \b1\d{{9}}(?:\d{{3}}|\.\d{{1,9}})?\b
    | \b\d\d?(?:st|nd|rd|th)?\ {_MONTH}(?:,?\ \d{{4}})? | \b{_MONTH}\ \ ?\d\d?\b(?:,?\ \d{{4}})?
    | \b(?:mon|tue|wed|thu|fri|sat|sun)(?:[a-z]{{0,3}}day)?\b""",
    re.VERBOSE,
)
# Twelve digits or more, as of a card or an account. A Unix time in milliseconds is not one.
_LONG_NUMBER = re.compile(r"(?<!\d)(?!1\d{12}(?![ -]?\d))\d(?:[ -]?\d){11}")


@dataclass(frozen=True)
class _Turn:
    digest: str
    words: frozenset[int]
    timed: bool

    @classmethod
    def of(cls, text: str, tenant: Tenant, most_words: int | None = None) -> "_Turn":
        text = text.strip()
        if len(text) > 2 * END_CHARACTERS:
            text = f"{text[:END_CHARACTERS]} {text[-END_CHARACTERS:]}"
        text, times = _TIME.subn(" ", text.casefold())
        words = re.findall(r"\w+", text)[:most_words]
        digest = tenant.digest(b"conversation", " ".join(words).encode(errors="replace"))
        return cls(digest, frozenset(map(hash, words)), times > 0)

    def resembles(self, other: "_Turn", *, raw: bool) -> bool:
        """Whether one is the other with a time put in, or is a raw prompt that has gone on."""
        few, many = sorted((self.words, other.words), key=len)
        timed = (self.timed or other.timed) and len(many) - len(few) <= TIME_WORDS
        return bool(few) and (raw or timed) and few <= many


def conversation_of(job: Job, tenant: Tenant) -> str:
    """The same for retries, repairs and later turns: all begin with the same question."""
    texts = [job.prompt] if isinstance(job.prompt, str) else []
    texts += [each.content for each in job.messages if each.role != "system"]
    return NO_CONVERSATION if any(map(_LONG_NUMBER.search, texts)) else _opening(job, tenant).digest


def _opening(job: Job, tenant: Tenant) -> _Turn:
    if job.prompt is not None:
        text = job.prompt if isinstance(job.prompt, str) else str(job.prompt[:RAW_WORDS])
        return _Turn.of(text, tenant, RAW_WORDS)
    # Not the system prompt: repairs may add to it.
    return _Turn.of(next((m.content for m in job.messages if m.role == "user"), ""), tenant)


@dataclass
class _Seen:
    turns: LruDict[str, str] = field(default_factory=lambda: LruDict(MAX_TURNS))
    openings: deque[tuple[_Turn, str]] = field(default_factory=lambda: deque(maxlen=MAX_OPENINGS))


class RecentConversations:
    """Hashes of recent turns, by which a conversation is known after its opening has changed."""

    def __init__(self) -> None:
        self._seen = defaultdict[str, _Seen](_Seen)

    def find(self, job: Job, tenant: Tenant) -> str:
        """As `conversation_of`, unless the request goes on from an earlier one."""
        if not job.options.learn or conversation_of(job, tenant) == NO_CONVERSATION:
            return NO_CONVERSATION
        seen, opening = self._seen[tenant.name], _opening(job, tenant)
        # A client that drops its oldest turns starts with one that was a later question or answer.
        first = next((each.content for each in job.messages if each.role != "system"), "")
        found = seen.turns.get(opening.digest) or seen.turns.get(_Turn.of(first, tenant).digest)
        if not found:
            raw = job.prompt is not None
            alike = (known for turn, known in seen.openings if opening.resembles(turn, raw=raw))
            found = next(alike, opening.digest)
            seen.openings.append((opening, found))
        seen.turns[opening.digest] = found
        for message in job.messages[-LATEST_TURNS:]:
            if message.role == "user":
                self.remember(message.content, tenant, found)
        return found

    def remember(self, text: str, tenant: Tenant, conversation: str) -> None:
        turns, turn = self._seen[tenant.name].turns, _Turn.of(text, tenant)
        if turn.words and conversation != NO_CONVERSATION:
            turns[turn.digest] = turns.get(turn.digest, conversation)

    def forget(self, tenant: str) -> None:
        self._seen.pop(tenant, None)
