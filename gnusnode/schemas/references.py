"""Finds what a `$ref` points to, within the schema. Nothing is ever fetched."""

import re
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from gnusnode.model.messages import Schema
from gnusnode.schemas import SchemaError

_NOWHERE = "https://schema.invalid/"  # the address of a schema that gives itself none
_INDEX = re.compile("[0-9]{1,9}").fullmatch


class References:
    """The places in one schema that have an address."""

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
