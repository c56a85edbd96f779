"""The `vtg` section of the configuration."""

from dataclasses import dataclass

from gnusnode.config_field import setting


@dataclass(frozen=True)
class VtgSettings:
    """The graph's budgets, decay and sharing threshold."""

    budget_mb: float = setting(64.0, "The largest that the shard's file may grow.", 1, 1000)
    flush_s: float = setting(
        30.0, "Seconds between writes of the shard. A crash loses at most this much.", 0.05, 86_400
    )
    daily_write_mb: float = setting(
        1000.0, "The most that the shard writes in a day. Beyond it, learning stays in memory.", 1
    )
    half_life: int = setting(
        2000, "Counts halve while this many answers are learned. Clocks play no part.", 1
    )
    share_after: int = setting(
        2, "An edge leaves the node once this many different conversations verified it.", 1, 6
    )
    hourly_intake_mb: float = setting(
        40.0, "The most bytes of fragments that the node fetches in an hour.", 0
    )
