"""Rewrites a schema of any draft, or a loose one, as the strict 2020-12 schema that was meant.

Only keywords that limit a value are kept. One whose own value makes no sense, such as
`"required": null`, is dropped. Every `$ref` comes out as `#/$defs/NUMBER`.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from gnusnode.inference.model.messages import Schema
from gnusnode.inference.schemas import SchemaError
from gnusnode.inference.schemas.patterns import read_pattern

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

_OTHER_NAMES = {
    "string": "str date datetime",
    "number": "float double decimal",
    "integer": "int long",
    "boolean": "bool",
    "null": "none",
    "array": "list tuple set",
    "object": "dict map",
}
_TYPE_NAMED = {name: kind for kind in TYPES for name in (kind, *_OTHER_NAMES[kind].split())}
_FORMAT_NAMED = {"url": "uri", "datetime": "date-time", "ip-address": "ipv4"}

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ONE_SCHEMA = ["items", "contains", "additionalProperties", "propertyNames", "not", "if", "then"]
_ONE_SCHEMA += ["else", "unevaluatedItems", "unevaluatedProperties"]
_LISTED_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas")
_COUNTS = [m + of for m in ("min", "max") for of in ("Length", "Items", "Properties", "Contains")]
BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_NOWHERE = "https://schema.invalid/"  # the address of a schema that gives itself none
_INDEX = re.compile("[0-9]{1,9}").fullmatch


def modern(schema: Schema) -> Schema:
    """Raises `SchemaError`."""
    return _Rewriter(schema).whole()


def types_of(value: Any) -> set[str]:
    """The types that a JSON value has."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return {"number"} if value % 1 else {"number", "integer"}
    return {"null" if value is None else _TYPE_NAMED[type(value).__name__]}


class _Rewriter:
    """Rewrites one schema, and each place in it that a `$ref` points to."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._references = References(root)
        self._numbers: dict[int, int] = {}
        self._targets: list[Any] = []
        self._done: dict[int, Schema] = {}
        self._portable = cache(lambda pattern: read_pattern(pattern).portable)

    def whole(self) -> Schema:
        root = self._rewritten(self._root)
        # The list grows while it is read.
        definitions = {str(n): self._schema(target) for n, target in enumerate(self._targets)}
        return root | {"$defs": definitions} if definitions else root

    def _schema(self, given: Any) -> Schema | bool:
        if isinstance(given, str) and given.lower() in _TYPE_NAMED:
            return {"type": _types(given)}
        return self._rewritten(given) if isinstance(given, dict) else given is not False and {}

    def _rewritten(self, given: Schema) -> Schema:
        if id(given) not in self._done:
            node = _renamed({k: v for k, v in given.items() if v is not None or k == "const"})
            found = _kinds(node) | _numbers(node) | _strings(node, self._portable) | _names(node)
            found |= self._children(node) | self._reference(node, given)
            if node.get("uniqueItems") is True:
                found["uniqueItems"] = True
            if node.get("nullable") is True:  # OpenAPI 3.0
                found = {"anyOf": [found, {"type": ["null"]}]}
            self._done[id(given)] = found
        return self._done[id(given)]

    def _children(self, node: Schema) -> Schema:
        found: Schema = {key: self._schema(node[key]) for key in _ONE_SCHEMA if key in node}
        for key in _LISTED_SCHEMAS:
            if listed := _as(list, node.get(key)):
                found[key] = [self._schema(each) for each in listed]
        for key in _NAMED_SCHEMAS:
            for name, each in _as(dict, node.get(key)).items():
                name = self._portable(name) if key == "patternProperties" else name
                found.setdefault(key, {})[name] = self._schema(each)
        return found

    def _reference(self, node: Schema, source: Schema) -> Schema:
        reference = next((node[key] for key in _REFERENCES if isinstance(node.get(key), str)), None)
        if reference is None:
            return {}
        target = self._references.target(reference, source)
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append(target)
        return {"$ref": f"#/$defs/{self._numbers[id(target)]}"}


def _renamed(node: Schema) -> Schema:
    """With the keywords of earlier drafts under today's names."""
    if isinstance(items := node.get("items"), list):
        del node["items"]
        if len(items) == 1 and "additionalItems" not in node:  # "a list of these"
            node["items"] = items[0]
        else:
            node["prefixItems"] = items
        if "additionalItems" in node:
            node["items"] = node["additionalItems"]
    if needs := _as(dict, node.get("dependencies")).items():
        node["dependentRequired"] = {k: v for k, v in needs if isinstance(v, list | str)}
        node["dependentSchemas"] = {k: v for k, v in needs if isinstance(v, dict | bool)}
    if "divisibleBy" in node:
        node.setdefault("multipleOf", node["divisibleBy"])
    return node


def _kinds(node: Schema) -> Schema:
    found: Schema = {}
    if "const" in node:
        found["enum"] = [node["const"]]
    elif isinstance(node.get("enum"), list):
        found["enum"] = node["enum"]
    types = _types(node.get("type", []))
    # Home Assistant calls any list of choices strings. What is listed counts for more.
    listed = [types_of(value) for value in found.get("enum", [])]
    if types and (not listed or any(each.intersection(types) for each in listed)):
        found["type"] = types
    return found


