"""Learning in a node's idle time: digest new traces, vote, and try the candidate."""

import math
import random
from functools import partial

import trio

from gnusnode.policy.device import Device
from gnusnode.policy.idle import IdleRunner, Pause
from gnusnode.policy.learning.evaluation import (
    MIN_HELD_BACK,
    GenerationRecord,
    HeldOutEvaluation,
    with_mark,
)
from gnusnode.policy.learning.fitness import ReplaySample, score
from gnusnode.policy.learning.generations import GenerationTracker
from gnusnode.policy.learning.replay_buffer import ReplayBuffer
from gnusnode.policy.learning.rollout import PolicyRollout

TICKS = 40  # in a generation
MIN_TRAINING = 2
MAX_FUEL = 3  # generations that a node may open after its last new trace
# After this many generations with no progress, a node rests ever longer before it opens another.
PATIENCE, PROGRESS, MAX_REST = 24, 0.01, 90


class Learner:
    def __init__(
        self,
        device: Device,
        log: ReplayBuffer,
        generations: GenerationTracker,
        rollout: PolicyRollout,
        history: tuple[GenerationRecord, ...],
    ) -> None:
        self.history = history
        self._device, self._log, self._generations, self._rollout = (
            device,
            log,
            generations,
            rollout,
        )
        self._chance = random.Random(generations.signer)
        self._fuel, self._fuelled_at = 0, 0.0
        self._stale, self._progress = 0, 0.0
        self._tried: tuple[str, tuple[ReplaySample, ...]] = ("", ())
        self._tried_at = -math.inf

    async def run(self, work: IdleRunner) -> None:
        while True:
            if self._may_vote():
                await self._vote(work)
            elif self._log.waiting:
                await self._digest(work)
            elif self._must_try():
                await self._try(work)
            else:
                await trio.sleep(self._generations.generation_s / TICKS)

    async def _digest(self, work: IdleRunner) -> None:
        await work.do(self._digest_some)
        if not self._fuel:
            self._fuelled_at = trio.current_time()
        self._fuel = MAX_FUEL

    def _digest_some(self, pause: Pause) -> None:
        for _ in range(min(self._log.waiting, 8)):
            self._log.digest(pause)

    def _may_vote(self) -> bool:
        generations = self._generations
        if not self._device.settings.learn or len(self._log.training) < MIN_TRAINING:
            return False
        rest = generations.generation_s * min(max(self._stale - PATIENCE, 0), MAX_REST)
        since = max(self._fuelled_at, generations.changed_at + rest) if self._fuel else None
        return generations.may_vote(trio.current_time(), fresh_since=since)

    async def _vote(self, work: IdleRunner) -> None:
        generations, batch = self._generations, self._log.batch(self._chance)
        parent = generations.candidate.policy
        ballot = await work.do(partial(score, parent, generations.signer, batch, self._device))
        # A request may have held the work up for any time.
        if parent == generations.candidate.policy and not generations.late(trio.current_time()):
            generations.take(ballot, trio.current_time())
            self._fuel = max(self._fuel - 1, 0)

    def _must_try(self) -> bool:
        """A new candidate is tried at once, and an old one again when there are new traces."""
        tried, held_back = self._tried
        if len(self._log.held_back) < MIN_HELD_BACK:
            return False
        due = trio.current_time() > self._tried_at + self._generations.generation_s
        return tried != self._generations.candidate.hash or (
            due and held_back != self._log.held_back
        )

    async def _try(self, work: IdleRunner) -> None:
        candidate, rollout, held_back = (
            self._generations.candidate,
            self._rollout,
            self._log.held_back,
        )
        policies = candidate.policy, rollout.active, rollout.start
        trials = await work.do(
            lambda pause: {
                policy: HeldOutEvaluation.of(policy, held_back, self._device, pause)
                for policy in set(policies)
            }
        )
        new, active, start = (trials[policy] for policy in policies)
        if self._device.settings.promote:
            rollout.review(new, active, start)
        now_active = trials.get(rollout.active, active)
        self._stale += self._tried[0] != candidate.hash
        self._progress += now_active.fitness - active.fitness
        if self._progress >= PROGRESS:
            self._stale, self._progress = 0, 0.0
        self._tried, self._tried_at = (candidate.hash, held_back), trio.current_time()
        speeds = (round(math.exp(trial.fitness), 4) for trial in (new, now_active, start))
        facts = new.policy.generation, candidate.hash, len(candidate.ballots), now_active is new
        self.history = with_mark(self.history, GenerationRecord(*facts, *speeds))
