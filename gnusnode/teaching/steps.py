"""The steps of teaching a specialist, which `teach.py` puts in order. No torch."""

import hashlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gnusnode import __version__
from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.errors import BadRequest
from gnusnode.inference.chat.job import Job
from gnusnode.inference.model.lora import LoraWeights, write_lora
from gnusnode.inference.model.progress import Progress
from gnusnode.inference.model.settings import ModelSettings
from gnusnode.inference.output_head.head import HeadVariant, OutputHead
from gnusnode.teaching.dataset import families_of
from gnusnode.teaching.examples.asking import LocalAsker
from gnusnode.teaching.examples.evaluation import Evaluation
from gnusnode.teaching.examples.example import Example, ExampleError
from gnusnode.teaching.feature_cache import FeatureCache
from gnusnode.teaching.output_head.features import WHOLE_PROMPT, FeatureReader, encoder_available
from gnusnode.teaching.output_head.fit import fit_head
from gnusnode.teaching.scoring import asking_for, score
from gnusnode.teaching.specialists.card import Card, write_specialist
from gnusnode.teaching.specialists.job import TaughtJob
from gnusnode.teaching.specialists.matching import JobMatcher, leave_to_owners
from gnusnode.teaching.taught import TaughtExamples
from gnusnode.teaching.workspace import ScratchNode, Workspace, greedy_defaults

READING = 0.7  # of the time that is left, at most, for the pass over the examples


@dataclass(frozen=True)
class SpecialistVersion:
    """One version of a specialist, and what its home keeps beside it."""

    card: Card
    adapter: LoraWeights | None
    taught: TaughtExamples | None = None  # None if it was taught elsewhere
    features: Path | None = None  # a `FeatureCache`'s file

    def write(self, path: Path) -> Path:
        write_specialist(path, self.card, self.adapter)
        return path

    def with_head(self, head: OutputHead) -> "SpecialistVersion":
        head = head.on_adapter() if self.adapter else head
        return replace(self, card=replace(self.card, output_head=head.to_bytes()))


@dataclass(frozen=True)
class Served:
    """A node's model, and what it holds of one tenant."""

    settings: ModelSettings  # the node's, but naming files that this process can read
    fingerprint: str
    cards: Sequence[Card]  # the outlines of the tenant's specialists
    earlier: SpecialistVersion | None  # of the one that is being taught
    next_version: int
    free_bytes: int  # of `specialists.budget_mb`, once the earlier version has gone
    export: Callable[[str], Path | None]  # the file of a specialist, unless it is refused
    dropped: Sequence[str] = ()  # the `correction_id` of each that the operator does not want