def _types(given: Any) -> list[str]:
    """Empty for any type. Ollama's client joins several with commas."""
    listed = given if isinstance(given, list) else [given]
    names = [name for each in listed for name in re.findall(r"[^\s,|]+", str(each).lower())]
    if "any" in names:
        return []
    if unknown := [name for name in names if name not in _TYPE_NAMED]:
        raise SchemaError(f"has the type {unknown[0][:100]}, which is none of {', '.join(TYPES)}")
    return list(dict.fromkeys(_TYPE_NAMED[name] for name in names))


def _numbers(node: Schema) -> Schema:
    keys = (*_COUNTS, *BOUNDS, *BOUNDS.values(), "multipleOf")
    read = {k: n for k in keys if k in node and (n := _number(node[k])) is not None}
    found = {key: number for key, number in read.items() if key not in _COUNTS}
    found |= {key: int(number) for key, number in read.items() if key in _COUNTS and number >= 0}
    for bound, exclusive in BOUNDS.items():
        if node.get(exclusive) is True and bound in found:  # draft 4
            found[exclusive] = found.pop(bound)
    if found.get("multipleOf", 1) <= 0:
        del found["multipleOf"]
    return found


def _number(given: Any) -> float | None:
    if isinstance(given, int | float | str) and not isinstance(given, bool):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := float(given)):
                return given if isinstance(given, int) else number
    return None


def _strings(node: Schema, portable: Callable[[str], str]) -> Schema:
    found: Schema = {}
    if isinstance(node.get("pattern"), str):
        found["pattern"] = portable(node["pattern"])
    # Beside a pattern these two mislead: zod's "time" has no offset, and its "regex" is no regex.
    if isinstance(name := node.get("format"), str) and not (found and name in ("time", "regex")):
        found["format"] = _FORMAT_NAMED.get(name, name)
    return found


def _names(node: Schema) -> Schema:
    """The properties that must be there. Draft 3 says so on the property."""
    properties = _as(dict, node.get("properties")).items()
    marked = [name for name, each in properties if _as(dict, each).get("required") is True]
    needs = _as(dict, node.get("dependentRequired"))
    found = {
        "required": _texts([*_texts(node.get("required")), *marked]),
        "dependentRequired": {name: _texts(others) for name, others in needs.items()},
    }
    return {key: value for key, value in found.items() if value}


def _texts(given: Any) -> list[str]:
    listed = given if isinstance(given, list) else [given]
    return list(dict.fromkeys(each for each in listed if isinstance(each, str)))


def _as(kind: type, given: Any) -> Any:
    return given if isinstance(given, kind) else kind()


class References:
    """Finds what a `$ref` points to, within one schema. Nothing is ever fetched."""

    def __init__(self, root: Schema) -> None:
        self._named: dict[str, Schema] = {_NOWHERE: root}
        self._scopes: dict[int, tuple[str, tuple[Schema, ...]]] = {}
        self._index(root, _NOWHERE, ())

    def target(self, reference: str, source: Schema) -> Any:
        """What the reference means where `source` has it. Raises `SchemaError`."""
        base, enclosing = self._scopes.get(id(source), (_NOWHERE, ()))
        address, fragment = urldefrag(_joined(base, reference))
        if address not in self._named:
            raise SchemaError(
                f"has a $ref to {reference}, and no $ref is ever fetched. Put it in $defs"
            )
        if fragment[:1] not in ("", "/"):
            found = [self._named.get(f"{address}#{fragment}")]
        else:
            # A schema that was pasted into another still points to its own definitions.
            found = [_follow(fragment, start) for start in (self._named[address], *enclosing)]
        for each in found:
            if isinstance(each, dict | bool):
                return each
        raise SchemaError(f"has a $ref to {reference}, where there is no schema")

    def _index(self, node: Any, base: str, enclosing: tuple[Schema, ...]) -> None:
        if isinstance(node, list):
            for item in node:
                self._index(item, base, enclosing)
        if not isinstance(node, dict):
            return
        if isinstance(name := node.get("$id", node.get("id")), str):
            address = _joined(base, name).removesuffix("#")
            self._named.setdefault(address, node)
            base = urldefrag(address).url
        for key in "$anchor", "$dynamicAnchor":
            if isinstance(node.get(key), str):
                self._named[f"{base}#{node[key]}"] = node
        if "$defs" in node or "definitions" in node:
            enclosing = (node, *enclosing)
        self._scopes[id(node)] = base, enclosing
        self._index(list(node.values()), base, enclosing)


def _joined(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin would drop a base such as urn:shop
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        raise SchemaError(f"has an address that cannot be read: {reference}") from None


def _follow(pointer: str, node: Any) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(node, list):
            node = node[int(step)] if _INDEX(step) and int(step) < len(node) else None
        elif isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return node
