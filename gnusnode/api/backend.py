"""What the node hands to the server once it has something to serve."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from gnusnode.api.metrics import MetricSource
from gnusnode.chat.job import Answerer
from gnusnode.constants import Json
from gnusnode.model.sampling import RecommendedSampling
from gnusnode.model.settings import ModelSettings

# A `GnusError` reaches the operator as its message.
Control = Mapping[str, Callable[[Json], Awaitable[Json]]]


@dataclass(frozen=True)
class Backend:
    """What the routes need of the services that run now."""

    answerer: Answerer | None  # None on a node that has no model and routes nothing
    model: str
    defaults: ModelSettings
    status: Callable[[], Json]
    trouble: Callable[[], str | None]  # why /health should fail, if it should
    control: Control = field(default_factory=dict)
    kernels: str = "none"
    metric_sources: Sequence[MetricSource] = ()
    recommended: RecommendedSampling = field(default_factory=RecommendedSampling)
    specialists: Callable[[], list[Json]] = list  # each has a name, version, tenant and hash
