"""A schema taken apart, for grammars that write its parts in an order or syntax of their own."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from gnusnode.model.messages import Schema

TYPES = ("string", "number", "boolean", "null", "array", "object")
MAX_CACHED_PARTS = 1024
_SHARED = ("$defs", "definitions")


class SchemaParts:
    """A schema as `enforceable` gives it. Its parts allow at least all that it allows."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.root: Schema = json.loads(text)

    def branches(self, schema: Any) -> list[Schema]:
        """The schema as alternatives, each with an `enum` or else with one `type`."""
        found: list[Schema] = []
        seen, waiting = set(), [schema]
        while waiting:
            node = waiting.pop()
            if node is False or id(node) in seen:
                continue
            seen.add(id(node))
            node = node if isinstance(node, dict) else {}
            options = node.get("anyOf") or node.get("oneOf") or node.get("allOf")
            if "const" in node or "enum" in node:
                found.append({"enum": [node["const"]] if "const" in node else node["enum"]})
            elif "$ref" in node and "properties" not in node:
                waiting.append(self._target(node["$ref"]))
            elif options and "properties" not in node:
                waiting += reversed(options)
            else:
                kinds = node.get("type") or ("object" if "properties" in node else TYPES)
                found += [
                    node | {"type": k} for k in ([kinds] if isinstance(kinds, str) else kinds)
                ]
        return found

    def objects(self, schema: Any) -> list[Schema]:
        return [branch for branch in self.branches(schema) if branch.get("type") == "object"]

    def standalone(self, schema: Any) -> str | None:
        """A part as a schema of its own. None if it means nothing, or something else, that way."""
        part = dict(schema) if isinstance(schema, dict) else {}
        part.pop("description", None)  # so that parts which are alike are compiled once
        if references := list(_references(part)):
            part |= {key: self.root[key] for key in _SHARED if key in self.root}
            references = list(_references(part))
        if schema is False or not all(str(r).startswith(("#/$defs/", "#/def")) for r in references):
            return None
        text = json.dumps(part | {"x-guidance": self.root["x-guidance"]})
        return text if _compiles(text) else None

    def scalar(self, branch: Schema) -> str | None:
        """A branch that is no array or object, as a schema of its own."""
        return self.standalone({k: v for k, v in branch.items() if not isinstance(v, dict | list)})

    def in_order(self, value: Any, schema: Any) -> Any:
        """The value, with the keys of each object in the order that the schema lists them."""
        if isinstance(value, list):
            items = [b["items"] for b in self.branches(schema) if "items" in b]
            return [self.in_order(item, {"anyOf": items}) for item in value]
        if not isinstance(value, dict):
            return value
        listed = [branch.get("properties", {}) for branch in self.objects(schema)]
        whole = [properties for properties in listed if value.keys() <= properties.keys()]
        known = {key: part for each in whole[:1] or listed for key, part in each.items()}
        keys = [key for key in known | value if key in value]
        return {key: self.in_order(value[key], known.get(key)) for key in keys}

    def _target(self, reference: Any) -> Any:
        node: Any = self.root
        for step in unquote(str(reference)).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return node


def members(branch: Schema) -> tuple[dict[str, Any], dict[str, Any]]:
    """An object's required properties, and its optional ones."""
    listed = branch.get("properties", {})
    required = {key: listed.get(key, {}) for key in branch.get("required", [])}
    return required, {key: part for key, part in listed.items() if key not in required}


def is_closed(branch: Schema) -> bool:
    """Whether the object has only the properties that it lists."""
    return branch.get("additionalProperties") is False and not branch.get("patternProperties")


def _references(node: Any) -> Iterator[Any]:
    if isinstance(node, dict) and "$ref" in node:
        yield node["$ref"]
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _references(child)


@lru_cache(MAX_CACHED_PARTS)
def _compiles(schema: str) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
