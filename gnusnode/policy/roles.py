"""Where the policy starts for each role (§24.11). A role is one of these rows, and nothing more."""

from collections.abc import Mapping
from dataclasses import dataclass

from gnusnode.constants import DrafterName, Role, VerifierName
from gnusnode.policy.decisions import MAX_BLOCK


@dataclass(frozen=True)
class RoleDefaults:
    """The starting depth, drafters and verifiers of one role."""

    depth: int  # most guesses in a row. Only a cap: the scheduler still prices each one
    drafters: frozenset[DrafterName]
    verifiers: tuple[VerifierName, ...]  # beside the target model


_HIGHEST, _MODERATE, _SHORT, _MINIMAL = MAX_BLOCK, 24, 12, 2

_LOOKUPS: frozenset[DrafterName] = frozenset({"schema_rule", "context_lookup", "vtg_lookup"})
# On a CPU the tree and the denoiser gain tokens and lose time, and so does the head where a schema
# and a warm graph leave it little to guess. They start off there. The policy may learn otherwise.
_WITH_HEAD: frozenset[DrafterName] = _LOOKUPS | {"frozen_micro_mtp"}

ROLE_ROWS: Mapping[Role, RoleDefaults] = {
    "formatter": RoleDefaults(_HIGHEST, _LOOKUPS, ("schema",)),
    "tool_support": RoleDefaults(_SHORT, _WITH_HEAD, ("tool_dry_run",)),
    "code": RoleDefaults(_MODERATE, _WITH_HEAD, ("compiler",)),
    "primary_draft": RoleDefaults(_SHORT, _WITH_HEAD, ()),
    "verifier": RoleDefaults(_MINIMAL, _LOOKUPS, ()),
    "grounding": RoleDefaults(_MINIMAL, _LOOKUPS, ("verifier_elm",)),
    "synthesizer": RoleDefaults(_SHORT, _WITH_HEAD, ()),
}
