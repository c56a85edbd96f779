"""Reads a modern schema into shapes: follows `$ref`, merges `allOf`, and spreads `anyOf`.

What no shape can say, such as `not` and `if`, is left to the `schema` verifier. Shapes are also
narrower than a schema where small models need that: an object that lists its properties, and a
tuple, get no more unless the schema asks for more.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from gnusnode.inference.model.messages import Schema
from gnusnode.inference.schemas import SchemaError
from gnusnode.inference.schemas.dialects import BOUNDS, TYPES, types_of
from gnusnode.inference.schemas.formats import format_pattern
from gnusnode.inference.schemas.patterns import Regex, read_pattern
from gnusnode.inference.schemas.shapes import Array, Constants, Number, Object, Shape, Text, Value

MAX_SHORTEST = 16_384  # characters. Finding forced tokens takes quadratic time in their number
SPARE_STEPS = 2_000  # beyond one for each character of the schema
SHAPE_STEPS = 4  # that making shapes counts as
MAX_OPTIONAL_ITEMS = 64  # at the end of a tuple
MAX_OPTIONAL_PROPERTIES = 900  # llguidance weighs 2,000 items at once, and each takes two
MAX_NAME_PATTERNS = 64
MAX_HELD_PATTERNS = 4  # on one string; the verifier checks the rest

Nodes = Sequence[Schema]  # schemas that must all hold
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}
_CONDITIONS = {"if", "dependentSchemas", "dependentRequired"}  # may ask for unlisted properties
_COMBINERS = {"$ref", "$defs", "allOf", "anyOf", "oneOf"}
_STRING: Schema = {"type": ["string"]}


def read_shapes(schema: Schema) -> Value:
    """Raises `SchemaError`, also if the work or the shortest answer would be out of all measure."""
    return _ShapeReader(schema).read()


class _ShapeReader:
    """Makes one `Value` for each set of schemas that meet at some place."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = SPARE_STEPS + len(json.dumps(root))
        self._values: dict[frozenset[int], Value] = {}
        self._known: dict[frozenset[int], list[Shape]] = {}
        self._tree = cache(lambda pattern: read_pattern(pattern).tree)
        self._found: list[tuple[Value, list[Any]]] = []

    def read(self) -> Value:
        top = self._value([self._root])
        for value, parts in self._found:  # the list grows while it is read
            value.shapes = [s for nodes in self._alternatives(parts) for s in self._shapes(nodes)]
        self._measure([value for value, _ in reversed(self._found)])
        if not top.shapes:
            raise SchemaError("is unsatisfiable: no value can meet it")
        return top

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise SchemaError("has too many combinations of anyOf, oneOf, allOf and $ref")

    def _value(self, schemas: Iterable[Any]) -> Value:
        given = list(schemas)
        self._spend(1 + len(given))
        parts = [self._target(e) if e and e.keys() == {"$ref"} else e for e in given if e != {}]
        if (key := frozenset(map(id, parts))) not in self._values:
            self._values[key] = Value()
            self._found.append((self._values[key], parts))
        return self._values[key]

    def _measure(self, values: list[Value]) -> None:
        """Finds each value's shortest form, and drops the shapes that have none."""
        shapes = [shape for each in self._known.values() for shape in each]
        size = sum(len(value.shapes) for value in values)
        size += sum(len(shape.properties) for shape in shapes if isinstance(shape, Object))
        lengths: dict[int, float] = {}
        while lengths != (lengths := _shortened(values)):
            self._spend(size // 8)
        if any(MAX_SHORTEST < length < math.inf for length in lengths.values()):
            raise SchemaError(f"asks for a value of over {MAX_SHORTEST} characters")
        for value in values:
            value.shapes = [shape for shape in value.shapes if lengths[id(shape)] < math.inf]

    def _alternatives(self, parts: list[Any]) -> Iterator[Nodes]:
        """Each way to meet all the parts, as schemas whose own keywords must hold."""
        ways: list[tuple[dict[int, Schema], list[Any]]] = [({}, parts[::-1])]
        while ways:
            met, waiting = ways.pop()
            while waiting:
                self._spend(1)
                node = waiting.pop()
                if isinstance(node, list):
                    self._spend(len(node) * (len(met) + len(waiting)))
                    ways += [(dict(met), [*waiting, option]) for option in reversed(node)]
                    break
                if node is False or node.get("not") == {}:
                    break
                if id(node) not in met:
                    met[id(node)] = node
                    waiting += [node[key] for key in ("oneOf", "anyOf") if key in node]
                    waiting += reversed(node.get("allOf", ()))
                    if "$ref" in node:
                        waiting.append(self._target(node))
            else:
                yield [node for node in met.values() if node.keys() - _COMBINERS]

    def _target(self, node: Schema) -> Any:
        return self._root["$defs"][node["$ref"].rpartition("/")[2]]

    def _shapes(self, nodes: Nodes) -> list[Shape]:
        if (key := frozenset(map(id, nodes))) not in self._known:
            self._spend(SHAPE_STEPS)
            self._known[key] = self._new_shapes(nodes)
        return self._known[key]

    def _new_shapes(self, nodes: Nodes) -> list[Shape]:
        types = _types(nodes)
        if lists := _each(nodes, "enum"):
            return [self._constants(lists, types, nodes)]
        if not _each(nodes, "type"):
            types = {kind for key, kind in _IMPLIED.items() if _each(nodes, key)} or types
        words = (True, False) * ("boolean" in types) + (None,) * ("null" in types)
        shapes: list[Shape] = [Constants(words)] if words else []
        if "integer" in types:
            shapes.append(_number(nodes, whole="number" not in types))
        if "string" in types:
            shapes.append(self._text(nodes))
        if "array" in types:
            shapes.append(self._array(nodes))
        if "object" in types:
            shapes.append(self._object(nodes))
        return shapes

    def _constants(self, lists: list[list[Any]], types: set[str], nodes: Nodes) -> Constants:
        spelt = [{json.dumps(value): value for value in each} for each in lists]
        self._spend(sum(len(nodes) + len(text) // 8 for each in spelt for text in each))
        shared = {text: v for text, v in spelt[0].items() if all(text in each for each in spelt)}
        if any(len(text) > MAX_SHORTEST for text in shared):
            raise SchemaError(f"has a constant of over {MAX_SHORTEST} characters")
        fitting = (v for v in shared.values() if types_of(v) & types and _fits(v, nodes))
        return Constants(tuple(fitting))

    def _text(self, nodes: Nodes) -> Text:
        patterns = _each(nodes, "pattern")[:MAX_HELD_PATTERNS]
        formats = filter(None, map(format_pattern, _each(nodes, "format")))
        trees = dict.fromkeys([*map(self._tree, patterns), *formats])
        return Text(tuple(trees), *_counts(nodes, "Length"))

    def _array(self, nodes: Nodes) -> Array:
        least, most = _counts(nodes, "Items")
        length = max(map(len, _each(nodes, "prefixItems")), default=0)
        first = tuple(self._value(_item(node, at) for node in nodes) for at in range(length))[:most]
        rest = _each(nodes, "items")
        if length and not rest and least <= length:
            rest = [False]
        optional = MAX_OPTIONAL_ITEMS if _each(nodes, "minItems") else 0
        least = max(least, len(first) - optional)
        return Array(first, self._value(rest), least, most, bool(_each(nodes, "uniqueItems")))

    def _object(self, nodes: Nodes) -> Object:
        least, most = _counts(nodes, "Properties")
        listed = dict.fromkeys(name for each in _each(nodes, "properties") for name in each)
        required = dict.fromkeys(name for each in _each(nodes, "required") for name in each)
        rules = [_STRING, *_each(nodes, "propertyNames")]
        kinds = [s for each in self._alternatives(rules) for s in self._shapes(each)]
        named = dict.fromkeys(n for s in kinds if isinstance(s, Constants) for n in s.values)
        texts = [shape for shape in kinds if isinstance(shape, Text)]
        is_open = (
            not listed
            or least > len(listed | required)
            or any(_CONDITIONS & node.keys() or "additionalProperties" in node for node in nodes)
        )
        names = tuple(n for n in listed | named | required if texts or n in named or n in required)
        if len(names) - len(required) > MAX_OPTIONAL_PROPERTIES:
            raise SchemaError(f"has over {MAX_OPTIONAL_PROPERTIES} optional keys in one object")
        properties = {n: self._value(_property(node, n) for node in nodes) for n in names}
        others = [
            (replace(text, patterns=text.patterns + found, barred=barred, excluded=names), value)
            for found, barred, value in self._unlisted(nodes, is_open=is_open)
            for text in texts
        ]
        self._spend(len(others) * (1 + len(names)))
        return Object(properties, frozenset(required), tuple(others), least, most, bool(listed))

    def _unlisted(
        self, nodes: Nodes, *, is_open: bool
    ) -> Iterator[tuple[tuple[Regex, ...], tuple[Regex, ...], Value]]:
        """Each kind of unlisted property: the patterns that its name has and lacks, its value."""
        by_pattern = {k: v for each in _each(nodes, "patternProperties") for k, v in each.items()}
        if len(by_pattern) > MAX_NAME_PATTERNS:
            raise SchemaError(f"has over {MAX_NAME_PATTERNS} patternProperties in one object")
        unmatched = [node for node in nodes if "patternProperties" not in node]
        always, rest = (_each(each, "additionalProperties") for each in (unmatched, nodes))
        for pattern, part in by_pattern.items():
            yield (self._tree(pattern),), (), self._value([part, *always])
        if is_open and False not in rest and (rest or not by_pattern):
            yield (), tuple(map(self._tree, by_pattern)), self._value(rest)


def _shortened(values: list[Value]) -> dict[int, float]:
    """One round of lowering each value's `shortest`. Gives the length of each shape, by its id."""
    lengths: dict[int, float] = {}
    for value in values:
        lengths |= {id(shape): shape.shortest for shape in value.shapes if id(shape) not in lengths}
        value.shortest = min((lengths[id(shape)] for shape in value.shapes), default=math.inf)
    return lengths


def _each(nodes: Nodes, keyword: str) -> list[Any]:
    return [node[keyword] for node in nodes if keyword in node]


def _types(nodes: Nodes) -> set[str]:
    types = set(TYPES)
    for listed in _each(nodes, "type"):
        types &= {*listed, "integer"} if "number" in listed else {*listed}
    return types


def _counts(nodes: Nodes, of: str) -> tuple[int, int | None]:
    """An upper limit that no answer could reach is none."""
    reachable = (most for most in _each(nodes, f"max{of}") if most <= 4 * MAX_SHORTEST)
    least = max(_each(nodes, f"min{of}"), default=0)
    return min(least, MAX_SHORTEST + 1), min(reachable, default=None)


def _number(nodes: Nodes, *, whole: bool) -> Number:
    lows, highs = (
        [(n, key != closed) for key in (closed, exclusive) for n in _each(nodes, key)]
        for closed, exclusive in BOUNDS.items()
    )
    return Number(
        whole,
        max(lows, default=Number.low),
        min(highs, key=lambda bound: (bound[0], not bound[1]), default=Number.high),
        max(_each(nodes, "multipleOf"), default=None),
    )


def _fits(value: Any, nodes: Nodes) -> bool:
    """Whether a constant keeps to the bounds beside it."""
    if isinstance(value, str):
        least, most = _counts(nodes, "Length")
        return least <= len(value) and (most is None or len(value) <= most)
    if "number" not in types_of(value):
        return True
    return _number([*nodes, {"minimum": value, "maximum": value}], whole=False).shortest < math.inf


def _item(node: Schema, index: int) -> Any:
    first = node.get("prefixItems", ())
    return first[index] if index < len(first) else node.get("items", {})


def _property(node: Schema, name: str) -> Any:
    if name in node.get("properties", ()):
        return node["properties"][name]
    return {} if "patternProperties" in node else node.get("additionalProperties", {})
