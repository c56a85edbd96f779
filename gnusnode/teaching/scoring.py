"""The held-back examples, answered by the real engine on the quantised model."""

import json
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from gnusnode.inference.model.progress import Progress
from gnusnode.teaching.examples.asking import Ask, ChatReply
from gnusnode.teaching.examples.evaluation import Evaluation, Result, evaluate
from gnusnode.teaching.examples.example import Example, compact
from gnusnode.teaching.examples.judge import normalised, request_key
from gnusnode.teaching.specialists.confidence import ConfidenceCurve

_ROUND = 8  # examples between looks at the clock
_SPARE_TOKENS = 32
_LEAST_CHANCE = 1e-3  # so that no one answer decides a log loss


async def score(
    stage: str,
    ask: Ask,
    examples: Sequence[Example],
    deadline: float,
    progress: Progress,
) -> Evaluation:
    """The first examples, until the deadline; a few even after it."""
    results: list[Result] = []
    progress(stage, 0, len(examples))
    while len(results) < len(examples) and (not results or time.monotonic() < deadline):
        some = examples[len(results) :][:_ROUND]
        results += (await evaluate(_briefly(ask), some, clients=_ROUND)).results
        progress(stage, len(results), len(examples))
    return Evaluation(tuple(results))


def asking_for(example: Example, specialist: str | None = None) -> Example:
    """The example for the scratch node's one tenant. With no specialist named, the node chooses."""
    request = {key: value for key, value in example.request.items() if key != "gnus"}
    kept = {
        key: value for key, value in (example.request.get("gnus") or {}).items() if key == "role"
    }
    named = {"specialist": specialist} if specialist else {}
    return replace(example, request=request | {"gnus": kept | named})


def is_better(after: Evaluation, before: Evaluation, margin: int = 0) -> bool:
    """A lead of `margin` right answers is still a tie.

    Free text is seldom right to the letter, so its likeness to the examples breaks a tie.
    """
    lead = after.right.right - before.right.right
    if lead < 0 or lead > margin:
        return lead > 0
    return (likeness(after) or 0) > (likeness(before) or 0)


def log_loss(report: Evaluation) -> float:
    """Of the answers' own probabilities, as forecasts of being right."""
    chances = ((math.exp(each.reply.logprob or 0), each.right) for each in report.results)
    return -sum(math.log((p if right else 1 - p) + _LEAST_CHANCE) for p, right in chances)


def in_common(one: Evaluation, other: Evaluation) -> tuple[Evaluation, Evaluation]:
    """Both, on the requests that both were asked."""
    ones, others = ({request_key(r.example): r for r in each.results} for each in (one, other))
    keys = [key for key in ones if key in others]
    return Evaluation(tuple(ones[k] for k in keys)), Evaluation(tuple(others[k] for k in keys))


def commonest_answer(training: Sequence[Example], held_back: Sequence[Example]) -> Evaluation:
    """What always giving the commonest answer would score."""
    reply = ChatReply(json.loads(statistics.mode(compact(each.answer) for each in training)))
    return Evaluation(tuple(Result.of(example, reply) for example in held_back))


def likeness(report: Evaluation) -> float | None:
    """The share of words, in order, that free-text answers have in common with their examples."""
    shares = [
        SequenceMatcher(None, _words(example.content), _words(reply.message["content"])).ratio()
        for example, reply in ((result.example, result.reply) for result in report.results)
        if example.content and not example.tools and example.schema is None
    ]
    return statistics.fmean(shares) if shares else None


def calibration_of(report: Evaluation) -> ConfidenceCurve | None:
    """An answer that is cut short gets a confidence of 0 anyway, so it is left out."""
    whole = [result for result in report.results if not result.reply.cut_short]
    scored = [(p, result.right) for result in whole if (p := result.reply.logprob) is not None]
    return ConfidenceCurve.fit([logprob for logprob, _ in scored], [right for _, right in scored])


def _briefly(ask: Ask) -> Ask:
    """An untaught model may go on for pages, long after its answer is known to be wrong."""

    async def limited(example: Example) -> ChatReply:
        request = dict(example.request)
        given = request.pop("max_completion_tokens", None) or request.get("max_tokens") or math.inf
        wanted = compact(example.answer or example.accept or example.expect)
        limit = min(given, len(wanted.encode()) + _SPARE_TOKENS)
        return await ask(replace(example, request=request | {"max_tokens": limit}))

    return limited


def _words(text: str) -> list[str]:
    return normalised(text).split()
