"""Whether a request is of a specialist's job, and how it looks in the form that was taught. No I/O.

An exact match has a taught family. A near match differs from the card's job only as `wording` and
`schemas` allow, and by a few added tools.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

from gnusnode.inference.chat.job import Job
from gnusnode.inference.model.messages import Message, Omitted, Schema, Tool
from gnusnode.teaching.specialists.card import Card, family_key
from gnusnode.teaching.specialists.job import JSON_MODE, TaughtJob
from gnusnode.teaching.specialists.schemas import Likeness, compare_schemas, compare_tools
from gnusnode.teaching.specialists.wording import IsWord, Wording, words_of

MAX_PROMPT = 32_000  # characters; a longer system prompt matches only exactly
MAX_ADDED = 1_000  # characters, to twice the taught prompt's
COMPARED = 2_000  # characters of each prompt, to tell whether they resemble each other
MAX_GUESSES = 128  # at the schema behind a family's hash
MAX_GUESSED = 8_000  # characters of that schema
RESEMBLING = 0.6  # the share of words or tools in common

_taught_wording = lru_cache(maxsize=256)(Wording.of)


class JobMatcher:
    """One request, compared with any number of cards."""

    def __init__(self, job: Job, is_word: IsWord = lambda word: False) -> None:
        self._job = job
        self._is_word = is_word
        self._systems = [each.content for each in job.messages if each.role == "system"]
        self._text = "\n".join(self._systems)

    def exact(self, cards: Sequence[Card]) -> Card | None:
        job = self._job
        family = family_key(job.messages, job.tools, job.schema)
        return next((card for card in cards if family in card.families), None)

    def near(self, cards: Sequence[Card]) -> Card | None:
        """The nearest. Of two as near, the earlier, or neither if their words differ."""
        found = [(card, taught) for card in cards for taught in self._near_jobs(card)]
        least = min((self._distance(taught) for _, taught in found), default=None)
        nearest = [(card, taught) for card, taught in found if self._distance(taught) == least]
        if len({tuple(words_of(taught.instructions or "")) for _, taught in nearest}) != 1:
            return None
        return min((card for card, _ in nearest), key=lambda card: card.created)

    def resembles(self, card: Card) -> bool:
        """Whether an operator would expect the specialist to answer, though it may be wrong to."""
        taught, job = _known_job(card), self._job
        words = [set(words_of(each[:COMPARED])) for each in (taught.instructions or "", self._text)]
        names = [{tool.name for tool in tools} for tools in (taught.tools, job.tools)]
        same_schema = job.schema not in (None, JSON_MODE) and job.schema == taught.schema
        return bool(card.families) and (same_schema or _overlap(*words) or _overlap(*names))

    def as_taught(self, card: Card) -> tuple[Job, tuple[Tool, ...], Omitted | None]:
        """The request with the taught instructions, its tools as taught, and what its prompt
        leaves out, with a note of all that is new.
        """
        known, omitted = _known_job(card), card.omitted
        by_heart = omitted.instructions if omitted else None
        job, notes = self._with_instructions(known, by_heart)
        taught, added = self._as_taught_tools(known.tools), self._added_tools(known.tools)
        tools = (*taught, *added) if taught else job.tools
        if omitted is None:
            return job, tools, None
        if taught and omitted.tools and job.named_tool not in [tool.name for tool in added]:
            omitted = replace(omitted, tools=tools)
            notes += map(_tool_note, added)
        return job, tools, replace(omitted, note="\n".join(notes))

    def _with_instructions(self, known: TaughtJob, by_heart: str | None) -> tuple[Job, list[str]]:
        """The request with the taught ones for its own if they say the same, and what is new."""
        job, taught = self._job, by_heart or known.instructions
        if not taught or taught in self._systems:
            return job, []
        if not self._says(replace(known, instructions=taught)):
            return job, []
        details = self._new_details(taught)
        if listed := [each for each in self._added_values(known) if each in self._text]:
            details.append(f"Also allowed: {', '.join(listed)}.")
        if details and not by_heart:  # The model would read the taught date beside today's.
            return job, []
        turns = (each for each in job.messages if each.role != "system")
        return replace(job, messages=(Message("system", taught), *turns)), details

    @cached_property
    def _wording(self) -> Wording:
        return Wording.of(self._text)

    def _near_jobs(self, card: Card) -> Iterator[TaughtJob]:
        """The card's job if the request is near it; or else a job that hashes to a family."""
        known, job = _known_job(card), self._job
        if not card.families or len(self._text) > MAX_PROMPT:
            return
        if not (job.tools or job.schema not in (None, JSON_MODE) or self._wording.words):
            return  # Nothing in it tells a job.
        same = self._says(known) and self._has_tools(known)
        marked = _taught_wording(known.instructions or "").words or _family(known) in card.families
        if card.job and same and marked and self._has_schema(known.schema):
            yield known
            return
        plain = self._text.replace("\r\n", "\n").strip() or None
        guesses = [TaughtJob(plain, job.schema, job.tools)]
        if not card.job and self._says(known):
            tools = known.tools if same else job.tools
            guesses += (replace(known, schema=each, tools=tools) for each in _earlier(job.schema))
        yield from islice((each for each in guesses if _family(each) in card.families), 1)

    def _says(self, taught: TaughtJob) -> bool:
        """An added enum value may have been added to a list in the prompt too."""
        instructions = taught.instructions or ""
        if len(self._text) > min(2 * len(instructions) + MAX_ADDED, MAX_PROMPT):
            return False
        if self._text.split() == instructions.split():
            return True
        added = set(words_of(" ".join(self._added_values(taught))))
        old, new = _taught_wording(instructions).without(added), self._wording.without(added)
        return new.says_the_same(old, self._is_word)

    def _added_values(self, taught: TaughtJob) -> list[str]:
        given, names = self._job, {tool.name for tool in taught.tools}
        old = [taught.schema, *(tool.parameters for tool in taught.tools)]
        new = [tool.parameters for tool in given.tools if tool.name in names]
        new += [given.schema] if taught.schema and given.schema else []
        known = {str(value) for values in _enums(old) for value in values}
        return sorted({str(value) for values in _enums(new) for value in values if value} - known)

    def _new_details(self, instructions: str) -> list[str]:
        """The request's sentences with a date or a name that the instructions lack."""
        known = " ".join(instructions.split())
        return [each for each in self._wording.details if each not in known]

    def _has_schema(self, taught: Schema | None) -> bool:
        given = self._job.schema
        if taught is None or given is None:
            return taught is given
        return compare_schemas(taught, given, self._is_word) != Likeness.OTHER

    def _has_tools(self, taught: TaughtJob) -> bool:
        allowed = max(len(taught.tools) // 2, 1 if taught.instructions else 0)
        few_added = len(self._added_tools(taught.tools)) <= allowed
        return few_added and self._as_taught_tools(taught.tools) is not None

    def _added_tools(self, taught: Sequence[Tool]) -> list[Tool]:
        names = {tool.name for tool in taught}
        return [tool for tool in self._job.tools if tool.name not in names]

    def _as_taught_tools(self, taught: tuple[Tool, ...]) -> tuple[Tool, ...] | None:
        """In the taught order, and the request's own where edited. None if one is not there."""
        given, tools = {tool.name: tool for tool in self._job.tools}, []
        for tool in taught:
            if tool.name not in given:
                return None
            own = given[tool.name]
            likeness = Likeness.SAME if own == tool else compare_tools(tool, own, self._is_word)
            if likeness == Likeness.OTHER:
                return None
            tools.append(tool if likeness == Likeness.SAME else own)
        return tuple(tools)

    def _distance(self, taught: TaughtJob) -> tuple[int, int]:
        """The tools and the sentences that the request adds, and then the words that differ."""
        instructions = taught.instructions or ""
        added = len(self._added_tools(taught.tools)) + len(self._new_details(instructions))
        return added, len(set(words_of(self._text)) ^ set(words_of(instructions)))


def leave_to_owners(
    card: Card, served: Sequence[Card], jobs: Sequence[Job] = ()
) -> tuple[Card, list[str]]:
    """A new card without the jobs that other specialists answer, and those specialists' names.

    `served` are the tenant's cards, its own earlier version too. `jobs` are its examples', of
    which a stray one may be only near another's job.
    """
    oldest_first = sorted(served, key=lambda each: (each.created, each.name))
    owners = {family: each.name for each in oldest_first for family in each.families}
    usual = replace(card, families=(_family(_known_job(card)) or "",))
    for family, job in {family_key(j.messages, j.tools, j.schema): j for j in jobs}.items():
        matcher = JobMatcher(job)
        if family and family not in owners and not matcher.near([usual]):
            owners[family] = (matcher.near(served) or card).name
    kept = tuple(each for each in card.families if owners.get(each, card.name) == card.name)
    others = {owners[each] for each in {*card.families} - {*kept}}
    return replace(card, families=kept), sorted(others)


def _known_job(card: Card) -> TaughtJob:
    """A card of format 1 tells only what its prompts leave out."""
    omitted = card.omitted or Omitted()
    return card.job or TaughtJob(omitted.instructions, tools=omitted.tools)


def _family(taught: TaughtJob) -> str | None:
    system = [] if taught.instructions is None else [Message("system", taught.instructions)]
    return family_key(system, taught.tools, taught.schema)


def _earlier(schema: Schema | None) -> Iterator[Schema | None]:
    """The schema, and what it was before it gained one enum value."""
    yield schema
    if len(str(schema)) <= MAX_GUESSED:
        copy = json.loads(json.dumps(schema))
        places = ((values, at) for values in _enums(copy) for at in reversed(range(len(values))))
        for values, at in islice(places, MAX_GUESSES):
            value = values.pop(at)
            yield json.loads(json.dumps(copy))
            values.insert(at, value)


def _enums(schema: Any) -> Iterator[list[Any]]:
    nodes = [schema]
    while nodes:
        node = nodes.pop()
        if isinstance(node, dict) and isinstance(node.get("enum"), list):
            yield node["enum"]
        elif isinstance(node, dict | list):
            nodes += node.values() if isinstance(node, dict) else node


def _overlap(one: set[str], other: set[str]) -> bool:
    return 2 * len(one & other) > RESEMBLING * (len(one) + len(other))


def _tool_note(tool: Tool) -> str:
    """One line, since the template's own list of tools would make the prompt unlike any taught."""
    properties = tool.parameters.get("properties")
    arguments = ", ".join(properties) if isinstance(properties, dict) else ""
    return f"Another tool: {tool.name}({arguments}). {tool.description}".strip()
