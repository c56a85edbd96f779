"""The `specialists.*` settings."""

from dataclasses import dataclass

from gnusnode.base.config_field import setting


@dataclass(frozen=True)
class SpecialistSettings:
    """The `[specialists]` table."""

    budget_mb: int = setting(
        100,
        "The size limit of all loaded specialists, without their encoder.",
        0,
        1000,
        manifest=True,
    )
