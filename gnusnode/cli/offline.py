"""Runs a command in this process, for a home with no daemon. It opens only what that needs."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from gnusnode.base.constants import Json
from gnusnode.base.home import Home, read_only
from gnusnode.base.tenants import load_tenants
from gnusnode.cli.progress import progress_bars
from gnusnode.inference.api.backend import Control
from gnusnode.inference.api.bodies import validate
from gnusnode.inference.api.openai import schemas, usage
from gnusnode.inference.api.openai.to_jobs import RequestDefaults, parse_chat
from gnusnode.inference.api.openai.writer import ChatFormatter
from gnusnode.inference.chat.job import Answer
from gnusnode.inference.vtg.graph import Graph
from gnusnode.node.admin.specialists import specialist_controls
from gnusnode.node.admin.tenant_data import feedback_controls, forget_controls
from gnusnode.node.admin.vtg import graph_controls
from gnusnode.node.config import load_config
from gnusnode.node.node import open_answerer, open_controls
from gnusnode.teaching.examples.asking import LocalAsker
from gnusnode.teaching.feedback import FeedbackStore
from gnusnode.teaching.specialists.store import SpecialistStore, UnloadedModel

# Only the engine can tell whether an adapter fits. Any command that is in neither set only reads.
_NEED_THE_MODEL = {"specialist/import", "specialist/rollback"}
_CHANGE_FILES = {
    "vtg/import",
    "vtg/forget",
    "vtg/refill",
    "vtg/drop-fragments",
    "specialist/remove",
    "specialist/keep-taught",
    *_NEED_THE_MODEL,
}
# The steps of `teach` and of `specialist import`, which may be the first to use a home.
_MAY_MAKE_A_HOME = (
    "model/",
    "specialist/import",
    "specialist/jobs",
    "specialist/list",
    "specialist/next-version",
)


async def run_command(home: Home, overrides: Sequence[str], name: str, arguments: Json) -> Any:
    if not _may_make_a_home(home, overrides, name):
        home.require()
    if name not in _NEED_THE_MODEL or arguments.get("has_adapter") is False:
        async with _on_files(home, overrides, name) as controls:
            if name in controls:
                return await controls[name](arguments)
    async with open_controls(home, load_config(home, overrides), progress_bars) as controls:
        return await controls[name](arguments)


def _may_make_a_home(home: Home, overrides: Sequence[str], name: str) -> bool:
    if name != "vtg/import":
        return name.startswith(_MAY_MAKE_A_HOME)
    config = load_config(home, overrides)  # A new home's own key opens no export.
    return bool(config.swarm.key_file or config.tenants)


@asynccontextmanager
async def _on_files(home: Home, overrides: Sequence[str], name: str) -> AsyncIterator[Control]:
    """The command, with its neighbours; none if it needs a model that has yet to be chosen."""
    with ExitStack() as stack:
        if name not in _CHANGE_FILES:
            stack.enter_context(read_only())
        if name in _CHANGE_FILES or home.path.exists():
            stack.enter_context(home.lock())
        config = load_config(home, overrides)
        feedback = FeedbackStore(home, config.tenants)
        if name.startswith("feedback/"):
            yield feedback_controls(feedback)
            return
        tenants = load_tenants(home, config.tenants, config.swarm.key_file)
        if name.startswith("vtg/"):
            graph = Graph(home.path / "vtg", config.vtg, None, tenants)
            stack.callback(graph.release)
            yield {**graph_controls(graph), **forget_controls(home, graph, feedback)}
            return
        model = UnloadedModel.find(home, config.model)
        store = SpecialistStore(home, config.specialists, model)
        if name.startswith("specialist/"):
            await store.load_all(tenants)
        elif model is None:
            yield {}
            return
        yield specialist_controls(store, model, tenants)


@asynccontextmanager
async def asker(
    home: Home, overrides: Sequence[str], tenant: str
) -> AsyncIterator[tuple[LocalAsker, int]]:
    """What answers examples as the daemon would, and its number of slots."""
    config = load_config(home, overrides)
    async with open_answerer(home, config, progress_bars) as answerer:
        recommended = answerer.engine.model.sampling
        defaults = RequestDefaults(tenant, config.api, config.model, recommended, answerer.assign)
        yield LocalAsker(answerer, defaults), config.engine.slots


async def chat(
    home: Home, overrides: Sequence[str], body: Json, show: Callable[[Json], None]
) -> None:
    """Makes the same chunks that the daemon would send."""
    config = load_config(home, overrides)
    asked = validate(schemas.ChatRequest, body)
    async with open_answerer(home, config, progress_bars) as answerer:
        recommended = answerer.engine.model.sampling
        defaults = RequestDefaults(
            config.api.tenant, config.api, config.model, recommended, answerer.assign
        )
        parsed = parse_chat(asked, defaults)
        choice = ChatFormatter(parsed, 0)
        async with answerer.answer(parsed.jobs[0]) as events:
            async for event in events:
                if isinstance(event, Answer):
                    show({"choices": [choice.closing(event)]} | usage.of([event]))
                else:
                    show({"choices": [choice.chunk(event)]})
