"""What a schema allows, in the few forms that grammars are built from."""

import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gnusnode.inference.schemas.patterns import Regex


@dataclass(eq=False)
class Value:
    """What may stand at one place in an answer. It may hold itself; with no shape, nothing fits."""

    shapes: list["Shape"] = field(default_factory=list)
    shortest: float = math.inf  # about how many characters it takes at least

    @property
    def objects(self) -> list["Object"]:
        return [shape for shape in self.shapes if isinstance(shape, Object)]


@dataclass(frozen=True)
class Constants:
    """One of these."""

    values: tuple[Any, ...]

    @cached_property
    def shortest(self) -> float:
        return min((len(json.dumps(each)) for each in self.values), default=math.inf)


@dataclass(frozen=True)
class Number:
    """A number. Each bound comes with whether it is exclusive."""

    whole: bool
    low: tuple[float, bool] = (-math.inf, False)
    high: tuple[float, bool] = (math.inf, False)
    step: float | None = None

    @property
    def shortest(self) -> float:
        (low, above), (high, below) = self.low, self.high
        return 1 if low < high or (low == high and not (above or below)) else math.inf


@dataclass(frozen=True)
class Text:
    """A string in which each of the patterns is found."""

    patterns: tuple[Regex, ...] = ()
    least: int = 0
    most: int | None = None
    barred: tuple[Regex, ...] = ()  # patterns that must not be found
    excluded: tuple[str, ...] = ()  # strings that it must not be

    @property
    def shortest(self) -> float:
        least = max([self.least, *(pattern.shortest for pattern in self.patterns)])
        return least + 2 if self.most is None or least <= self.most else math.inf


@dataclass(frozen=True)
class Array:
    """The `first` items in order, then any number of `rest`."""

    first: tuple[Value, ...]
    rest: Value
    least: int
    most: int | None
    unique: bool

    def item(self, index: int) -> Value:
        return self.first[index] if index < len(self.first) else self.rest

    @property
    def shortest(self) -> float:
        if self.most is not None and self.most < self.least:
            return math.inf
        more = self.least - len(self.first)
        length = 2 + sum(item.shortest + 1 for item in self.first[: self.least])
        return length + more * (self.rest.shortest + 1) if more > 0 else length


@dataclass(frozen=True)
class Object:
    """The listed properties, and any number of `others`, each a kind of name with its value."""

    properties: dict[str, Value]
    required: frozenset[str]
    others: tuple[tuple[Text, Value], ...]
    least: int
    most: int | None
    ordered: bool  # whether the order of `properties` means anything

    @property
    def shortest(self) -> float:
        fewest = max(self.least, len(self.required))
        unlisted = any(value.shortest < math.inf for _, value in self.others)
        possible = sum(value.shortest < math.inf for value in self.properties.values())
        if (self.most is not None and self.most < fewest) or (possible < fewest and not unlisted):
            return math.inf
        return 2 + 4 * fewest + sum(len(k) + self.properties[k].shortest for k in self.required)


Shape = Constants | Number | Text | Array | Object


def in_order(data: Any, value: Value) -> Any:
    """The data, with the keys of each object in the order that the schema lists them."""
    if isinstance(data, list):
        arrays = [shape for shape in value.shapes if isinstance(shape, Array)]
        places = (_any_of([each.item(index) for each in arrays]) for index in range(len(data)))
        return list(map(in_order, data, places))
    if not isinstance(data, dict):
        return data
    whole = [shape for shape in value.objects if data.keys() <= shape.properties.keys()]
    shapes = whole[:1] or value.objects
    known = {key: part for shape in shapes for key, part in shape.properties.items()}
    other = _any_of([part for shape in shapes for _, part in shape.others])
    return {key: in_order(data[key], known.get(key, other)) for key in known | data if key in data}


def _any_of(values: list[Value]) -> Value:
    return Value([shape for value in values for shape in value.shapes])
