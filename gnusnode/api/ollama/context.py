"""The `context` of `/api/generate`: integers that a client hands back to go on with a conversation.

Ollama's are tokens. These are the turns as JSON, four characters to an integer, so that the node
stores nothing, and they still hold when the model has changed.
"""

import json
import struct
from collections.abc import Sequence

from pydantic_core import from_json

from gnusnode.constants import Json
from gnusnode.errors import BadRequest


def pack(turns: Sequence[Json]) -> list[int]:
    text = json.dumps(turns).encode("ascii")
    return [word for (word,) in struct.iter_unpack("<i", text + b" " * (-len(text) % 4))]


def unpack(context: Sequence[int]) -> list[Json]:
    try:
        turns = from_json(struct.pack(f"<{len(context)}i", *context) or b"[]")
    except (struct.error, ValueError):
        turns = None
    if not isinstance(turns, list):
        message = "`context` must be that of an earlier answer of a gnusnode. Or use /api/chat."
        raise BadRequest(message, param="context")
    return turns
