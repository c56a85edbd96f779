"""Reads an answer's text, as it comes, into content and tool calls."""

import hashlib

from gnusnode.chat.job import CallDelta
from gnusnode.chat.prompt.grammar import OutputConstraints
from gnusnode.chat.prompt.syntax.base import ArgumentReader
from gnusnode.chat.prompt.thinking import certain_length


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
