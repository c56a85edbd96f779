"""A job to teach: its examples, split, as the tokens that the engine would produce for them."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from gnusnode.base.errors import BadRequest
from gnusnode.base.tenants import KEY_BYTES, Tenant
from gnusnode.inference.api.openai.to_jobs import RequestDefaults
from gnusnode.inference.chat.job import Job
from gnusnode.inference.chat.prompt.builder import PreparedRequest, prepare
from gnusnode.inference.chat.roles import role_of
from gnusnode.inference.drafters.schema_rule import GrammarState
from gnusnode.inference.engine.decoding.grammar_cache import GrammarCache
from gnusnode.inference.engine.decoding.output import OutputState
from gnusnode.inference.engine.decoding.sampler import SampledToken
from gnusnode.inference.engine.request import GenerationRequest
from gnusnode.inference.model.loading import Model
from gnusnode.inference.model.messages import Omitted, ToolCall
from gnusnode.inference.model.progress import Progress
from gnusnode.teaching.examples.example import Example, ExampleError
from gnusnode.teaching.examples.judge import request_key
from gnusnode.teaching.examples.split import split
from gnusnode.teaching.specialists.card import MAX_FAMILIES, family_key

MAX_TOKENS = 2048  # of one example's prompt and answer

MIN_EXAMPLES = 4


@dataclass(frozen=True)
class Choice:
    """A token of the answer that the grammar leaves to the model."""

    position: int  # of the token before it, whose output predicts it
    token: int
    mask: bytes | None  # a bit for each token that the grammar allows; None if it allows all

    def allowed(self, vocab_size: int) -> NDArray[np.bool_]:
        if self.mask is None:
            return np.ones(vocab_size, bool)
        return np.unpackbits(np.frombuffer(self.mask, np.uint8), count=vocab_size).view(bool)


@dataclass(frozen=True)
class TrainingSequence:
    """One prompt and its answer."""

    prompt: tuple[int, ...]
    answer: tuple[int, ...]
    choices: tuple[Choice, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        """What follows the last choice predicts nothing, so it is left out."""
        return (self.prompt + self.answer)[: self.choices[-1].position + 1]


def common_text(jobs: Sequence[Job]) -> Omitted:
    """The instructions and the tools that every job has, and so tell a specialist nothing."""
    systems = [[m.content for m in job.messages if m.role == "system"] for job in jobs]
    shared = [text for text in systems[0] if all(text in others for others in systems)]
    same_tools = all(job.tools == jobs[0].tools for job in jobs)
    return Omitted(max(shared, key=len, default=None), jobs[0].tools if same_tools else ())


class SequenceEncoder:
    """An encoder that steps through each answer with the engine's own grammar and output state."""

    def __init__(self, model: Model, omit: Omitted) -> None:
        self._model, self._omit = model, omit
        self._grammars = GrammarCache(model)
        self._masks: dict[bytes, bytes] = {}  # Most recur, and each takes kilobytes.

    def encode(self, job: Job, content: str, calls: Sequence[ToolCall]) -> TrainingSequence:
        """Raises `BadRequest` if the node could not give this answer to this job."""
        return self.answer(self.prepare(job), content, calls)

    def prepare(self, job: Job) -> PreparedRequest:
        tenant = Tenant(job.tenant, "private", bytes(KEY_BYTES))
        return prepare(job, self._model, tenant, role=role_of(job), omit=self._omit)

    def answer(
        self, prepared: PreparedRequest, content: str, calls: Sequence[ToolCall]
    ) -> TrainingSequence:
        try:
            text = prepared.constraints.write(content, calls)
        except ValueError:
            raise BadRequest("The answer is not the JSON that the request asks for.") from None
        return self._decode(replace(prepared.request, stop=()), text)

    def _decode(self, request: GenerationRequest, text: str) -> TrainingSequence:
        """Decode as the engine does, choosing the tokens of `text` where it would sample."""
        rule = self._grammars.start(request.grammar, "") if request.grammar else None
        limit = min(MAX_TOKENS, self._model.runtime.context)
        output = OutputState(request, rule, self._model, limit - len(request.prompt))
        usual = self._usual_tokens(text, special=rule is not None)
        rest, choices = text.encode(), []
        while output.reason is None:
            if output.owing:
                token = output.choose(None).token
            else:
                token = self._choose(rest, usual, rule) if rest else self._end(request, rule)
                if choice := self._choice(len(request.prompt) + len(output.ids) - 1, token, rule):
                    choices.append(choice)
            if token not in self._model.stop_tokens:
                if not rest.startswith(self._bytes(token)):
                    raise _misfit(rest)
                rest = rest.removeprefix(self._bytes(token))
            output.commit(SampledToken(token), None)
        if output.reason == "length":
            raise BadRequest(f"With its answer it has more than {limit} tokens.")
        if rest:
            raise _misfit(rest)
        return TrainingSequence(request.prompt, tuple(output.ids), tuple(choices))

    def _usual_tokens(self, text: str, *, special: bool) -> dict[int, int]:
        """The tokenizer's tokens, by the number of bytes from each one's start to the end."""
        backwards = self._model.tokenizer.encode(text, special=special)[::-1]
        distances = accumulate(len(self._bytes(token)) for token in backwards)
        return dict(zip(distances, backwards, strict=True))

    def _choose(self, rest: bytes, usual: dict[int, int], rule: GrammarState | None) -> int:
        for token in self._candidates(rest, usual):
            fits = rest.startswith(self._bytes(token)) and (rule is None or rule.allows(token))
            if fits and token not in self._model.stop_tokens:
                return token
        raise _misfit(rest)

    def _candidates(self, rest: bytes, usual: dict[int, int]) -> Iterator[int]:
        """The usual token; then, for where the grammar cuts it, ever shorter parts of it."""
        if len(rest) in usual:
            yield usual[len(rest)]
        next_start = max((distance for distance in usual if distance < len(rest)), default=0)
        for size in range(len(rest) - next_start, 0, -1):
            if rest[:size] in self._plain_tokens:
                yield self._plain_tokens[rest[:size]]

    def _end(self, request: GenerationRequest, rule: GrammarState | None) -> int:
        """A model may have several end tokens. The one that ends the user's turn ends its own."""
        stops = self._model.stop_tokens
        token = next((each for each in reversed(request.prompt) if each in stops), min(stops))
        if rule and not rule.allows(token):
            raise _misfit(b"")
        return token

    def _choice(self, position: int, token: int, rule: GrammarState | None) -> Choice | None:
        if rule is None:
            return Choice(position, token, None)
        allowed = np.zeros(self._model.tokenizer.size, bool)
        allowed[rule.allowed(len(allowed))] = True
        if np.count_nonzero(allowed) == 1:
            return None
        mask = np.packbits(allowed).tobytes()
        return Choice(position, token, self._masks.setdefault(mask, mask))

    def _bytes(self, token: int) -> bytes:
        tokenizer = self._model.tokenizer
        return tokenizer.piece(token) or tokenizer.spelling(token).encode()

    @cached_property
    def _plain_tokens(self) -> dict[bytes, int]:
        tokenizer = self._model.tokenizer
        return {tokenizer.piece(token): token for token in range(tokenizer.size)}


