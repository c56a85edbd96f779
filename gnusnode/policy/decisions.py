"""What the policy is asked, and what it answers (§24.14)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gnusnode.constants import DrafterName, Role, VerifierName

MAX_BLOCK = 32  # tokens in one draft
MAX_NEURAL_DEPTH = 4
MAX_BRANCHES = 2


@dataclass(frozen=True)
class RequestFeatures:
    """The policy's inputs that vary by request. The others are in `Device`."""

    role: Role
    family: str
    verifier: VerifierName | None  # the first beside the target model, if any


@dataclass(frozen=True)
class Decisions:
    """How one request is to be drafted."""

    drafters: frozenset[DrafterName]  # those that may guess, diffusion among them
    trust: Mapping[DrafterName, float]  # added to the log-odds of a drafter's guesses
    depth: int  # most guesses in a row; forced tokens are not guesses
    threshold: float  # a guess less likely than this ends the draft (§24.6)
    branches: int
    promotion: float  # 0 stores only what would have saved a pass already, 1 everything
    head: Literal["role", "general"]
    rollback_weight: float  # what a rejected token costs, as a multiple of its measured time
    width: int  # most draft tokens in a pass on this class of device


NO_GUESSES = Decisions(
    drafters=frozenset({"schema_rule"}),
    trust={},
    depth=0,
    threshold=1.0,
    branches=1,
    promotion=1.0,
    head="role",
    rollback_weight=1.0,
    width=0,
)
