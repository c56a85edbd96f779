"""The specification's names, and the constants and aliases that every package shares."""

from typing import Any, Literal, get_args

Role = Literal[
    "formatter", "tool_support", "code", "primary_draft", "verifier", "grounding", "synthesizer"
]
DrafterName = Literal[
    "schema_rule",
    "context_lookup",
    "vtg_lookup",
    "frozen_micro_mtp",
    "tiny_causal_tree",
    "micro_diffusion",
]
VerifierName = Literal["schema", "tool_dry_run", "compiler", "verifier_elm"]
Speculation = Literal["on", "off", "shadow"]

ROLES: tuple[Role, ...] = get_args(Role)
DRAFTERS: tuple[DrafterName, ...] = get_args(DrafterName)
VERIFIERS: tuple[VerifierName, ...] = get_args(VerifierName)

DEFAULT_TENANT = "default"
MB = 1_000_000
CLOCK_SET_AFTER = 1_767_225_600  # 2026 began; a wall clock that says less was never set

Json = dict[str, Any]  # a JSON object
