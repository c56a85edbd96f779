"""Reads an answer's tokens into reasoning, content and tool calls."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gnusnode.chat.job import CallDelta, Delta
from gnusnode.chat.prompt.grammar import OutputConstraints
from gnusnode.chat.prompt.thinking import ThoughtParser
from gnusnode.chat.prompt.tool_parser import ToolCallParser
from gnusnode.engine.decoding.detokenizer import Detokenizer
from gnusnode.engine.request import Token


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