@dataclass(frozen=True)
class Teaching:
    """One run, for the model and the specialists that a node serves."""

    name: str
    space: Workspace
    served: Served
    deadline: float  # by `time.monotonic`
    progress: Progress
    say: Callable[[str], None]

    def job(self, example: Example) -> Job:
        return asking_for(example).job(greedy_defaults(self.served.settings))

    def owner(self, example: Example, new_job: TaughtJob | None = None) -> str | None:
        """The specialist that it was kept for, or else the one whose job it is.

        A new specialist's job is its own, however near it is to another's.
        """
        if example.specialist or not self.served.cards:
            return example.specialist
        job, earlier = self.job(example), self.served.earlier
        if earlier and earlier.card.job == TaughtJob.of([job]):
            return self.name  # even if another answers the requests that name neither
        matcher = JobMatcher(job)
        card = matcher.exact(self.served.cards)
        if card is None and TaughtJob.of([job]) != new_job:
            card = matcher.near(self.served.cards)
        return card.name if card else None

    def own(self, examples: Sequence[Example]) -> list[Example]:
        """Without other specialists' examples, unless a new one is to learn nothing else."""
        joins_others = self.served.cards and not self.served.earlier
        new_job = TaughtJob.of([*map(self.job, examples)]) if joins_others else None
        owners = [self.owner(example, new_job) for example in examples]
        others = [at for at, owner in enumerate(owners) if owner not in (None, self.name)]
        if not others or (len(others) == len(examples) and not self.served.earlier):
            return list(examples)
        found = f"{examples[others[0]].where}, which is for {owners[others[0]]}"
        if len(others) == len(examples):
            raise ExampleError(f"Every example is another specialist's. The first is {found}.")
        self.say(f"Left out, as other specialists' examples: {len(others)}. The first is {found}.")
        pairs = zip(examples, owners, strict=True)
        return [example for example, owner in pairs if owner in (None, self.name)]

    def new_card(self, examples: Sequence[Example]) -> Card:
        """For the job that they show, so far as no other specialist answers it."""
        jobs, served = [*map(self.job, examples)], self.served
        families, notes = families_of(jobs)
        names = self.name, served.next_version, served.fingerprint
        card = Card(
            *names, families, WHOLE_PROMPT, created=int(time.time()), job=TaughtJob.of(jobs)
        )
        card, owners = leave_to_owners(card, served.cards, jobs)
        if owners:
            notes.append(
                f"{' and '.join(owners)} will go on answering such requests, unless they name "
                f"{self.name}. To hand them over, remove that and teach this again."
            )
        for note in notes:
            self.say(note)
        return card

    @asynccontextmanager
    async def node(self) -> AsyncIterator[ScratchNode]:
        self.progress("Loading the model", 0, 1)
        async with self.space.node(self.served.settings) as node:
            yield node

    @asynccontextmanager
    async def read(
        self, node: ScratchNode, version: SpecialistVersion, earlier: Path | None
    ) -> AsyncIterator[FeatureCache]:
        """The features of all its examples. The model reads those that the `earlier` file lacks."""
        assert version.taught
        adapter, digest, omitted = None, "", version.card.omitted or WHOLE_PROMPT
        if version.adapter:
            write_lora(path := self.space.scratch / "adapter.gguf", version.adapter, {})
            adapter = await node.engine.load_adapter(path)
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
        if not (encode := encoder_available()):
            self.say("Warning: all-minilm cannot be pulled, and labels are learned better with it.")
        reader = FeatureReader(node.engine, encode=encode, adapter=adapter, omitted=omitted)
        model = self.served.fingerprint, node.engine.model.template.source
        depends_on = repr([__version__, model, digest, omitted, encode])
        with FeatureCache(self.space.scratch / f"features{digest}", earlier, depends_on) as cache:
            lacking = [example for example in version.taught.turns if not cache.reuse(example)]
            await self._read_all(reader, version.card, lacking, cache)
            if not any(example in cache for example in version.taught.sides[0]):
                raise ExampleError("No example can be learned.")
            yield cache

    async def _read_all(
        self, reader: FeatureReader, card: Card, examples: Sequence[Example], cache: FeatureCache
    ) -> None:
        until, misfits = self.after(READING), []
        for done, example in enumerate(examples):
            self.progress("Reading the examples", done, len(examples))
            if done and time.monotonic() > until:
                self.say(f"There was time to read {done} of {len(examples)}. Give more --minutes.")
                break
            if example not in cache:
                job, _, _ = JobMatcher(self.job(example)).as_taught(card)
                try:
                    features = await reader.read(job, example.content, example.calls)
                    cache.add(example, features.to_bytes())
                except BadRequest as error:
                    misfits.append(f"{example.where}: {error}")
        if misfits:
            self.say(f"Examples that cannot be learned: {len(misfits)}. The first is {misfits[0]}")

    def fit(
        self,
        node: ScratchNode,
        cache: FeatureCache,
        examples: Sequence[Example],
        corrections: Sequence[Example] = (),
        variant: HeadVariant | None = None,
    ) -> OutputHead:
        self.progress("Fitting the output head", 0, 1)
        tokenizer = node.engine.model.tokenizer
        return fit_head(cache.of(examples), tokenizer, [*cache.of(corrections)], variant)

    async def test(
        self,
        stage: str,
        node: ScratchNode,
        version: SpecialistVersion | None,
        examples: Sequence[Example],
        until: float | None = None,
    ) -> Evaluation:
        """The answers of a version, or of whatever the node chooses, in the real engine."""
        if version:
            path = version.write(self.space.scratch / "tested.gguf")
            await node.specialists.install(DEFAULT_TENANT, path.read_bytes())
        ask = LocalAsker(node.chat, greedy_defaults(self.served.settings))
        asked = [asking_for(example, self.name if version else None) for example in examples]
        return await score(stage, ask, asked, until or self.deadline, self.progress)

    def after(self, share: float) -> float:
        """When this share of the time that is left will have gone."""
        now = time.monotonic()
        return now + share * (self.deadline - now)
