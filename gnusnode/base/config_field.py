"""How a package declares a setting. `config.py` reads, checks and documents them all."""

from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class FieldRule:
    """A setting's description and range, and who may change it when."""

    doc: str
    low: float | None
    high: float | None
    # A manifest may set what shapes answers, and budgets. Never a command, a path, a key, an
    # address or a privacy setting, nor what could cut a device off from the next manifest.
    manifest: bool
    restart: bool  # a reload leaves it as it is


def setting(
    default: T,
    doc: str,
    low: float | None = None,
    high: float | None = None,
    *,
    manifest: bool = False,
    restart: bool = False,
) -> T:
    """A field of a frozen settings dataclass.

    Its type may be bool, int, float, str, Path, a Literal, a tuple of one of these, another
    settings class, a Mapping from names to any of these, or any of these or None.
    """
    rule = FieldRule(doc, low, high, manifest, restart)
    return field(default_factory=lambda: default, metadata={"rule": rule})
