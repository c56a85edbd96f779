"""A specialist's own MTP head, distilled from its hidden states on the examples that it learned."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import trio

from gnusnode.config import Config
from gnusnode.constants import DEFAULT_TENANT
from gnusnode.drafters.heads.recent_answers import RecordedAnswer, TrainingSample
from gnusnode.drafters.heads.store import HeadStore
from gnusnode.home import Home
from gnusnode.model.loading import Model
from gnusnode.model.progress import Progress
from gnusnode.node import open_engine
from gnusnode.train.checkpoints import Checkpoints
from gnusnode.train.collect import replay_all
from gnusnode.train.distil import Distiller, TooLittle
from gnusnode.train.specialist.sequences import TrainingSequence
from gnusnode.vtg.types import GraphScope

MIN_CHOICES = 2000  # a head that learned from fewer seldom beats the lookups
MIN_SECONDS, MAX_SECONDS = 60, 240
READING = 0.5  # of the time, at most


def train_head(
    adapter: Path,
    sequences: Sequence[TrainingSequence],
    scratch: Home,
    config: Config,
    deadline: float,
    progress: Progress,
) -> bytes | None:
    """The head's file. None if time or examples are too few, or it adds too little to lookups."""
    began = time.monotonic()
    seconds = min(deadline - began, MAX_SECONDS)
    answers = [*map(_recorded, sequences)]
    if seconds < MIN_SECONDS or sum(answer.guessable for answer in answers) < MIN_CHOICES:
        return None

    async def read() -> tuple[Model, list[TrainingSample]]:
        async with open_engine(scratch, config) as engine:
            loaded = await engine.load_adapter(adapter)
            samples = await replay_all(engine, answers, READING * seconds, progress, loaded)
            return engine.model, samples

    model, samples = trio.run(read)
    heads = HeadStore(scratch, model, config.heads)
    checkpoints = Checkpoints(scratch.path / "head", "head")
    distiller = Distiller(heads, DEFAULT_TENANT, None, checkpoints, progress)
    try:
        results = [
            *distiller.run(samples, ["frozen_micro_mtp"], began + seconds - time.monotonic())
        ]
    except TooLittle:
        return None
    return next((each.data for each in results if each.installed), None)


def _recorded(sequence: TrainingSequence) -> RecordedAnswer:
    tokens = np.array(sequence.prompt + sequence.answer, np.int32)
    free = np.array([choice.position + 1 for choice in sequence.choices], np.int32)
    scope = GraphScope(DEFAULT_TENANT, "", "primary_draft")
    return RecordedAnswer(scope, tokens, len(sequence.prompt), free[free < len(tokens)])
