"""Everything that answers a request on this device: the model, its drafters and its verifiers."""

from dataclasses import asdict, dataclass

import trio

from gnusnode.chat.service import ChatService
from gnusnode.config import Config
from gnusnode.constants import DRAFTERS, MB, DrafterName, Json
from gnusnode.daemon.judge_model import JudgeModel
from gnusnode.drafters.context_lookup import ContextLookup
from gnusnode.drafters.frozen_micro_mtp import FrozenMicroMtp
from gnusnode.drafters.heads.recent_answers import RecentAnswers
from gnusnode.drafters.heads.store import HeadStore
from gnusnode.drafters.micro_diffusion import MicroDiffusion
from gnusnode.drafters.tiny_causal_tree import TinyCausalTree
from gnusnode.drafters.vtg_lookup import VtgLookup
from gnusnode.engine.cost_profiler import cost_key, load_costs
from gnusnode.engine.engine import Engine
from gnusnode.home import Home, VersionedJsonFile, set_aside
from gnusnode.model.loading import Model
from gnusnode.policy.calibration import Calibration
from gnusnode.policy.service import PolicyService
from gnusnode.vtg.graph import Graph

CALIBRATION_FORMAT = 1
CALIBRATION_SAVE_S = 1800


@dataclass(frozen=True)
class InferenceServices:
    engine: Engine
    chat: ChatService
    heads: HeadStore
    recent_answers: RecentAnswers
    calibration_file: VersionedJsonFile
    judge: JudgeModel | None

    @classmethod
    def build(
        cls, home: Home, config: Config, model: Model, graph: Graph, node: str
    ) -> "InferenceServices":
        """It may measure the model, so call it in a thread."""
        costs = load_costs(model, home.path / "costs.json")
        policy_service = PolicyService(
            home.path,
            config.policy,
            costs,
            model_mb=model.size_bytes // MB,
            vtg_mb=config.vtg.budget_mb,
            signer=node,
        )
        heads, recent_answers = (
            HeadStore(home, model, config.heads),
            RecentAnswers(config.heads.journal_tokens),
        )
        mtp, diffusion = FrozenMicroMtp(heads, graph), MicroDiffusion(heads, graph, model.tokenizer)
        calibration_file = VersionedJsonFile(home.path / "calibration.json", CALIBRATION_FORMAT)
        engine = Engine(
            model,
            config.engine,
            drafters=[
                ContextLookup(model.tokenizer.piece),
                VtgLookup(graph, model.tokenizer),
                mtp,
                TinyCausalTree(heads),
                diffusion,
            ],
            policy_service=policy_service,
            calibration=_restore(calibration_file),
            costs=costs,
            learn=graph.learn,
            audit=graph.audit,
        )
        engine.safe_mode = config.safe_mode
        engine.outcomes.append(policy_service.observe)
        engine.lessons += [recent_answers.keep, mtp.learn, diffusion.learn]
        chat = ChatService(engine, graph.tenants, config.verify, node)
        return cls(
            engine, chat, heads, recent_answers, calibration_file, JudgeModel.load(chat, config)
        )

    @property
    def drafters(self) -> tuple[DrafterName, ...]:
        """Those that are really loaded."""
        loaded = {"schema_rule", "context_lookup", "vtg_lookup"} | self.heads.loaded
        return tuple(name for name in DRAFTERS if name in loaded)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        engine = self.engine
        async with trio.open_nursery() as nursery:
            await nursery.start(engine.run)
            await nursery.start(self.chat.run)
            if self.judge:
                await nursery.start(self.judge.run)
            if not engine.safe_mode:
                await nursery.start(
                    engine.policy_service.run, lambda: engine.idle, engine.wait_idle
                )
            nursery.start_soon(self._keep_calibration)
            task_status.started()

    def status(self) -> Json:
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
            },
            "engine": {
                "running": engine.running,
                "queued": engine.queued,
                "speculation": engine.settings.speculation,
                "costs": {"for": cost_key(model)} | asdict(engine.costs),
            },
            "policy": engine.policy_service.status(),
        }

    async def forget(self, tenant: str) -> None:
        await self.engine.forget(tenant)
        if self.judge:
            await self.judge.engine.forget(tenant)
        self.engine.policy_service.forget(tenant)
        self.recent_answers.forget(tenant)
        await trio.to_thread.run_sync(self.heads.forget, tenant)

    async def _keep_calibration(self) -> None:
        saved = self.engine.calibration.dump()
        while True:
            try:
                await trio.sleep(CALIBRATION_SAVE_S)
            finally:
                if (now := self.engine.calibration.dump()) != saved:
                    saved = now if self.calibration_file.write(now) else saved


def _restore(record: VersionedJsonFile) -> Calibration:
    try:
        stored = record.read()
        return Calibration.restore(stored) if stored else Calibration()
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        set_aside(record.path, repr(error))
        return Calibration()
