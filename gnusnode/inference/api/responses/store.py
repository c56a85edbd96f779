"""Recent responses, in memory, so that a request can go on from one."""

from collections import OrderedDict
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from gnusnode.base.constants import MB, Json
from gnusnode.inference.api.http.errors import NotFound

# For each tenant, so that none pushes out another's.
MAX_RESPONSES = 1024
MAX_BYTES = 8 * MB


@dataclass(frozen=True)
class _Stored:
    """It is all JSON text, whose length is the memory that it takes."""

    response: bytes
    conversation: bytes  # as chat messages, with the answer and without the instructions
    items: dict[str, bytes]  # of the output, by id

    def __len__(self) -> int:
        return len(self.response) + len(self.conversation) + sum(map(len, self.items.values()))


class ResponseStore:
    """Each tenant's latest responses. The least recently used goes first."""

    def __init__(self) -> None:
        self._tenants: dict[str, OrderedDict[str, _Stored]] = {}

    def add(self, tenant: str, response: Json, conversation: list[Json]) -> None:
        items = {item["id"]: to_json(item) for item in response["output"]}
        kept = self._tenants.setdefault(tenant, OrderedDict())
        kept[response["id"]] = _Stored(to_json(response), to_json(conversation), items)
        size = sum(map(len, kept.values()))
        while size > MAX_BYTES or len(kept) > MAX_RESPONSES:
            size -= len(kept.popitem(last=False)[1])

    def response(self, tenant: str, response_id: str) -> bytes:
        return self._find(tenant, response_id, "id", "not_found").response

    def conversation(self, tenant: str, response_id: str) -> list[Json]:
        found = self._find(
            tenant, response_id, "previous_response_id", "previous_response_not_found"
        )
        return list(from_json(found.conversation))

    def item(self, tenant: str, item_id: str) -> bytes:
        """An item's id is `KIND_JOB_INDEX`, and its response's is `resp_JOB`."""
        job = item_id.partition("_")[2].partition("_")[0]
        stored = self._tenants.get(tenant, OrderedDict()).get(f"resp_{job}")
        if stored is None or item_id not in stored.items:
            raise _missing(f"item {item_id[:100]!r}", "input", "not_found")
        return stored.items[item_id]

    def delete(self, tenant: str, response_id: str) -> None:
        self._find(tenant, response_id, "id", "not_found")
        del self._tenants[tenant][response_id]

    def forget(self, tenant: str) -> None:
        self._tenants.pop(tenant, None)

    def _find(self, tenant: str, response_id: str, param: str, code: str) -> _Stored:
        kept = self._tenants.get(tenant)
        if not kept or response_id not in kept:
            raise _missing(f"response {response_id[:100]!r}", param, code)
        kept.move_to_end(response_id)
        return kept[response_id]


def _missing(what: str, param: str, code: str) -> NotFound:
    return NotFound(
        f"This node has no {what}. It keeps only a tenant's latest, until it restarts. "
        "Send the whole conversation as `input`.",
        param=param,
        code=code,
    )
