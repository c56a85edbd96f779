"""The policy as the rest of the node sees it: decisions out, traces and outcomes in."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import trio

from gnusnode.base.constants import DrafterName
from gnusnode.inference.policy import store
from gnusnode.inference.policy.costs import CostCurve, DeviceTraits
from gnusnode.inference.policy.decide import decide
from gnusnode.inference.policy.decisions import Decisions, RequestFeatures
from gnusnode.inference.policy.idle import IdleRunner
from gnusnode.inference.policy.learning.fitness import speed
from gnusnode.inference.policy.learning.generations import GenerationTracker
from gnusnode.inference.policy.learning.learner import TICKS, Learner
from gnusnode.inference.policy.learning.replay_buffer import ReplayBuffer
from gnusnode.inference.policy.outcome import Outcome
from gnusnode.inference.policy.replay.trace import Trace
from gnusnode.inference.policy.settings import PolicySettings
from gnusnode.inference.policy.weights import Policy

MAX_DECISIONS = 256
# Flash wears out. The first changes are saved at once, and later ones at this interval.
PROMPT_SAVES, SAVE_S = 16, 600.0


class PolicyService:
    """The owner of a node's active policy, and of the tasks that learn and save it.

    `hash`, `decide`, `wants_trace`, `record` and `forget` are safe on any thread.
    """

    def __init__(
        self,
        folder: Path,
        settings: PolicySettings,
        costs: CostCurve,
        *,
        model_mb: float,
        vtg_mb: float,
        signer: str,
    ) -> None:
        self.device = device = DeviceTraits(costs, model_mb, vtg_mb, settings)
        self.device_class: str = device.kind
        self._folder = folder
        self.rollout, candidate, history = store.load(folder, Policy.of(settings.start))
        self._saving = trio.Lock()
        self._decide = lru_cache(MAX_DECISIONS)(partial(decide, device=device))
        self.buffer = ReplayBuffer(device)
        self.generations = GenerationTracker(candidate, signer, settings.generation_s)
        self._learner = Learner(device, self.buffer, self.generations, self.rollout, history)
        self._saved = store.StoredPolicies.of(self.rollout, candidate, history)

    @property
    def hash(self) -> str:
        return self.rollout.active.hash

    @property
    def allowed(self) -> frozenset[DrafterName]:
        """The drafters that the operator has not ruled out."""
        return frozenset(self.device.settings.drafters) | {"schema_rule"}

    def decide(self, situation: RequestFeatures) -> Decisions:
        return self._decide(self.rollout.policy_for(situation), situation)

    def wants_trace(self) -> bool:
        settings = self.device.settings
        return (settings.learn or settings.promote) and self.buffer.wants_trace()

    def record(self, trace: Trace) -> None:
        self.buffer.record(trace)

    def observe(self, outcome: Outcome) -> None:
        account = outcome.account
        self.buffer.served(account.priced_ms)
        # Replay predicts the speed of a request alone. Batched requests draft less.
        if outcome.learn and not account.shared:
            live = speed(account.plain_ms, np.array(account.priced_ms), self.device.costs)
            self.rollout.observe(outcome.policy_hash, outcome.situation.family, float(live))

    def forget(self, tenant: str) -> None:
        self.buffer.forget(tenant)

    def status(self) -> dict[str, Any]:
        candidate = self.generations.candidate
        return {
            "hash": self.hash,
            "candidate": candidate.hash,
            "generation": candidate.policy.generation,
            "signers": len(candidate.scores),
            "pinned": self.rollout.pinned,
            "device_class": self.device_class,
            "traces": len(self.buffer.training) + len(self.buffer.held_back),
            "history": [asdict(record) for record in self._learner.history],
        }

    async def run(
        self,
        idle: Callable[[], bool],
        wait_idle: Callable[[], Awaitable[None]],
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        settings = self.device.settings
        work = IdleRunner(idle, wait_idle, settings.cpu_share, burst_s=settings.generation_s)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._learner.run, work)
                nursery.start_soon(self._keep_saving)
                task_status.started()
                while True:
                    await trio.sleep(settings.generation_s / TICKS)
                    self.generations.advance(trio.current_time())
        finally:
            with trio.CancelScope(shield=True):
                await self.save()

    async def save(self) -> bool:
        """Whether there was anything new to write. What the disk refuses is tried again."""
        async with self._saving:
            candidate, history = self.generations.candidate, self._learner.history
            now = store.StoredPolicies.of(self.rollout, candidate, history)
            if now == self._saved:
                return False
            if await trio.to_thread.run_sync(now.save, self._folder):
                self._saved = now
            return True

    async def _keep_saving(self) -> None:
        saves, active = 0, self.rollout.active
        saved_at = trio.current_time()
        while True:
            await trio.sleep(self.device.settings.generation_s / TICKS)
            urgent = saves < PROMPT_SAVES and active != self.rollout.active
            if urgent or trio.current_time() > saved_at + SAVE_S:
                active, saved_at = self.rollout.active, trio.current_time()
                saves += await self.save()
