"""What the node hands to the server once it has something to serve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gnusnode.api.control import Control, Json
from gnusnode.api.metrics import Reading
from gnusnode.chat.job import Answerer
from gnusnode.model.settings import ModelSettings


@dataclass(frozen=True)
class Service:
    answerer: Answerer | None  # None on a node that has no model and routes nothing
    model: str
    defaults: ModelSettings
    status: Callable[[], Json]
    trouble: Callable[[], str | None]  # why /health should fail, if it should
    control: Control = field(default_factory=dict)
    kernels: str = "none"
    readings: Sequence[Reading] = ()
