"""Everything that answers a request on this device: the model, its drafters and its verifiers."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

import trio

from gnusnode.base import failures
from gnusnode.base.constants import DRAFTERS, MB, DrafterName
from gnusnode.base.errors import ModelError
from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.inference.api.metrics import NodeStatus
from gnusnode.inference.chat.prompt.builder import tool_format_name
from gnusnode.inference.chat.service import ChatService
from gnusnode.inference.chat.verification import Answering
from gnusnode.inference.drafters.causal_head import CausalDrafter, SurvivalProfiles
from gnusnode.inference.drafters.context_lookup import ContextLookup
from gnusnode.inference.drafters.heads.recent_answers import RecentAnswers
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.inference.drafters.micro_diffusion import MicroDiffusion
from gnusnode.inference.drafters.vtg_lookup import VtgLookup
from gnusnode.inference.engine.cost_profiler import cost_key, load_costs
from gnusnode.inference.engine.engine import Engine
from gnusnode.inference.engine.request import FinishedAnswer
from gnusnode.inference.model.loading import Model, load_model
from gnusnode.inference.policy.calibration import Calibration, StoredCalibration
from gnusnode.inference.policy.outcome import Outcome
from gnusnode.inference.policy.service import PolicyService
from gnusnode.inference.verifiers.settings import VerifySettings
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.types import GraphScope, VerifiedAnswer
from gnusnode.node.config import Config
from gnusnode.node.supervisor import keep_running
from gnusnode.teaching.specialists.choice import SpecialistChooser
from gnusnode.teaching.specialists.store import Specialist, SpecialistStore

CALIBRATION_SAVE_S = 1800


class InferenceServices:
    """The engine and the chat service, with all that they draft from and learn into."""

    def __init__(
        self,
        home: Home,
        config: Config,
        model: Model,
        graph: Graph,
        node: str,
        *,
        share_outcome: Callable[[Outcome], None],
        ask_peer: Answering,
    ) -> None:
        """It may measure the model, so call it in a thread."""
        costs = load_costs(model, home.path / "costs.json")
        self.policy = PolicyService(
            home.path,
            config.policy,
            costs,
            model_mb=model.size_bytes // MB,
            vtg_mb=config.vtg.budget_mb,
            signer=node,
        )
        self.heads = HeadStore(home, model, config.heads)
        self.recent_answers = RecentAnswers(config.heads.journal_tokens)
        self._graph, self._share_outcome, self._safe_mode = graph, share_outcome, config.safe_mode
        self._survival = SurvivalProfiles(graph)
        self._diffusion = MicroDiffusion(self.heads, graph, model.tokenizer)
        self._calibration = VersionedJsonFile(home.path / "calibration.json", StoredCalibration)
        self.engine = Engine(
            model,
            config.engine,
            drafters=[
                ContextLookup(model.tokenizer.piece),
                VtgLookup(graph, model.tokenizer),
                CausalDrafter("frozen_micro_mtp", self.heads, self._survival),
                CausalDrafter("tiny_causal_tree", self.heads, self._survival),
                self._diffusion,
            ],
            policy_service=self.policy,
            calibration=Calibration(self._calibration.read()),
            costs=costs,
            safe_mode=config.safe_mode,
            on_finished=self._learn,
        )
        self.specialists = SpecialistStore(
            home, config.specialists, self.engine, self._warm_graph, self.heads
        )
        self._judge = self._load_judge(config, node)
        self.chat = ChatService(
            self.engine,
            graph.tenants,
            config.verify,
            node,
            specialists=SpecialistChooser(self.specialists),
            judge_model=self._judge.answer if self._judge else None,
            judge_peer=ask_peer if config.verify.judge == "peer" else None,
        )

    def _load_judge(self, config: Config, node: str) -> ChatService | None:
        """The second model that `verify.judge` may name, which only answers `verifier_elm`."""
        name = config.verify.judge
        if name in ("loaded", "peer"):
            return None
        try:
            model = load_model(replace(config.model, name=name, template_file=None, stop_tokens=()))
        except ModelError as error:
            raise ModelError(f"verify.judge: {error}") from None
        # It writes one token and drafts none, so the first model's costs and policy never matter.
        engine = Engine(
            model,
            config.engine,
            drafters=(),
            policy_service=self.policy,
            calibration=Calibration(),
            costs=self.engine.costs,
        )
        return ChatService(engine, self._graph.tenants, VerifySettings(), node)

    def _learn(self, finished: FinishedAnswer) -> None:
        """Everything that learns from an answer. Only the model's thread may write the graph."""
        with failures.contain("the policy"):
            self.policy.observe(finished.outcome)
        with failures.contain("the swarm"):
            self._share_outcome(finished.outcome)
        if (verified := finished.verified) is None:
            return
        if not finished.learn:
            # Nothing of the answer is kept, but a peer whose edges misled it must still be caught.
            self.engine.defer("the graph", partial(self._graph.audit, verified))
            return
        self.engine.defer("the graph", partial(self._graph.learn, verified))
        with failures.contain("the heads"):
            if not verified.topic.specialist:  # Heads are trained and judged on the bare model.
                self.recent_answers.keep(verified)
            self._survival.learn(verified)
            self._diffusion.learn(verified)

    def _warm_graph(self, specialist: Specialist) -> None:
        """Teach the graph the structure of a new specialist's examples. None of it is shared."""
        scope = GraphScope(specialist.tenant, "", "primary_draft", specialist=specialist.hash)
        for run in () if self._safe_mode else specialist.card.drafts:
            verified = VerifiedAnswer(scope, "", run, 1, frozenset(), shareable=False, promotion=1)
            self.engine.defer("the graph", partial(self._graph.learn, verified))

    @property
    def drafters(self) -> tuple[DrafterName, ...]:
        """Those that are really loaded."""
        loaded = {"schema_rule", "context_lookup", "vtg_lookup"} | self.heads.loaded
        return tuple(name for name in DRAFTERS if name in loaded)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """The tasks that answer."""
        try:
            async with trio.open_nursery() as nursery:
                await nursery.start(self.engine.run)
                await self.specialists.load_all(self._graph.tenants)
                await nursery.start(self.chat.run)
                if self._judge:
                    await nursery.start(self._judge.engine.run)
                task_status.started()
        finally:
            if self._judge:
                self._judge.engine.model.runtime.close()

    async def upkeep(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """The tasks that write to the home."""
        engine = self.engine
        async with trio.open_nursery() as nursery:
            if not self._safe_mode:
                learning = partial(self.policy.run, lambda: engine.idle, engine.wait_idle)
                await nursery.start(keep_running, learning, "the policy")
            nursery.start_soon(self._save_calibration)
            task_status.started()

    def status(self) -> NodeStatus:
        engine, model = self.engine, self.engine.model
        runtime = model.runtime
        return {
            "exact": runtime.exact,
            "model": {
                "name": model.name,
                "bytes": model.size_bytes,
                "context": runtime.context,
                "threads": runtime.threads,
                "kernels": runtime.kernels,
                "fallback": runtime.fallback,
                "tool_format": tool_format_name(model),
            },
            "engine": {
                "running": engine.running,
                "queued": engine.queued,
                "speculation": engine.settings.speculation,
                "costs": {"for": cost_key(model)} | asdict(engine.costs),
            },
            "policy": self.policy.status(),
        }

    async def forget(self, tenant: str) -> None:
        """Erase what these services hold of a tenant. The graph is erased after them."""
        await self.specialists.forget(tenant)
        await self.engine.forget(tenant)
        if self._judge:
            await self._judge.engine.forget(tenant)
        self.policy.forget(tenant)
        self.recent_answers.forget(tenant)
        await trio.to_thread.run_sync(self.heads.forget, tenant)

    async def _save_calibration(self) -> None:
        saved = self.engine.calibration.dump()
        while True:
            try:
                await trio.sleep(CALIBRATION_SAVE_S)
            finally:
                with failures.contain("calibration"):
                    if (now := self.engine.calibration.dump()) != saved:
                        saved = now if self._calibration.write(now) else saved
