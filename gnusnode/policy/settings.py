"""The `policy.*` settings. The limits win over whatever is learned."""

from dataclasses import dataclass
from typing import Literal

from gnusnode.config_field import setting
from gnusnode.constants import DRAFTERS, DrafterName
from gnusnode.policy.decisions import MAX_BLOCK, MAX_BRANCHES

Start = Literal["default", "fixed"]


@dataclass(frozen=True)
class PolicySettings:
    """The operator's switches for learning, and limits on drafting."""

    start: Start = setting(
        "default",
        "The policy before any learning: the shipped `default`, or the specification's `fixed` "
        "profile of depth 4 and threshold 0.90.",
    )
    learn: bool = setting(True, "Score changes to the policy by replay, while idle.")
    promote: bool = setting(True, "Use the swarm's candidate once it passes this node's trial.")
    cpu_share: float = setting(0.05, "The most of one core that learning may use.", 0.001, 1)
    generation_s: float = setting(
        20.0, "How long a generation takes scores. Keep it the same across a swarm.", 0.5, 3600
    )
    drafters: tuple[DrafterName, ...] = setting(
        DRAFTERS, "Drafters that may guess. Tokens that a grammar forces are not guesses."
    )
    max_depth: int = setting(MAX_BLOCK, "The most guesses in a row.", 0, MAX_BLOCK)
    max_width: int = setting(MAX_BLOCK, "The most draft tokens in one pass.", 1, MAX_BLOCK)
    max_branches: int = setting(MAX_BRANCHES, "The most branches of one draft.", 1, MAX_BRANCHES)
    min_threshold: float = setting(0.0, "No guess less likely than this is drafted.", 0, 1)
