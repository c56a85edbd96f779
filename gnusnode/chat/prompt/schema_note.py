"""Shows the model an answer's schema, where the client's own words do not describe it.

A grammar only forbids. A model that has not seen the choices takes whichever starts like the word
that it had in mind.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from gnusnode.model.messages import Message, Schema

MAX_SHOWN = 6_000  # characters, which a small device takes many seconds to read


def schema_note(schema: Schema, messages: Sequence[Message]) -> str | None:
    """None if the messages have all of the schema's names, choices and descriptions."""
    text = json.dumps(schema, ensure_ascii=False)
    if len(text) > MAX_SHOWN:
        return None
    said = _plain(" ".join(m.content for m in messages if m.role in ("system", "user")))
    if all(_plain(phrase) in said for phrase in _phrases(schema)):
        return None
    return f"Answer in JSON that fits this schema:\n{text}"


def _phrases(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        for key, child in node.items():
            if key in ("properties", "enum") and isinstance(child, dict | list):
                yield from (each for each in child if isinstance(each, str))
            elif key == "description" and isinstance(child, str):
                yield child
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _phrases(child)


def _plain(text: str) -> str:
    """So that "price range" describes `price_range` and `priceRange`."""
    return re.sub(r"[\W_]+", "", text).casefold()
