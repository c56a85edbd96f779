"""What several operator commands take: a tenant, and a file in chunks.

Files travel inside the messages, since a daemon in a sandbox cannot reach the operator's folders.
"""

import base64
from collections.abc import Mapping

from gnusnode.constants import Json
from gnusnode.errors import BadRequest
from gnusnode.tenants import Tenant


def tenant_in(arguments: Json, tenants: Mapping[str, Tenant]) -> Tenant:
    name = arguments.get("tenant")
    if not isinstance(name, str) or name not in tenants:
        raise BadRequest(f"No tenant {name!r}. This node has: {', '.join(tenants)}.")
    return tenants[name]


class Upload:
    """A file that arrives in chunks, in order, each with its `offset` and the file's `size`."""

    def __init__(self, max_bytes: int, limit: str) -> None:
        self._max_bytes, self._limit = max_bytes, limit
        self._received = bytearray()

    def add(self, arguments: Json) -> bytes | None:
        """The whole file, with its last chunk."""
        offset, size = arguments.get("offset"), arguments.get("size")
        if offset == 0:
            self._received.clear()
        if offset != len(self._received) or not isinstance(size, int):
            raise BadRequest("A file comes in order, and each chunk gives its size.")
        if size > self._max_bytes:
            raise BadRequest(f"The file has {size:,} bytes, and {self._limit} {self._max_bytes:,}.")
        try:
            self._received += base64.b64decode(arguments.get("data", ""), validate=True)
        except (ValueError, TypeError):
            raise BadRequest("The data is not base64.", param="data") from None
        if len(self._received) < size:
            return None
        data, self._received = bytes(self._received), bytearray()
        return data
