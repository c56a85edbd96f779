"""Operator commands: POST /gnus/v1/NAME, on the socket only, for the node's own user and root."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

Json = dict[str, Any]

# A `GnusError` reaches the operator as its message.
Control = Mapping[str, Callable[[Json], Awaitable[Json]]]
