"""Adding examples to a specialist: a pass over the new ones, and a refit. Its adapter stays."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import trio

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest, GnusError
from gnusnode.inference.output_head.head import unpack_head
from gnusnode.teaching.dataset import SequenceEncoder
from gnusnode.teaching.examples.evaluation import Evaluation
from gnusnode.teaching.examples.example import Example, ExampleError
from gnusnode.teaching.examples.files import parse_example
from gnusnode.teaching.examples.tables.rows import as_rows, mistyped
from gnusnode.teaching.examples.tables.table_job import TableJob
from gnusnode.teaching.output_head.features import WHOLE_PROMPT
from gnusnode.teaching.steps import SpecialistVersion, Teaching
from gnusnode.teaching.taught import Post, TaughtExamples, feedback_id
from gnusnode.teaching.workspace import ScratchNode

CHECKED = 32  # of the new examples, the latest. A file of more holds examples, not corrections.
SAMPLED = 8  # of the earlier examples, and of rewordings
QUOTED = 60  # characters of a request that name it


@dataclass(frozen=True)
class Addition:
    """The next version, not installed yet, and how it answers beside the one that is served."""

    version: SpecialistVersion
    examples: Sequence[Example]  # that were added
    before: Evaluation  # on the latest of those, and then on a sample of the earlier examples
    after: Evaluation  # on the same
    reworded: Evaluation  # on some of the added ones, in other words
    sampled: int  # how many of the results are of earlier examples
    replaced: int  # requests that had another answer

    @property
    def is_clearly_worse(self) -> bool:
        """On all that was asked, or on the earlier examples, whatever the new ones gained."""
        for first in 0, len(self.before.results) - self.sampled:
            before = Evaluation(self.before.results[first:]).right
            after = Evaluation(self.after.results[first:]).right
            if after.right < before.right and after.value < before.interval[0]:
                return True
        return False


@dataclass(frozen=True)
class Correction:
    id: str  # `TaughtExamples.correction_id`
    device: str
    example: Example


@dataclass(frozen=True)
class Corrections:
    """What a specialist has yet to learn from kept lines, and what it must remember of them."""

    new: Sequence[Correction]  # one for each request, oldest first
    ids: dict[str, str]  # for `TaughtExamples.feedback`, each with its request's key
    posted: dict[str, Post]

    def remembered(self, taught: TaughtExamples, unlearned: set[str]) -> TaughtExamples:
        """Those whose keys are `unlearned` stay new, and so are tried again."""
        taken = [id for id, key in self.ids.items() if key not in unlearned]
        posted = {key: post for key, post in self.posted.items() if key not in unlearned}
        return replace(taught, feedback=[*taught.feedback, *taken], posted=taught.posted | posted)


def kept_examples(run: Teaching) -> TaughtExamples:
    earlier = run.served.earlier
    if earlier is None:
        raise GnusError(f"There is no specialist {run.name} yet. Teach it from a file first.")
    if earlier.taught is None:
        raise GnusError(
            f"This home lacks the examples that {run.name} was taught, so it would forget them. "
            "Run this where it was taught, or teach it from all of its files, without --add."
        )
    return earlier.taught


def new_corrections(run: Teaching, lines: Iterable[Json]) -> Corrections:
    """The specialist's corrections among kept lines, of which a later one wins."""
    known = kept_examples(run)
    taken, posted = set(known.feedback), dict(known.posted)
    latest, ids, unowned, left_out = dict[str, Correction](), dict[str, str](), list[str](), 0
    names = {card.name for card in run.served.cards}
    for line in lines:
        if "answer" not in line or feedback_id(line) in taken:
            continue
        device = str(line.get("origin_name", "this node"))
        example = parse_example(line, where=f"the correction of {line.get('kept_at')} on {device}")
        try:
            owner = run.owner(example)
        except ExampleError as error:  # One device's bad line must not stop all teaching.
            run.say(f"Left out {error}")
            continue
        if owner != run.name:
            if owner not in names:
                unowned.append(_named(example) + (f", posted for {owner!r}" if owner else ""))
            continue
        example, post = known.completed(example), Post.of(line)
        key, id = known.key(example), known.correction_id(example)
        if id in run.served.dropped or (key in posted and posted[key].overrules(post)):
            left_out += 1
            continue
        latest.pop(key, None)
        latest[key], posted[key] = Correction(id, device, example), post
        ids[feedback_id(line)] = key
    if unowned:
        _list(run, "Corrections that are for no known specialist", unowned)
        run.say(f"If one is for {run.name}, post it again with that as its `model`.")
    if left_out:
        run.say(f"Corrections that were dropped, or that a later one overrules: {left_out}.")
    learned = set(map(known.correction_id, known.corrections))
    return Corrections([each for each in latest.values() if each.id not in learned], ids, posted)


def add_corrections(run: Teaching, corrections: Corrections, sampled: int = SAMPLED) -> Addition:
    examples = [each.example for each in corrections.new]
    return add_examples(run, examples, feedback=corrections, sampled=sampled)


