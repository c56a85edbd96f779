"""The types that other packages pass to the graph."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from gnusnode.base.constants import Role
from gnusnode.inference.vtg.request_text import RequestText


class EdgeKind(IntEnum):
    """What a candidate represents (§24.7). The numbers are stored and sent."""

    TOKEN_BLOCK = 0
    SCHEMA_SEGMENT = 1
    TOOL_CALL_FRAGMENT = 2
    CODE_PATCH_BLOCK = 3
    VERIFIER_CORRECTION = 4
    WORKFLOW_TRANSITION = 5
    SYNTHESIS_MOVE = 6
    FILL_PATTERN = 7
    SURVIVAL_PROFILE = 8


@dataclass(frozen=True)
class Anchor:
    """A fact that predicts an answer from further back than the last few tokens reach.

    Examples are the tool whose result just came in, and the verifier's error in a retry.
    """

    kind: EdgeKind
    label: str


@dataclass(frozen=True)
class GraphScope:
    """Where in the graph a request belongs."""

    tenant: str
    family: str  # a `Tenant.digest`
    role: Role
    anchors: tuple[Anchor, ...] = ()
    specialist: str = ""  # its file's hash; empty for the bare model
    shared_family: str = ""  # what peers know the family by: the system prompt has no part in it
    text: RequestText | None = field(default=None, compare=False)  # without it, nothing is shared


@dataclass(frozen=True)
class VerifiedAnswer:
    """An answer that this node's model produced, for the graph to learn."""

    topic: GraphScope
    conversation: str  # a `Tenant.digest`, the same for retries, repairs and resent history
    tokens: tuple[int, ...]  # the prompt, then the answer with its end token
    start: int  # where the answer begins in `tokens`
    forced: frozenset[int]  # positions in `tokens` where the grammar left no choice
    shareable: bool  # false if a verifier failed the answer
    promotion: float  # the policy's `Decisions.promotion`

    @cached_property
    def copied(self) -> frozenset[int]:
        """The positions in `tokens` of what the answer took from its request."""
        answer, text = self.tokens[self.start :], self.topic.text
        places = text.copied(answer) if text else range(len(answer))
        return frozenset(self.start + place for place in places)

    def is_private(self, position: int) -> bool:
        return position < self.start or position in self.copied
