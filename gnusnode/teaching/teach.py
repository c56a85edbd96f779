"""Teaching a specialist: an output head first, and then an adapter if that can gain anything.

Each stage is tested on examples that it has not seen. What it installs has learned those too.
"""

import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec

import trio

from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.errors import GnusError, ModelError
from gnusnode.teaching.dataset import Dataset, make_dataset
from gnusnode.teaching.examples.asking import ChatReply
from gnusnode.teaching.examples.evaluation import Evaluation, Result
from gnusnode.teaching.examples.example import Example
from gnusnode.teaching.examples.judge import request_key
from gnusnode.teaching.scoring import (
    calibration_of,
    commonest_answer,
    in_common,
    is_better,
    log_loss,
)
from gnusnode.teaching.steps import SpecialistVersion, Teaching
from gnusnode.teaching.taught import TaughtExamples
from gnusnode.teaching.workspace import ScratchNode, greedy_defaults

SCORING = 0.08  # of the time, at most, for scoring what serves now
INSTALLING_S = 10  # kept at the end, for the last checkpoint too
ALL_BUT_PERFECT = 0.95  # the share that held-back answers must prove, for no adapter to be tried
TRAINING_PACKAGES = "torch", "transformers"


@dataclass(frozen=True)
class StageResult:
    """How the held-back examples were answered, and the version to install if that is the best."""

    stage: str
    score: Evaluation
    version: SpecialistVersion | None = None
    copies: bool = False  # whether answers take words from their requests


def teach(run: Teaching, taught: TaughtExamples, *, quick: bool) -> Iterator[StageResult]:
    """The caller installs each version before the next stage begins."""
    _refuse_to_forget(run, taught)
    training, held_back = taught.sides
    blank = SpecialistVersion(run.new_card([*training, *held_back]), None, taught)

    async def head_alone() -> tuple[Evaluation, StageResult, Dataset | None]:
        async with run.node() as node:
            before = await _test_earlier(run, node, taught)
            result = await _fit_head(run, node, blank, before, before)
            if quick or not _adapter_may_help(run, result):
                return before, result, None
            defaults, model = greedy_defaults(run.served.settings), node.engine.model
            return before, result, make_dataset(training, held_back, model, defaults, run.progress)

    began = time.monotonic()
    before, first, dataset = trio.run(head_alone)
    stage_s = time.monotonic() - began  # As much is kept for the head on top of the adapter.
    yield StageResult("Before", before)
    yield StageResult("Commonest answer", commonest_answer(training, held_back))
    yield first
    if dataset is None:
        return

    from gnusnode.teaching.adapter.run import train, with_mtp_head  # which imports torch

    try:
        adapted = train(run, blank, dataset, run.deadline - stage_s - INSTALLING_S)
    except ModelError as error:
        run.say(f"No adapter was trained. {error}")
        return

    async def head_on_adapter() -> StageResult:
        async with run.node() as node:
            best = first.score if first.version else before
            result = await _fit_head(run, node, adapted, before, best)
            if result.version is None:
                return result
            return replace(result, version=await with_mtp_head(run, node, result.version, dataset))

    yield trio.run(head_on_adapter)


def _refuse_to_forget(run: Teaching, taught: TaughtExamples) -> None:
    """The held-back examples cannot show what the earlier version knows and these lack."""
    if (earlier := run.served.earlier) is None:
        return
    if (had := earlier.card.report.get("examples", 0)) > 2 * len(taught.turns):
        raise GnusError(
            f"{run.name} was trained on {had} examples, and would now learn only these "
            f"{len(taught.turns)}. Give the earlier files too, or --add. Or, to start afresh, run "
            f"`gnusnode specialist remove {run.name}` first."
        )
    if earlier.taught and earlier.taught.added and not taught.added:
        run.say(
            f"Warning: the new version will lack what was added to {run.name} since, unless these "
            "files have it. --feedback takes the kept corrections again."
        )


async def _test_earlier(run: Teaching, node: ScratchNode, taught: TaughtExamples) -> Evaluation:
    """An earlier version has learned its own held-back examples, so its replies of then count."""
    earlier, (_, held_back) = run.served.earlier, taught.sides
    if earlier and earlier.card.model != run.served.fingerprint:
        earlier = None
    known = earlier.taught if earlier else None
    learned = {key for key, _ in known.answers} if known else set()
    unseen = [example for example in held_back if request_key(example) not in learned]
    async with _with_owners(run, node, () if earlier else unseen):
        asked = await run.test("Testing what serves now", node, earlier, unseen, run.after(SCORING))
    if not (earlier and known):
        return asked
    by, results = f"{run.name} v{earlier.card.version}", list(asked.results)
    for example in held_back:
        if (key := request_key(example)) in learned and key in known.tested:
            results.append(Result.of(example, ChatReply(known.tested[key], specialist=by)))
    return Evaluation(tuple(results))


