"""The `heads.*` settings."""

from dataclasses import dataclass

from gnusnode.base.config_field import setting


@dataclass(frozen=True)
class HeadSettings:
    """The memory budgets for heads, and whether to adopt those of peers."""

    budget_mb: int = setting(
        50, "The size limit of all loaded heads together.", 0, 1000, manifest=True
    )
    adopt: bool = setting(
        True, "Fetch peers' heads, and keep those that draft better here.", manifest=True
    )
    journal_tokens: int = setting(
        250_000, "Recent tokens kept in memory, to train and judge heads.", 0, 4_000_000
    )
