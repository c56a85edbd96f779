"""Reads an answer's tokens into reasoning, content and tool calls."""

import codecs
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gnusnode.inference.chat.job import CallDelta, Delta
from gnusnode.inference.chat.prompt.grammar import OutputConstraints
from gnusnode.inference.chat.prompt.syntax.values import ArgumentReader
from gnusnode.inference.chat.prompt.thinking import ThoughtParser, certain_length
from gnusnode.inference.engine.decoding.detokenizer import Detokenizer
from gnusnode.inference.engine.request import Token


class AnswerReader:
    """One answer's parsers, in a row. Stop strings apply to the content alone."""

    def __init__(self, job_id: str, constraints: OutputConstraints, stops: tuple[str, ...]) -> None:
        self._spellings = {token: text.encode() for text, token in constraints.controls.items()}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._thought = ThoughtParser(constraints.thought)
        self._parser = ToolCallParser(job_id, constraints)
        self._content = Detokenizer(stops)

    def read(self, token: Token) -> Delta:
        """What one more token adds. A token of the node's own lead loses its text."""
        if self._content.stopped:
            return Delta("", (), (token,))
        piece = self._spellings.get(token.id, token.piece)
        reasoning, text = self._thought.feed(self._decoder.decode(piece))
        in_lead = self._parser.in_lead
        content, calls = self._parser.feed(text)
        if in_lead and text and (self._parser.in_lead or self._parser.lead_read):
            token = replace(token, piece=content.encode())
        self._content.add(content.encode())
        calls = () if self._content.stopped else calls
        released = self._content.release(final=self._content.stopped or bool(calls))
        return Delta(released, calls, (token,), reasoning=reasoning)

    def stops_at(self, token: Token) -> bool:
        """Reads a token, and says whether a stop string has ended the content."""
        self.read(token)
        return self._content.stopped

    def finish(self) -> Delta:
        """What was held back, now that the answer has ended."""
        reasoning, text = self._thought.finish()
        if not self._content.stopped:
            self._content.add((self._parser.feed(text)[0] + self._parser.finish()).encode())
        return Delta(self._content.release(final=True), (), (), reasoning=reasoning)


def joined(deltas: Sequence[Delta]) -> Delta:
    """The deltas as one, which has one part for each call."""
    return Delta(
        "".join(delta.content for delta in deltas),
        _joined_calls(call for delta in deltas for call in delta.calls),
        tuple(token for delta in deltas for token in delta.tokens),
        reasoning="".join(delta.reasoning for delta in deltas),
    )


def _joined_calls(parts: Iterable[CallDelta]) -> tuple[CallDelta, ...]:
    calls: dict[int, list[CallDelta]] = {}
    for part in parts:
        calls.setdefault(part.index, []).append(part)
    return tuple(
        replace(own[0], arguments="".join(part.arguments for part in own)) for own in calls.values()
    )


class ToolCallParser:
    """An incremental parser. The grammar has checked the text, so this only finds its parts.

    However the text is cut into pieces, the deltas join to the same content and calls.
    """

    def __init__(self, job_id: str, constraints: OutputConstraints) -> None:
        self._job_id = job_id
        self._constraints = constraints
        self._format = constraints.call_format
        self._names = constraints.parameters.keys()
        self._may_call = bool(self._names)
        self._lead = constraints.lead  # until it has been read
        self.lead_read = False
        self._held = ""
        self._calls = 0
        self._arguments: ArgumentReader | None = None

    @property
    def in_lead(self) -> bool:
        """Whether all that has been read so far is the start of the lead."""
        return bool(self._lead) and not self._calls and self._lead.startswith(self._held)

    def feed(self, text: str) -> tuple[str, tuple[CallDelta, ...]]:
        """More content and more of the calls. Text that may open a call is held back."""
        self._held += text
        content = "" if self._calls else self._read_content()
        deltas = []
        while self._may_call and (delta := self._read_call()):
            deltas.append(delta)
        return content, tuple(deltas)

    def finish(self) -> str:
        """The content that was held back, now that the answer has ended."""
        triggered = self._constraints.mixed and self._format.trigger in self._held
        if self._calls or self._lead or self._constraints.must_call or triggered:
            return ""
        return self._take(len(self._held))

    def _read_content(self) -> str:
        if self._lead:
            if not self._held.startswith(self._lead):
                return ""
            self._take(len(self._lead))
            self._lead, self.lead_read, self._may_call = "", True, False
        if self._constraints.mixed:
            content = self._take(certain_length(self._held, self._format.trigger))
            if self._format.trigger in self._held:
                self._held = self._held.lstrip()
            return content
        self._may_call = self._may_call and self._format.may_open(self._held, self._names)
        return "" if self._may_call else self._take(len(self._held))

    def _read_call(self) -> CallDelta | None:
        if self._arguments is not None:
            arguments = self._read_arguments(self._arguments)
            return CallDelta(self._calls - 1, arguments) if arguments else None
        head = self._format.find_head(self._held, self._names, first=not self._calls)
        if head is None:
            return None
        index, (name, length) = self._calls, head
        self._take(length)
        self._calls += 1
        self._arguments = self._format.syntax.reader(self._constraints.parameters[name])
        digest = hashlib.sha256(f"{self._job_id}/{index}".encode()).hexdigest()
        return CallDelta(index, self._read_arguments(self._arguments), f"call_{digest[:24]}", name)

    def _read_arguments(self, arguments: ArgumentReader) -> str:
        text, length = arguments.read(self._held)
        self._take(length)
        if arguments.closed:
            self._arguments = None
        return text

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
