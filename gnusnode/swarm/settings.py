"""The `swarm` section of the configuration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gnusnode.base.config_field import setting


@dataclass(frozen=True)
class SwarmSettings:
    name: str = setting("gnus", "Nodes join only a swarm of the same name.")
    key_file: Path | None = setting(None, "A file of 64 hex digits. Only its holders are members.")
    listen: tuple[str, ...] = setting((), "Multiaddrs on which to accept peers. Port 0 picks one.")
    announce: tuple[str, ...] = setting(
        (), "Multiaddrs to advertise instead of `swarm.listen`, as behind a forwarded port."
    )
    bootstrap: tuple[str, ...] = setting((), "Members to join through, each ending in /p2p/ID.")
    mdns: bool = setting(False, "Find members on the local network. Needs `swarm.listen`.")
    relay: bool = setting(False, "Carry traffic between members that accept no connections.")
    neighbours: int = setting(8, "How many members this node dials.", 1, 64)
    max_connections: int = setting(1024, "Peers beyond this many are turned away.", 1, 4096)
    monthly_cap_mb: float | None = setting(
        None, "The most swarm traffic in 30 days, both directions together.", 0.01
    )
    keep_mb: int = setting(4000, "Disk for the manifest's files that it holds for others.", 0)
    route: Literal["local_only", "swarm"] = setting(
        "local_only", "Default for where a request may run."
    )
    serve_others: bool = setting(False, "Answer requests from peers that hold the tenant's key.")
    quota_tokens: int = setting(
        200_000, "Tokens read and written for other nodes in an hour, at most.", 0, manifest=True
    )

    @property
    def alone(self) -> bool:
        """Whether the node was told of no network, and so opens no port and dials nobody."""
        return not (self.listen or self.bootstrap or self.mdns)
