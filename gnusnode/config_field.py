"""How a package declares a setting. `config.py` reads, checks and documents them all."""

from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class FieldRule:
    """A setting's description and range, and whether the fleet's manifest may set it."""

    doc: str
    low: float | None
    high: float | None
    fleet: bool


def setting(
    default: T,
    doc: str,
    low: float | None = None,
    high: float | None = None,
    *,
    fleet: bool = False,
) -> T:
    """A field of a frozen settings dataclass.

    Its type may be bool, int, float, str, Path, a Literal, a tuple of one of these, another
    settings class, a Mapping from names to any of these, or any of these or None.

    `fleet` lets the manifest set it. That is for what shapes answers and budgets. It is never for
    a command, a path, a key, an address or a privacy setting, nor for what could cut a device off
    from the manifest that would undo it.
    """
    rule = FieldRule(doc, low, high, fleet)
    return field(default_factory=lambda: default, metadata={"rule": rule})
