"""The `node.*` settings."""

from dataclasses import dataclass

from gnusnode.config_field import setting


@dataclass(frozen=True)
class NodeSettings:
    """The `[node]` table."""

    name: str = setting("", "What `fleet status` calls this device.")
    labels: tuple[str, ...] = setting((), "Groups that a rollout can be staged by.")
