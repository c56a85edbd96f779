"""What the node hands to the server once it has something to serve."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from gnusnode.api.metrics import MetricSource
from gnusnode.api.model_details import ModelDetails
from gnusnode.api.openai.to_jobs import RequestDefaults
from gnusnode.chat.job import Answer, Answerer, Job
from gnusnode.constants import Json
from gnusnode.model.sampling import RecommendedSampling
from gnusnode.model.settings import ModelSettings

# A `GnusError` reaches the operator as its message.
Control = Mapping[str, Callable[[Json], Awaitable[Json]]]


class Feedback(Protocol):
    """Keeps examples for the tenants that opt in."""

    async def correct(self, line: Json, defaults: RequestDefaults) -> None:
        """Store a posted example, or raise a `RequestError`."""

    def observe(self, body: bytes, job: Job, answer: Answer) -> None:
        """Is shown every answer, with its request as a chat body, and may keep an unsure one."""


async def _no_fleet() -> Json:
    return {"devices": []}


@dataclass(frozen=True)
class Backend:
    """What the routes need of the services that run now."""

    answerer: Answerer | None  # None on a node that has no model and routes nothing
    model: str
    defaults: ModelSettings
    status: Callable[[], Json]
    trouble: Callable[[], str | None]  # why /health should fail, if it should
    fleet: Callable[[], Awaitable[Json]] = _no_fleet
    control: Control = field(default_factory=dict)
    kernels: str = "none"
    metric_sources: Sequence[MetricSource] = ()
    recommended: RecommendedSampling = field(default_factory=RecommendedSampling)
    specialists: Callable[[], list[Json]] = list  # name, version, tenant, hash, bytes and created
    has_specialist: Callable[[Job], bool] = lambda _: False  # whether one would answer it
    feedback: Feedback | None = None
    details: ModelDetails = field(default_factory=ModelDetails)
