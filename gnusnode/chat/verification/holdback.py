"""Which deltas of a streamed answer may be sent before it has been verified."""

from collections.abc import Sequence

from gnusnode.chat.job import Answer, CallDelta, Delta, Job
from gnusnode.constants import VerifierName


class StreamHoldback:
    """A filter that holds deltas from the first tool call on, or all if a repair may follow.

    It also holds text that comes with no tokens, which ends an answer. So the tokens that have
    passed always say exactly what the client has, and another node can go on from them.
    """

    def __init__(self, job: Job, verifiers: Sequence[VerifierName]) -> None:
        self._streams = job.stream
        self._guards_calls = "tool_dry_run" in verifiers or "schema" in verifiers
        self._guards_calls |= job.options.min_confidence is not None
        self._closed = bool(verifiers) and job.options.on_failure == "repair"
        self._held: list[Delta] = []
        self._characters = self._reasoning = self._tokens = 0  # that the client has

    def admits(self, delta: Delta) -> bool:
        """Whether to send the delta now. If not, `rest` makes up for it."""
        if not self._streams:
            return False
        self._closed |= bool(
            (delta.calls and self._guards_calls)
            or ((delta.content or delta.reasoning) and not delta.tokens)
        )
        if self._closed:
            self._held.append(delta)
        else:
            self.skip(delta)
        return not self._closed

    def skip(self, delta: Delta) -> None:
        """The client has this already."""
        self._characters += len(delta.content)
        self._reasoning += len(delta.reasoning)
        self._tokens += len(delta.tokens)

    def rest(self, written: Answer, final: Answer) -> list[Delta]:
        """The deltas that bring the client from what it has to the final answer."""
        if not self._streams or _words(written) == _words(final):
            return self._held
        calls = tuple(
            CallDelta(index, call.arguments, call.id, call.name)
            for index, call in enumerate(final.calls)
        )
        text = Delta(
            final.content[self._characters :], calls, (), final.reasoning[self._reasoning :]
        )
        return [text, Delta("", (), final.tokens[self._tokens :])]


def _words(answer: Answer) -> object:
    return answer.content, answer.calls, answer.tokens
