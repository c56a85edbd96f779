"""The `vtg` section of the configuration."""

from dataclasses import dataclass

from gnusnode.base.config_field import setting


@dataclass(frozen=True)
class VtgSettings:
    """The graph's budgets, decay and sharing threshold."""

    budget_mb: float = setting(64.0, "The size limit of the graph's file.", 1, 1000, manifest=True)
    flush_s: float = setting(
        30.0,
        "Seconds between writes of the graph; what a crash can lose.",
        0.05,
        86_400,
        manifest=True,
    )
    daily_write_mb: float = setting(
        1000.0,
        "The graph's daily disk writes. Beyond this, learning stays in memory.",
        1,
        manifest=True,
    )
    half_life: int = setting(
        2000, "Learned answers after which the graph's counts have halved.", 1, manifest=True
    )
    share_after: int = setting(
        2, "An edge leaves the node once this many different conversations verified it.", 1, 6
    )
    hourly_intake_mb: float = setting(
        40.0, "Graph fragments fetched from peers in an hour, at most.", 0, manifest=True
    )
