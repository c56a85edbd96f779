"""Reads an answer's text, as it comes, into content and tool calls."""

import hashlib
import re

from gnusnode.chat.job import CallDelta
from gnusnode.chat.prompt.grammar import OutputConstraints
from gnusnode.model.messages import ToolCall

_STRUCTURE = re.compile(r'\\.|["{}]|\\\Z', re.DOTALL)


class ToolCallParser:
    """An incremental parser. The grammar has checked the text, so this only finds its parts.

    However the text is cut into pieces, the deltas join to `content` and `calls`.
    """

    def __init__(self, job_id: str, constraints: OutputConstraints) -> None:
        self.content = ""
        self._job_id = job_id
        self._constraints = constraints
        self._call_format = constraints.call_format
        self._heads = self._heads_after(self._call_format.opening)
        self._lead = constraints.lead  # until it has been read
        self._held = ""
        self._calls: list[ToolCall] = []
        self._arguments: _Object | None = None

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(self._calls)

    def feed(self, text: str) -> tuple[str, tuple[CallDelta, ...]]:
        """More content and more of the calls. Text that may open a call is held back."""
        self._held += text
        content = "" if self._calls else self._read_content()
        deltas = []
        while delta := self._read_call():
            deltas.append(delta)
        return content, tuple(deltas)

    def finish(self) -> str:
        """The content that was held back, now that the answer has ended."""
        if self._calls or self._lead or self._constraints.must_call:
            return ""
        rest = self._take(len(self._held))
        self.content += rest
        return rest

    def _read_content(self) -> str:
        if self._lead:
            if not self._held.startswith(self._lead):
                return ""
            self._take(len(self._lead))
            self._lead, self._heads = "", {}
        content = self._take(self._first_possible_call())
        self.content += content
        return content

    def _first_possible_call(self) -> int:
        mixed = self._constraints.mixed
        if mixed or not self.content:
            for start in range(len(self._held) if mixed else 1):
                rest = self._held[start:]
                if any(rest.startswith(head) or head.startswith(rest) for head in self._heads):
                    return start
        return len(self._held)

    def _read_call(self) -> CallDelta | None:
        if self._arguments is not None:
            arguments = self._read_arguments(self._arguments)
            return CallDelta(len(self._calls) - 1, arguments) if arguments else None
        head = next((head for head in self._heads if self._held.startswith(head)), None)
        if head is None:
            return None
        self._take(len(head))
        index, name = len(self._calls), self._heads[head]
        call_id = "call_" + hashlib.sha256(f"{self._job_id}/{index}".encode()).hexdigest()[:24]
        self._calls.append(ToolCall(call_id, name, ""))
        self._heads = self._heads_after(self._call_format.between)
        self._arguments = _Object()
        return CallDelta(index, self._read_arguments(self._arguments), call_id, name)

    def _read_arguments(self, arguments: "_Object") -> str:
        text = self._take(arguments.scan(self._held))
        call = self._calls[-1]
        self._calls[-1] = ToolCall(call.id, call.name, call.arguments + text)
        if arguments.closed:
            self._arguments = None
        return text

    def _heads_after(self, lead: str | None) -> dict[str, str]:
        if lead is None:
            return {}
        return {lead + t.name + self._call_format.middle: t.name for t in self._constraints.tools}

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken


class _Object:
    """Finds the end of a JSON object that arrives in pieces."""

    def __init__(self) -> None:
        self.closed = False
        self._depth = 0
        self._quoted = False

    def scan(self, text: str) -> int:
        """How much of the text is surely the object's. The rest must be offered again."""
        for match in _STRUCTURE.finditer(text):
            if match[0] == "\\":
                return match.start()
            if match[0] == '"':
                self._quoted = not self._quoted
            elif not self._quoted:
                self._depth += 1 if match[0] == "{" else -1
                if self._depth == 0:
                    self.closed = True
                    return match.end()
        return len(text)
