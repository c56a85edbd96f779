"""What each syntax of arguments provides, and grammars of values for those that nest like JSON."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from gnusnode.base.constants import Json
from gnusnode.inference.chat.prompt.rules import MAX_UNORDERED, Rules
from gnusnode.inference.chat.prompt.syntax.numbers import number_rule
from gnusnode.inference.schemas.shapes import Array, Constants, Number, Object, Shape, Text, Value

Key = str | Text  # a listed property, or a kind of name


class ArgumentReader(ABC):
    """Turns one call's arguments into JSON as they arrive. The grammar has checked them."""

    closed = False

    @abstractmethod
    def read(self, text: str) -> tuple[str, int]:
        """More of the JSON, and how much of the text it took. The rest must be offered again."""


class ArgumentSyntax(ABC):
    """A way to write arguments. It covers their closing bracket or tag, so a reader can end."""

    name: str
    markers: tuple[str, ...] = ()  # texts of its own that may be control tokens

    @abstractmethod
    def rule(self, schema: Value, rules: Rules) -> str: ...

    @abstractmethod
    def write(self, arguments: Json) -> str: ...

    @abstractmethod
    def reader(self, schema: Value) -> ArgumentReader: ...


class ValueSyntax(ABC):
    """How a syntax writes the parts of a value. Methods give expressions of a grammar."""

    any_order = True  # of an object's properties

    @abstractmethod
    def constants_rule(self, values: Sequence[Any], rules: Rules) -> str: ...

    @abstractmethod
    def string_rule(self, text: Text, rules: Rules) -> str: ...

    @abstractmethod
    def key_rule(self, key: Key, rules: Rules) -> str:
        """A key of a nested object, and what stands between it and its value."""

    @abstractmethod
    def comma_rule(self, rules: Rules) -> str: ...

    def gap_rule(self, rules: Rules) -> str:
        """What may stand just inside a bracket."""
        return ""


class ValueRules:
    """Adds the rules for values to a grammar."""

    def __init__(self, syntax: ValueSyntax, rules: Rules) -> None:
        self._syntax, self._rules = syntax, rules
        self._comma, self._gap = syntax.comma_rule(rules), syntax.gap_rule(rules)
        self._values: dict[Value, str] = {}
        self._shapes: dict[int, str] = {}  # by id, since many values may share a large one

    def value(self, value: Value) -> str:
        if value not in self._values:
            name = self._values[value] = self._rules.declare()  # first, since it may hold itself
            self._rules.define(name, " | ".join(map(self.shape, value.shapes)))
        return self._values[value]

    def shape(self, shape: Shape) -> str:
        if id(shape) not in self._shapes:
            self._shapes[id(shape)] = self._rules.either(self._shape(shape))
        return self._shapes[id(shape)]

    def _shape(self, shape: Shape) -> str:
        syntax, rules = self._syntax, self._rules
        match shape:
            case Constants():
                return syntax.constants_rule(shape.values, rules)
            case Number():
                return number_rule(shape, rules)
            case Text():
                return syntax.string_rule(shape, rules)
            case Array():
                return f'"[" {self._gap} {self._items(shape)} {self._gap} "]"'
        return f'"{{" {self._gap} {self.members(shape, syntax.key_rule)} {self._gap} "}}"'

    def members(self, shape: Object, key_rule: Callable[[Key, Rules], str]) -> str:
        def member(key: Key, value: Value) -> str:
            return f"{key_rule(key, self._rules)} {self.value(value)}"

        return members_rule(
            shape, member, self._comma, self._rules, any_order=self._syntax.any_order
        )

    def _items(self, shape: Array) -> str:
        rules, comma = self._rules, self._comma
        if (choices := _distinct_choices(shape)) is not None:
            items = [(self._syntax.constants_rule([each], rules), False) for each in choices]
            return rules.any_order(items, comma, least=shape.least, most=shape.most)
        first = list(shape.first)
        usable = next((i for i, item in enumerate(first) if not item.shapes), len(first))
        rest = '""'
        if usable == len(first) and shape.rest.shapes:
            item, most = self.value(shape.rest), shape.most
            if not first:
                return rules.separated(item, comma, shape.least, most)
            left = None if most is None else most - usable
            rest = rules.repeated(f"{comma} {item}", max(shape.least - usable, 0), left)
        for index in reversed(range(usable)):
            rest = f"{comma if index else ''} {self.value(first[index])} {rest}"
            rest = rest if index < shape.least else rules.either(rest, '""')
        return rest


def members_rule(
    shape: Object,
    member: Callable[[Key, Value], str],
    comma: str,
    rules: Rules,
    *,
    any_order: bool,
) -> str:
    """An object's members. In a fixed order, a model that skips ahead loses those before."""
    properties = shape.properties.items()
    listed = [(member(k, value), k in shape.required) for k, value in properties if value.shapes]
    others = [member(name, value) for name, value in shape.others if value.shapes]
    other, least, most = rules.either(*others) if others else None, shape.least, shape.most
    optional = len(listed) > len(shape.required)
    counted = optional and (least > len(shape.required) or most is not None)
    if listed and len(listed) <= MAX_UNORDERED and (any_order or counted or not shape.ordered):
        if other is None:
            return rules.any_order(listed, comma, least=least, most=most)
        if least <= len(listed) and most is None:
            return rules.any_order(listed, comma, least=least, other=other)
    more = max(least - len(listed), 0), None if most is None else most - len(shape.required)
    if other is not None and more[1] != 0:
        listed.append((rules.separated(other, comma, max(more[0], 1), more[1]), more[0] > 0))
    return rules.in_order(listed, comma)


def _distinct_choices(shape: Array) -> list[Any] | None:
    """The items of a set of constants, if a grammar can keep count of them."""
    kinds = shape.rest.shapes
    constants = [kind for kind in kinds if isinstance(kind, Constants)]
    if not shape.unique or shape.first or len(constants) < len(kinds):
        return None
    choices = {json.dumps(value): value for kind in constants for value in kind.values}
    return list(choices.values()) if shape.least <= len(choices) <= MAX_UNORDERED else None