@asynccontextmanager
async def _with_owners(
    run: Teaching, node: ScratchNode, examples: Sequence[Example]
) -> AsyncIterator[None]:
    """Meanwhile the node has the specialists that the real one gives these examples to."""
    owners = {run.owner(replace(example, specialist=None)) for example in examples}
    for name in (card.name for card in run.served.cards if card.name in owners):
        if path := await trio.to_thread.run_sync(run.served.export, name):
            await node.specialists.install(DEFAULT_TENANT, path.read_bytes())
    yield
    for each in node.specialists.of(DEFAULT_TENANT):
        if each.card.name in owners:
            await node.specialists.remove(DEFAULT_TENANT, each.card.name)


async def _fit_head(
    run: Teaching,
    node: ScratchNode,
    version: SpecialistVersion,
    before: Evaluation,
    best: Evaluation,
) -> StageResult:
    """Fit one on the version and test it. If it beats the best so far, refit it on all examples."""
    stage = "Adapter" if version.adapter else "Output head"
    taught, earlier = version.taught, run.served.earlier
    assert taught
    training, held_back = taught.sides
    async with run.read(node, version, earlier.features if earlier else None) as cache:
        head = run.fit(node, cache, training)
        score = await run.test("Testing the specialist", node, version.with_head(head), held_back)
        copies, is_advisory = any(field.copies for field in head.fields.fields.values()), False
        if version.adapter and score.right.value < 1:
            alone = version.with_head(head.advisory())
            other = await run.test("Testing the adapter alone", node, alone, held_back)
            # It is seldom better than the two together, so a small lead is luck.
            if is_advisory := is_better(*in_common(other, score), margin=2):
                score = other
        compared = in_common(score, best)
        wins = best is not before or _replaces_earlier(run, taught, *compared)
        if version.adapter and (best is not before or not copies):
            wins = wins and _adapter_wins(*compared, copies=copies)
        if not wins:
            return StageResult(stage, score, None, copies)
        head = run.fit(node, cache, taught.turns, taught.corrections, head.variant)
    version = version.with_head(head.advisory() if is_advisory else head)
    report = version.card.report | {
        "examples": len(taught.turns),
        "held_back": score.right.total,
        "right_before": before.right.right,
        "right": score.right.right,
    }
    tested = {request_key(each.example): each.reply.message for each in score.results}
    # An adapter knows its examples by heart, so it and a head on it are too sure.
    calibration = calibration_of(score) if version.adapter else None
    card = replace(version.card, report=report, calibration=calibration)
    taught = replace(taught, tested=tested)
    version = SpecialistVersion(card, version.adapter, taught, cache.path)
    return StageResult(stage, score, version, copies)


def _adapter_wins(adapter: Evaluation, best: Evaluation, *, copies: bool) -> bool:
    if not copies:  # Among labels an adapter is no likelier to be right than a head.
        return is_better(adapter, best, margin=1)
    is_no_worse = not is_better(best, adapter)
    return is_better(adapter, best) or (is_no_worse and log_loss(adapter) < log_loss(best))


def _replaces_earlier(
    run: Teaching, taught: TaughtExamples, after: Evaluation, before: Evaluation
) -> bool:
    """A few held-back examples often tie, and the version with the newer examples then wins."""
    earlier = run.served.earlier
    is_served = earlier and earlier.card.model == run.served.fingerprint
    if not is_served and before.specialists():
        return True  # Those were taught other examples, and keep their own jobs.
    if not is_served and taught.table_job.inputs:
        # Nothing serves this table's job, so only a clear loss to the bare model stops it.
        return after.right.interval[1] >= before.right.value
    if earlier and earlier.taught and earlier.taught.answers != taught.answers:
        return not is_better(before, after)
    return is_better(after, before)


def _adapter_may_help(run: Teaching, head: StageResult) -> bool:
    right = head.score.right
    if right.value == 1 and (not head.copies or right.interval[0] >= ALL_BUT_PERFECT):
        run.say("No adapter is trained, since every held-back example is answered rightly.")
        return False
    if not all(map(find_spec, TRAINING_PACKAGES)):
        run.say("An adapter may do better. It needs the packages of deploy/install-training.sh.")
        return False
    return True
