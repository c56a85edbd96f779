"""JSON Schemas as clients write them, read once for both the grammar and the verifiers."""

from collections.abc import Iterator
from typing import Any


class SchemaError(ValueError):
    """A schema that cannot be used. The message goes on from the schema's name: "has no ..."."""


def keywords_in(schema: Any) -> Iterator[tuple[str, Any]]:
    """Each key with its value, unread, from any depth of a schema or a list of them."""
    waiting = [schema]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            waiting += node.values()
            yield from node.items()
