"""A specialist's own MTP head, distilled from its hidden states on the examples that it learned."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.home import Home
from gnusnode.inference.drafters.heads.recent_answers import RecordedAnswer, TrainingSample
from gnusnode.inference.drafters.heads.settings import HeadSettings
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.inference.engine.engine import Engine
from gnusnode.inference.model.loading import Model
from gnusnode.inference.model.progress import Progress
from gnusnode.inference.vtg.types import GraphScope
from gnusnode.teaching.dataset import TrainingSequence
from gnusnode.teaching.heads.collect import replay_all
from gnusnode.teaching.heads.distil import Distiller, TooLittle
from gnusnode.teaching.workspace import Checkpoints

MIN_CHOICES = 2000  # a head that learned from fewer seldom beats the lookups
MIN_SECONDS = 60
READING = 0.5  # of the time, at most


async def read_answers(
    engine: Engine,
    adapter: Path,
    sequences: Sequence[TrainingSequence],
    deadline: float,
    progress: Progress,
) -> list[TrainingSample]:
    """What `train_head` learns from. Nothing if time or examples are too few."""
    seconds = deadline - time.monotonic()
    answers = [*map(_recorded, sequences)]
    if seconds < MIN_SECONDS or sum(answer.guessable for answer in answers) < MIN_CHOICES:
        return []
    loaded = await engine.load_adapter(adapter)
    return await replay_all(engine, answers, READING * seconds, progress, loaded)


def train_head(
    samples: Sequence[TrainingSample],
    model: Model,
    scratch: Path,
    deadline: float,
    progress: Progress,
) -> bytes | None:
    """The head's file. None if it adds too little to lookups."""
    heads = HeadStore(Home(scratch), model, HeadSettings())
    checkpoints = Checkpoints(scratch / "head", "head")
    distiller = Distiller(heads, DEFAULT_TENANT, None, checkpoints, progress)
    try:
        results = [*distiller.run(samples, ["frozen_micro_mtp"], deadline - time.monotonic())]
    except TooLittle:
        return None
    return next((each.data for each in results if each.installed), None)


def _recorded(sequence: TrainingSequence) -> RecordedAnswer:
    tokens = np.array(sequence.prompt + sequence.answer, np.int32)
    free = np.array([choice.position + 1 for choice in sequence.choices], np.int32)
    scope = GraphScope(DEFAULT_TENANT, "", "primary_draft")
    return RecordedAnswer(scope, tokens, len(sequence.prompt), free[free < len(tokens)])
