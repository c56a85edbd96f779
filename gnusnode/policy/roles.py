"""Where the policy starts for each role (§24.11). A role is one of these rows, and nothing more."""

from collections.abc import Mapping
from dataclasses import dataclass

from gnusnode.policy.decisions import MAX_BLOCK
from gnusnode.terms import DrafterName, Role, VerifierName


@dataclass(frozen=True)
class RoleRow:
    depth: int  # most guesses in a row. Only a cap: the scheduler still prices each one
    drafters: frozenset[DrafterName]
    verifiers: tuple[VerifierName, ...]  # beside the target model


_HIGHEST, _MODERATE, _SHORT, _MINIMAL = MAX_BLOCK, 24, 12, 2

_LOOKUPS: frozenset[DrafterName] = frozenset({"schema_rule", "context_lookup", "vtg_lookup"})
_WITH_HEAD: frozenset[DrafterName] = _LOOKUPS | {"frozen_micro_mtp"}
# §24.9 keeps trees for text whose structure makes checking cheap. Denoising costs a CPU more time
# than it saves beside the lookups, so it starts off, and the policy may learn to turn it on.
_STRUCTURED: frozenset[DrafterName] = _WITH_HEAD | {"tiny_causal_tree"}

ROLE_ROWS: Mapping[Role, RoleRow] = {
    "formatter": RoleRow(_HIGHEST, _STRUCTURED, ("schema",)),
    "tool_support": RoleRow(_SHORT, _STRUCTURED, ("tool_dry_run",)),
    "code": RoleRow(_MODERATE, _STRUCTURED, ("compiler",)),
    "primary_draft": RoleRow(_SHORT, _WITH_HEAD, ()),
    "verifier": RoleRow(_MINIMAL, _LOOKUPS, ()),
    "grounding": RoleRow(_MINIMAL, _LOOKUPS, ("verifier_elm",)),
    "synthesizer": RoleRow(_SHORT, _WITH_HEAD, ()),
}
