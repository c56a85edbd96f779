"""A client's JSON Schema, reshaped into one that a grammar can enforce.

What the grammar cannot enforce is dropped here, and left to the `schema` verifier, which checks the
finished answer against the schema as the client wrote it.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from gnusnode.errors import BadRequest
from gnusnode.model.messages import Schema

MAX_WHITESPACE = 20
MAX_CACHED_SCHEMAS = 128

_LAYOUTS: dict[str, dict[str, Any]] = {
    "spaced": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    "compact": {"whitespace_flexible": False},
    "flexible": {"whitespace_pattern": rf"[ \n\t]{{1,{MAX_WHITESPACE}}}"},
}
_NAMED_CHILDREN = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("items", "prefixItems", "additionalItems", "additionalProperties")
_BRANCHES = ("anyOf", "oneOf", "allOf")
_OPENERS = frozenset({"additionalProperties", "patternProperties", "minProperties"})
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # look-around, back-reference, word boundary


def enforceable(schema: Schema, whitespace: str, param: str) -> str:
    """The schema as llguidance is to read it. `param` names its place in the request."""
    return _enforceable(json.dumps(schema), whitespace, param)


@lru_cache(MAX_CACHED_SCHEMAS)
def _enforceable(text: str, whitespace: str, param: str) -> str:
    schema = json.loads(text)
    nodes = list(_walk(schema))
    merges = any(map(_merges, nodes))
    for node in nodes:
        _relax(node)
        if not merges:
            _close(node)
    schema["x-guidance"] = _LAYOUTS[whitespace] | {"lenient": True}
    reshaped = json.dumps(schema)
    try:
        cause = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(reshaped))
    except ValueError as error:
        cause = str(error)
    if cause:
        raise BadRequest(_explain(cause, param), param=param, code="invalid_schema")
    return reshaped


def _walk(node: Any) -> Iterator[Schema]:
    if isinstance(node, list):
        for item in node:
            yield from _walk(item)
    elif isinstance(node, dict):
        yield node
        for key in _CHILDREN + _BRANCHES:
            yield from _walk(node.get(key))
        for key in _NAMED_CHILDREN:
            if isinstance(named := node.get(key), dict):
                yield from _walk(list(named.values()))


def _merges(node: Schema) -> bool:
    """Whether one object's properties may be spread over several schemas."""
    branches = node.get("allOf")
    if isinstance(branches, list) and len(branches) > 1:
        return True
    return ("properties" in node or "required" in node) and any(
        key in node for key in (*_BRANCHES, "$ref", "if")
    )


def _close(node: Schema) -> None:
    """Allow only the listed properties. Small models invent more, and seldom stop."""
    listed, required = node.get("properties"), node.get("required", [])
    if not listed or not isinstance(listed, dict) or not isinstance(required, list):
        return
    if not _OPENERS & node.keys() and all(str(name) in listed for name in required):
        node["additionalProperties"] = False


def _relax(node: Schema) -> None:
    pattern = node.get("pattern")
    if isinstance(pattern, str) and _BEYOND_REGULAR.search(pattern) and _parses(pattern):
        del node["pattern"]


def _parses(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return True


def _explain(cause: str, param: str) -> str:
    if remote := re.search(r"Resource '(.*)' is not present", cause):
        return f"{param} has a $ref to {remote[1]}, and no $ref is ever fetched. Put it in $defs."
    return f"{param} cannot be enforced: {cause.strip()[:500]}"
