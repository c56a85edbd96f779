"""The `specialists.*` settings."""

from dataclasses import dataclass

from gnusnode.config_field import setting


@dataclass(frozen=True)
class SpecialistSettings:
    """The `[specialists]` table."""

    budget_mb: int = setting(
        100, "All loaded specialists together, by file size; 0 loads none.", 0, 1000
    )