def _misfit(rest: bytes) -> BadRequest:
    place = f"at {rest[:40].decode(errors='replace')!r}" if rest else "at its end"
    return BadRequest(f"The answer departs from the request's schema or tools {place}.")


@dataclass(frozen=True)
class Dataset:
    """What an adapter is trained on."""

    sequences: Sequence[TrainingSequence]
    omitted: Omitted


def split_turns(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """An example for each assistant turn: those to train on, and those held back."""
    training, held_back = map(_turns, split([each for each in examples if each.turns()]))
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
    encoder, sequences = SequenceEncoder(model, omitted), []
    for done, (example, job) in enumerate(zip(training, jobs, strict=False)):
        progress("Preparing the adapter's examples", done, len(training))
        with suppress(BadRequest):  # The output head's stage has named it.
            sequences.append(encoder.encode(job, example.content, example.calls))
    if not (sequences := [sequence for sequence in sequences if sequence.choices]):
        raise ExampleError("There is nothing to teach: each request allows only one answer.")
    return Dataset(sequences, omitted)


def families_of(jobs: Sequence[Job]) -> tuple[tuple[str, ...], list[str]]:
    """The commonest, for a card; and notes for the operator."""
    families = Counter(map(family_of, jobs))
    commonest = [family for family, _ in families.most_common() if family][:MAX_FAMILIES]
    return tuple(commonest), _family_notes(families)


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
