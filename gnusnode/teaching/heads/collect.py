"""Samples from the node's own model: its answers, with the hidden states that chose them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import structlog
import trio

from gnusnode.base.constants import MB
from gnusnode.base.errors import BadRequest
from gnusnode.base.tenants import KEY_BYTES, Tenant
from gnusnode.inference.chat.job import Job
from gnusnode.inference.chat.prompt.builder import prepare
from gnusnode.inference.chat.roles import role_of
from gnusnode.inference.drafters.heads.adoption import replay
from gnusnode.inference.drafters.heads.recent_answers import RecordedAnswer, TrainingSample
from gnusnode.inference.engine.engine import Engine
from gnusnode.inference.model.forward import Adapter
from gnusnode.inference.model.progress import Progress
from gnusnode.inference.vtg.types import GraphScope
from gnusnode.teaching.workspace import Checkpoints

log = structlog.get_logger()

MAX_BYTES = 480 * MB  # of hidden states: 250,000 tokens of the default model


class SampleCollector:
    """The samples collected so far. It is full when its time or its memory budget runs out."""

    def __init__(self, stage: str, total: int, seconds: float, progress: Progress) -> None:
        self.samples: dict[int, TrainingSample] = {}
        self._stage, self._total, self._progress = stage, total, progress
        self._began, self._seconds = time.monotonic(), max(seconds, 0.001)
        self._bytes = 0
        progress(stage, 0, 1000)

    @property
    def fullness(self) -> float:
        spent = (time.monotonic() - self._began) / self._seconds
        return max(spent, self._bytes / MAX_BYTES, len(self.samples) / max(self._total, 1))

    def add(self, number: int, sample: TrainingSample) -> None:
        self.samples[number] = sample
        self._bytes += sample.hidden.nbytes
        self._progress(self._stage, int(1000 * min(self.fullness, 0.999)), 1000)

    def in_order(self) -> list[TrainingSample]:
        return [self.samples[number] for number in sorted(self.samples)]


async def answer_all(
    engine: Engine,
    jobs: Sequence[Job],
    seconds: float,
    checkpoints: Checkpoints,
    progress: Progress,
) -> list[TrainingSample]:
    """Answer as many as there is time for. A request that the model cannot take is left out."""
    collector = SampleCollector("Answering requests", len(jobs), seconds, progress)
    for number, job in enumerate(jobs):
        if stored := checkpoints.load(f"answer-{number}"):
            topic = GraphScope(job.tenant, "", role_of(job))
            recorded = RecordedAnswer(topic, stored["tokens"], int(stored["start"]), stored["free"])
            collector.add(number, TrainingSample(recorded, stored["hidden"]))
    # More answers would spoil half-trained weights.
    if checkpoints.has_weights and collector.samples:
        return collector.in_order()
    waiting = (number for number in range(len(jobs)) if number not in collector.samples)
    errors: list[str] = []

    async def work() -> None:
        while collector.fullness < 1 and (number := next(waiting, None)) is not None:
            try:
                sample = await answer(engine, jobs[number])
            except BadRequest as error:
                errors.append(str(error))
            else:
                checkpoints.save(f"answer-{number}", _tensors(sample))
                collector.add(number, sample)

    with trio.move_on_after(max(seconds, 0)):
        async with trio.open_nursery() as nursery:
            for _ in range(engine.settings.slots):  # Requests that run together share passes.
                nursery.start_soon(work)
    if errors:
        log.warning("requests left out", count=len(errors), first_cause=errors[0])
    return collector.in_order()


async def replay_all(
    engine: Engine,
    answers: Sequence[RecordedAnswer],
    seconds: float,
    progress: Progress,
    adapter: Adapter | None = None,
) -> list[TrainingSample]:
    """The node's traffic is never written down, so this work is not kept."""
    collector = SampleCollector("Reading the answers", len(answers), seconds, progress)
    with trio.move_on_after(max(seconds, 0)):
        for number, recorded in enumerate(answers):
            if collector.fullness < 1 and len(recorded.tokens) <= engine.model.runtime.context:
                collector.add(
                    number, await replay(recorded, partial(engine.states, adapter=adapter))
                )
    return collector.in_order()


async def answer(engine: Engine, job: Job) -> TrainingSample:
    tenant = Tenant(job.tenant, "private", bytes(KEY_BYTES))
    request = prepare(job, engine.model, tenant, role=role_of(job)).request
    async with engine.generate(replace(request, keep_hidden=True)) as generation:
        async for _ in generation:
            pass
        generation.conclude({})  # the graph then speeds up the answers that follow
    completion, start = generation.completion, len(request.prompt)
    tokens = np.array([*request.prompt, *(token.id for token in completion.tokens)], np.int32)
    free = sorted(completion.hidden)
    recorded = RecordedAnswer(request.topic, tokens, start, start + np.array(free, np.int32))
    return TrainingSample(recorded, np.array([completion.hidden[at] for at in free], np.float16))


def _tensors(sample: TrainingSample) -> dict[str, np.ndarray]:
    recorded = sample.recorded
    return {
        "tokens": recorded.tokens,
        "start": np.array(recorded.start),
        "free": recorded.free,
        "hidden": sample.hidden,
    }
