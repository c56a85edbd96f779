"""The `engine.*` settings."""

from dataclasses import dataclass

from gnusnode.base.config_field import setting
from gnusnode.base.constants import Speculation


@dataclass(frozen=True)
class EngineSettings:
    """The `[engine]` table."""

    speculation: Speculation = setting(
        "on", "Default for a request's `gnus.speculation`.", manifest=True
    )
    slots: int = setting(8, "Requests that share a pass.", 1, 16, manifest=True)
    queue: int = setting(
        64, "Requests of one tenant that may wait for a slot.", 0, 4096, manifest=True
    )
    cached_prefixes: int = setting(
        16, "Prompts kept in the free part of the KV cache.", 0, 32, manifest=True
    )
    stall_s: float = setting(60.0, "A pass that takes longer makes the node unhealthy.", 0.1)
