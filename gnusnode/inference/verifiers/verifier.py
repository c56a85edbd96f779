"""The protocol that the four verifiers of finished answers follow."""

from dataclasses import dataclass
from typing import Protocol

from gnusnode.inference.model.messages import Message, Schema, Tool, ToolCall


@dataclass(frozen=True)
class VerifierInput:
    """A finished answer, with the parts of its request that verifiers need."""

    messages: tuple[Message, ...]
    content: str
    calls: tuple[ToolCall, ...] = ()
    schema: Schema | None = None
    tools: tuple[Tool, ...] = ()
    tenant: str = ""
    named: bool = False  # the request asked for the verifier, so it may not pass in silence
    stay_home: bool = False  # the request forbids showing its text to a peer


@dataclass(frozen=True)
class CheckResult:
    """Whether an answer passed a check, and why."""

    ok: bool
    detail: str  # for the client, and for the model in a retry
    failure_kind: str = ""  # a stable name for the failure; empty if the check could not run
    bad_calls: frozenset[int] = frozenset()  # positions in `VerifierInput.calls`
    advisory: bool = False  # a failure that is reported, but costs neither a call nor the answer

    @property
    def rejects(self) -> bool:
        return not (self.ok or self.advisory)

    @classmethod
    def unchecked(cls, cause: str) -> "CheckResult":
        """What could not be checked has not passed, but asking again would not help."""
        return cls(False, f"Not checked: {cause}.")


class Verifier(Protocol):
    """A check on a finished answer."""

    async def __call__(self, answer: VerifierInput) -> CheckResult | None:
        """None if the answer holds nothing of the kind that this verifier judges."""
