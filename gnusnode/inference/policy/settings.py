"""The `policy.*` settings. The limits win over whatever is learned."""

from dataclasses import dataclass
from typing import Literal

from gnusnode.base.config_field import setting
from gnusnode.base.constants import DRAFTERS, DrafterName
from gnusnode.inference.policy.decisions import MAX_BLOCK, MAX_BRANCHES

Start = Literal["default", "fixed"]


@dataclass(frozen=True)
class PolicySettings:
    """The operator's switches for learning, and limits on drafting."""

    start: Start = setting(
        "default",
        "The policy before learning. `fixed` is the specification's: depth 4, threshold 0.90.",
        manifest=True,
    )
    learn: bool = setting(
        True, "Learn the speculation policy by replay, while idle.", manifest=True
    )
    promote: bool = setting(
        True, "Use the swarm's candidate policy once it passes a trial here.", manifest=True
    )
    cpu_share: float = setting(
        0.05, "The share of one core that policy learning may use.", 0.001, 1, manifest=True
    )
    generation_s: float = setting(
        20.0,
        "Seconds for one round of policy learning. Keep it equal across a swarm.",
        0.5,
        3600,
        manifest=True,
    )
    drafters: tuple[DrafterName, ...] = setting(
        DRAFTERS,
        "Drafters that may guess. Tokens that a grammar forces are always used.",
        manifest=True,
    )
    max_depth: int = setting(MAX_BLOCK, "The most guesses in a row.", 0, MAX_BLOCK, manifest=True)
    max_width: int = setting(
        MAX_BLOCK, "The most draft tokens in one pass.", 1, MAX_BLOCK, manifest=True
    )
    max_branches: int = setting(
        MAX_BRANCHES, "The most branches of one draft.", 1, MAX_BRANCHES, manifest=True
    )
    min_threshold: float = setting(
        0.0, "No guess less likely than this is drafted.", 0, 1, manifest=True
    )
