"""What a node serves now, as its operator's commands tell it.

They are the only way to the system service, whose settings and files the operator cannot read.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gnusnode.model.settings import ModelSettings


@dataclass(frozen=True)
class Served:
    """A node's model, and one tenant's specialists."""

    settings: ModelSettings  # the node's, but naming files that this process can read
    fingerprint: str
    specialists: Mapping[str, bytes]  # the files, by name
    free_bytes: int  # of `specialists.budget_mb`

    @property
    def model_path(self) -> Path:
        return Path(self.settings.name)
