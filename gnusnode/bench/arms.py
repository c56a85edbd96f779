"""The configurations that a benchmark compares."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

from gnusnode.bench.client import TimedReply
from gnusnode.bench.temp_nodes import TempNodes
from gnusnode.bench.workload import BenchError
from gnusnode.constants import Json

Ask = Callable[[Json], TimedReply]


@dataclass(frozen=True)
class ArmServer:
    """A server in the state from which every run of its arm starts."""

    ask: Ask
    pid: int | None = None
    start_s: float | None = None


@dataclass(frozen=True)
class Arm:
    """One configuration under test, and how to start its server."""

    name: str
    open: Callable[[], AbstractContextManager[ArmServer]]
    clients: int = 1
    rival: bool = False
    families: frozenset[str] | None = None  # the only ones that it is asked


@dataclass(frozen=True)
class _Setup:
    warm: bool = False
    tuned: bool = True  # whether it has the policy that the warm node learned
    gnus: Json = field(default_factory=dict)
    settings: tuple[str, ...] = ()


_OFF = {"speculation": "off"}
_STOCK = "model.kernels=stock"
_LOOKUPS = ["schema_rule", "context_lookup", "vtg_lookup"]
_SETUPS = {
    "uncached": _Setup(gnus=_OFF, settings=(_STOCK, "engine.cached_prefixes=0")),
    "stock": _Setup(gnus=_OFF, settings=(_STOCK,)),
    "plain": _Setup(gnus=_OFF),
    "rules": _Setup(gnus={"drafters": _LOOKUPS[:1]}),
    "context": _Setup(gnus={"drafters": _LOOKUPS[:2]}),
    "cold": _Setup(),
    "graph": _Setup(warm=True, tuned=False, gnus={"drafters": _LOOKUPS}),
    "heads": _Setup(warm=True, tuned=False),
    "warm": _Setup(warm=True),
    "shadow": _Setup(warm=True, gnus={"speculation": "shadow"}),
    "newcomer": _Setup(warm=True),
    "clients": _Setup(warm=True),
}
# Each of these arms adds one thing to the arm before it.
SPLIT = {
    "uncached": "",
    "stock": "Prompt cache",
    "plain": "Kernels",
    "rules": "Rules",
    "context": "Context",
    "graph": "Graph",
    "heads": "Heads",
    "warm": "Policy",
}


def arm_names(text: str) -> list[str]:
    """From a list with commas, in which `split` stands for all of `SPLIT`."""
    asked = set(text.replace(",", " ").split())
    if "split" in asked:
        asked = asked - {"split"} | set(SPLIT)
    if not asked or not asked <= set(_SETUPS):
        raise BenchError(f"--arms takes some of {', '.join(_SETUPS)} or split, not {text!r}.")
    return [name for name in _SETUPS if name in asked]


def needs_warming(names: Sequence[str]) -> bool:
    return any(_SETUPS[name].warm for name in names)


def own_arm(nodes: TempNodes, name: str, clients: int = 4) -> Arm:
    return Arm(name, partial(_open_server, nodes, name), clients if name == "clients" else 1)


@contextmanager
def _open_server(nodes: TempNodes, name: str) -> Iterator[ArmServer]:
    setup = _SETUPS[name]

    def ask(body: Json) -> TimedReply:
        gnus = (body.get("gnus") or {}) | {"speculation": "on", "learn": False} | setup.gnus
        return node.client.ask(body | {"gnus": gnus})

    fresh = partial(nodes.node, warm=setup.warm, tuned=setup.tuned, settings=setup.settings)
    with nodes.newcomer() if name == "newcomer" else fresh() as node:
        yield ArmServer(ask, node.pid, node.start_s)
