"""The `heads.*` settings."""

from dataclasses import dataclass

from gnusnode.config_field import setting


@dataclass(frozen=True)
class HeadSettings:
    """The memory budgets for heads, and whether to adopt those of peers."""

    budget_mb: int = setting(50, "All loaded heads together, by file size; 0 loads none.", 0, 1000)
    adopt: bool = setting(True, "Fetch heads that peers publish, and keep those that win here.")
    journal_tokens: int = setting(
        250_000, "Recent traffic kept in memory, to train heads and to judge them.", 0, 4_000_000
    )
