"""What the policy is asked, what it answers (§24.14), and where it starts for each role."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gnusnode.base.constants import DrafterName, Role, VerifierName

MAX_BLOCK = 32  # tokens in one draft
MAX_NEURAL_DEPTH = 4
MAX_BRANCHES = 2


@dataclass(frozen=True)
class RequestFeatures:
    """The policy's inputs that vary by request. The others are in `DeviceTraits`."""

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


@dataclass(frozen=True)
class RoleDefaults:
    """The starting depth, drafters and verifiers of one role (§24.11). A role is nothing more."""

    depth: int  # most guesses in a row. Only a cap: the scheduler still prices each one
    drafters: frozenset[DrafterName]
    verifiers: tuple[VerifierName, ...]  # beside the target model


_HIGHEST, _MODERATE, _SHORT, _MINIMAL = MAX_BLOCK, 24, 12, 4

_LOOKUPS: frozenset[DrafterName] = frozenset({"schema_rule", "context_lookup", "vtg_lookup"})
# On a CPU the denoiser gains tokens and loses time, and so does the head where a schema leaves it
# little to guess. They start off there. The policy may learn otherwise.
_WITH_HEAD: frozenset[DrafterName] = _LOOKUPS | {"frozen_micro_mtp"}
_WITH_TREE: frozenset[DrafterName] = _WITH_HEAD | {"tiny_causal_tree"}

ROLE_ROWS: Mapping[Role, RoleDefaults] = {
    "formatter": RoleDefaults(_HIGHEST, _LOOKUPS, ("schema",)),
    "tool_support": RoleDefaults(_SHORT, _WITH_HEAD, ("tool_dry_run",)),
    "code": RoleDefaults(_MODERATE, _WITH_HEAD, ("compiler",)),
    "primary_draft": RoleDefaults(_SHORT, _WITH_TREE, ()),
    "verifier": RoleDefaults(_MINIMAL, _WITH_HEAD, ()),
    "grounding": RoleDefaults(_MINIMAL, _WITH_HEAD, ("verifier_elm",)),
    "synthesizer": RoleDefaults(_SHORT, _WITH_TREE, ()),
}