def add_examples(
    run: Teaching,
    examples: Sequence[Example],
    table: TableJob | None = None,
    feedback: Corrections | None = None,
    sampled: int = SAMPLED,
) -> Addition:
    """`table` is the job as the examples' table was read, which may have new instructions."""
    known, earlier = kept_examples(run), run.served.earlier
    assert earlier and earlier.card.output_head
    if earlier.card.model != run.served.fingerprint:
        raise GnusError(
            f"{run.name} is damaged, or for another model. Run `gnusnode teach {run.name}` first."
        )
    earlier_head = unpack_head(earlier.card.output_head)
    # Only examples that are learned may add labels.
    job = table.changed(known.table_job.outputs, None) if table else known.table_job

    async def refit() -> Addition:
        async with run.node() as node:
            fitting, misfits = _learnable(run, node, job, [*map(known.completed, examples)])
            widened, new = as_rows(job, fitting)
            restated = known if widened == known.table_job else known.restated(widened)
            taught = restated.extended(new, as_corrections=bool(feedback) or len(new) <= CHECKED)
            if not taught.adds_to(known):
                raise GnusError(f"Not installed: {run.name} has learned all of these already.")
            if feedback:
                taught = feedback.remembered(taught, set(map(known.key, misfits)))
            blank = _next_version(run, earlier, taught)
            async with run.read(node, blank, earlier.features) as cache:
                head = run.fit(node, cache, taught.turns, taught.corrections, earlier_head.variant)

            latest = list({taught.key(each): each for each in new if each.answer}.values())
            sample = _sample_of_others(taught, latest, sampled)
            asked = [*latest[-CHECKED:], *sample]
            reworded = [*_reworded(latest[-SAMPLED:])]
            before = await run.test("Testing what serves now", node, earlier, asked)
            # An adapter that answered better alone goes on so, if the corrections then hold.
            results = []
            for each in [head.advisory(), head] if earlier_head.tokens is None else [head]:
                version = replace(blank.with_head(each), features=cache.path)
                score = await run.test("Testing the specialist", node, version, asked + reworded)
                results.append((score, version))
                if score.right.value == 1:
                    break
        score, version = max(results, key=lambda result: result[0].right.right)
        after, others = score.results[: len(asked)], score.results[len(asked) :]
        scores = before, Evaluation(after), Evaluation(others)
        return Addition(version, new, *scores, len(sample), taught.replaced(restated))

    return trio.run(refit)


def _learnable(
    run: Teaching, node: ScratchNode, job: TableJob, examples: Sequence[Example]
) -> tuple[list[Example], list[Example]]:
    """Those that can be learned, and the others, which must not replace an answer that could."""
    encoder = SequenceEncoder(node.engine.model, WHOLE_PROMPT)
    fitting, causes = dict[int, Example](), dict[int, str]()
    for at, example in enumerate(examples):
        try:
            if example.answer is None:
                raise BadRequest("It has no `answer`.")
            _, [row] = as_rows(job, [example])
            encoder.encode(run.job(row), row.content, row.calls)
            fitting[at] = row
        except BadRequest as error:
            causes[at] = str(error)
    places = list(fitting)
    _, rows = as_rows(job, [*fitting.values()])
    causes |= {places[at]: cause for at, cause in mistyped(job, rows, known=job)}
    if causes:
        named = [f"{_named(examples[at])}: {causes[at]}" for at in sorted(causes)]
        _list(run, "Warning: examples that are not learned", named)
    if len(causes) == len(examples):
        raise ExampleError("No example can be learned.")
    return [fitting[at] for at in places if at not in causes], [examples[at] for at in causes]


def _named(example: Example) -> str:
    return f"{example.question[:QUOTED]!r} ({example.where})"


def _list(run: Teaching, heading: str, lines: Sequence[str]) -> None:
    run.say(f"{heading}: {len(lines)}." + f" The last {CHECKED}:" * (len(lines) > CHECKED))
    for line in lines[-CHECKED:]:
        run.say(f"  {line}")


def _next_version(
    run: Teaching, earlier: SpecialistVersion, taught: TaughtExamples
) -> SpecialistVersion:
    new, omitted = run.new_card(taught.turns), earlier.card.omitted
    is_widened = earlier.taught and earlier.taught.table_job != taught.table_job
    if is_widened and omitted and omitted.instructions:  # so the adapter's prompts stay the same
        omitted = replace(omitted, instructions=taught.table_job.system)
    report = earlier.card.report | {"examples": len(taught.turns)}
    card = replace(earlier.card, version=new.version, created=new.created, report=report)
    card = replace(card, job=new.job, families=new.families, omitted=omitted)
    return SpecialistVersion(card, earlier.adapter, taught)


def _sample_of_others(taught: TaughtExamples, new: Sequence[Example], most: int) -> list[Example]:
    keys = set(map(taught.key, new))
    others = [example for example in taught.turns if taught.key(example) not in keys]
    return random.Random(0).sample(others, min(most, len(others)))


def _reworded(examples: Sequence[Example]) -> Iterator[Example]:
    """A mild rewording, but enough that the head cannot answer it by heart."""
    for example in examples:
        *messages, last = example.request["messages"]
        if last.get("role") == "user":
            messages.append(last | {"content": f"Hi. {example.question} Thanks"})
            yield replace(example, request=example.request | {"messages": messages})
