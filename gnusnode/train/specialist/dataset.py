"""A job to teach: its examples, split and turned into tokens."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gnusnode.api.openai.to_jobs import RequestDefaults
from gnusnode.chat.job import Job
from gnusnode.errors import BadRequest
from gnusnode.examples.example import Example, ExampleError
from gnusnode.examples.judge import request_key
from gnusnode.examples.split import split
from gnusnode.model.loading import Model
from gnusnode.model.messages import Omitted
from gnusnode.model.progress import Progress
from gnusnode.specialists.card import MAX_FAMILIES, family_key
from gnusnode.train.specialist.sequences import SequenceEncoder, TrainingSequence, common_text

MIN_EXAMPLES = 4


@dataclass(frozen=True)
class Dataset:
    """What a specialist is trained on, and which requests it is for."""

    sequences: Sequence[TrainingSequence]
    omitted: Omitted
    families: tuple[str, ...]
    notes: Sequence[str]  # for the operator


def split_turns(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """An example for each assistant turn: those to train on, and those held back."""
    training, held_back = map(_turns, split([each for each in examples if each.is_labelled]))
    training = [example for example in training if example.answer is not None]
    trained = set(map(request_key, training))
    held_back = [example for example in held_back if request_key(example) not in trained]
    if not (training and held_back):
        raise ExampleError(
            f"Too few examples: it takes {MIN_EXAMPLES} different requests with answers at the "
            "very least, and a good specialist takes 150. --teacher URL can supply answers."
        )
    random.Random(0).shuffle(held_back)  # Time may allow only the first ones.
    return training, held_back


def _turns(examples: Sequence[Example]) -> list[Example]:
    """An earlier turn that many share, such as a worked example in the prompt, counts once."""
    turns, seen = [], set()
    for example in examples:
        for turn in example.turns():
            if (key := request_key(turn)) not in seen or turn is example:
                turns.append(turn)
            seen.add(key)
    return turns


def make_dataset(
    training: Sequence[Example],
    held_back: Sequence[Example],
    model: Model,
    defaults: RequestDefaults,
    progress: Progress,
) -> Dataset:
    jobs = [example.job(defaults) for example in (*training, *held_back)]
    omitted = common_text(jobs)
    encoder, sequences, misfits = SequenceEncoder(model, omitted), [], []
    for done, (example, job) in enumerate(zip(training, jobs, strict=False)):
        progress("Reading the examples", done, len(training))
        try:
            sequences.append(encoder.encode(job, example.content, example.calls))
        except BadRequest as error:
            misfits.append(f"{example.where}: {error}")
    if not sequences:
        raise ExampleError(f"No example can be trained on. {misfits[0]}")
    if not (sequences := [sequence for sequence in sequences if sequence.choices]):
        raise ExampleError("There is nothing to teach: each request allows only one answer.")
    families = Counter(map(family_of, jobs))
    notes = _family_notes(families)
    if misfits:
        notes.append(
            f"Examples that cannot be trained on: {len(misfits)}. The first is {misfits[0]}"
        )
    commonest = [family for family, _ in families.most_common() if family][:MAX_FAMILIES]
    return Dataset(sequences, omitted, tuple(commonest), notes)


def family_of(job: Job) -> str | None:
    """JSON mode alone marks no job: other clients use it too."""
    family = family_key(job.messages, job.tools, job.schema)
    return None if family == family_key((), (), {"type": "object"}) else family


def _family_notes(families: Counter[str | None]) -> list[str]:
    notes, by_name = [], "reaches the specialist only if its `model` names it"
    if count := families[None]:
        notes.append(
            f"{count} of {families.total()} examples have no system prompt, schema or tools for "
            f"the node to know the job by. Such a request {by_name}."
        )
    if sum(count == 1 for count in families.values()) > families.total() / 2:
        notes.append(
            "Most examples have a system prompt, schema or tools of their own. A request with "
            f"yet another {by_name}."
        )
    return notes
