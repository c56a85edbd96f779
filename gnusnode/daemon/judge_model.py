"""A second local model, which does nothing but answer `verifier_elm`'s question."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import trio

from gnusnode.chat.service import ChatService
from gnusnode.config import Config
from gnusnode.engine.engine import Engine
from gnusnode.errors import ModelError
from gnusnode.model.loading import load_model
from gnusnode.policy.calibration import Calibration
from gnusnode.tenants import Tenant
from gnusnode.verifiers.settings import VerifySettings


@dataclass(frozen=True)
class JudgeModel:
    """The model that `verify.judge` names, with an engine of its own."""

    chat: ChatService

    @classmethod
    def load(
        cls, main: Engine, tenants: Mapping[str, Tenant], config: Config, node: str
    ) -> "JudgeModel | None":
        """None unless `verify.judge` names a model. It loads that, so call it in a thread."""
        if config.verify.judge in ("loaded", "peer"):
            return None
        settings = replace(
            config.model, name=config.verify.judge, template_file=None, stop_tokens=()
        )
        try:
            model = load_model(settings)
        except ModelError as error:
            raise ModelError(f"verify.judge: {error}") from None
        # It writes one token and drafts none, so the first model's costs and policy never matter.
        engine = Engine(
            model,
            config.engine,
            drafters=(),
            policy_service=main.policy_service,
            calibration=Calibration(),
            costs=main.costs,
        )
        return cls(ChatService(engine, tenants, VerifySettings(), node))

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        try:
            await self.chat.engine.run(task_status)
        finally:
            self.chat.engine.model.runtime.close()
