"""How a package declares a setting. `config.py` reads, checks and documents them all."""

from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class FieldRule:
    """A setting's description and range."""

    doc: str
    low: float | None
    high: float | None


def setting(default: T, doc: str, low: float | None = None, high: float | None = None) -> T:
    """A field of a frozen settings dataclass.

    Its type may be bool, int, float, str, Path, a Literal, a tuple of one of these, another
    settings class, a Mapping from names to any of these, or any of these or None.
    """
    return field(default_factory=lambda: default, metadata={"rule": FieldRule(doc, low, high)})
