"""The arguments of operator commands, which are checked against each command's own type."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_type_hints

import msgspec

from gnusnode.base.constants import DEFAULT_TENANT, Json
from gnusnode.base.errors import BadRequest
from gnusnode.base.tenants import Tenant
from gnusnode.inference.api.backend import Control, Download, Upload

_Command = Callable[..., Awaitable[Json | Download]]


@dataclass(frozen=True, kw_only=True)
class ForTenant:
    tenant: str = DEFAULT_TENANT

    def among(self, tenants: Mapping[str, Tenant]) -> Tenant:
        if self.tenant not in tenants:
            raise BadRequest(f"No tenant {self.tenant!r}. This node has: {', '.join(tenants)}.")
        return tenants[self.tenant]


@dataclass(frozen=True)
class TenantsFile(ForTenant):
    upload: Upload


def typed(commands: Mapping[str, _Command]) -> Control:
    """Each command takes nothing, or a dataclass named `arguments`."""
    return {name: partial(_run, command) for name, command in commands.items()}


async def _run(command: _Command, given: Json) -> Json | Download:
    kind: Any = get_type_hints(command).get("arguments")
    if kind is None:
        return await command()
    try:
        arguments = msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise BadRequest(f"The arguments are wrong: {error}.") from None
    return await command(arguments)
