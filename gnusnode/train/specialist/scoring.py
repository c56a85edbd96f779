"""The held-back examples, answered by the real engine on the quantised model."""

import math
import shutil
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

import trio

from gnusnode.api.openai.to_jobs import RequestDefaults
from gnusnode.config import Config
from gnusnode.constants import DEFAULT_TENANT
from gnusnode.drafters.heads.store import write_file
from gnusnode.examples.asking import Ask, ChatReply, LocalAsker
from gnusnode.examples.evaluation import Evaluation, Result, evaluate
from gnusnode.examples.example import Example, compact
from gnusnode.examples.judge import normalised
from gnusnode.home import Home
from gnusnode.model.progress import Progress
from gnusnode.node import open_answerer
from gnusnode.specialists.confidence import Calibration
from gnusnode.specialists.store import FOLDER

_ROUND = 8  # examples between looks at the clock
_SPARE_TOKENS = 32


@dataclass(frozen=True)
class Scorer:
    """A scratch node that answers examples with whichever specialists it is given."""

    home: Home
    config: Config
    progress: Progress

    @property
    def defaults(self) -> RequestDefaults:
        greedy = replace(self.config.model, temperature=0)
        return RequestDefaults(DEFAULT_TENANT, self.config.api, greedy)

    def score(
        self,
        stage: str,
        examples: Sequence[Example],
        specialists: Mapping[str, bytes],
        deadline: float,
        least: int = 1,
    ) -> Evaluation:
        """The first examples, until the deadline and at least so many. `specialists` are files."""
        folder = self.home.tenant_folder(FOLDER, DEFAULT_TENANT)
        shutil.rmtree(folder, ignore_errors=True)
        for name, data in specialists.items():
            write_file(folder / f"{name}.gguf", data)
        return trio.run(self._score, stage, examples, deadline, least)

    async def _score(
        self, stage: str, examples: Sequence[Example], deadline: float, least: int
    ) -> Evaluation:
        results: list[Result] = []
        self.progress(stage, 0, len(examples))
        async with open_answerer(self.home, self.config) as answerer:
            ask = _briefly(LocalAsker(answerer, self.defaults))
            while len(results) < (len(examples) if time.monotonic() < deadline else least):
                some = examples[len(results) :][:_ROUND]
                results += (await evaluate(ask, some, clients=self.config.engine.slots)).results
                self.progress(stage, len(results), len(examples))
        return Evaluation(tuple(results))


def asking_for(example: Example, specialist: str | None = None) -> Example:
    """The example for the scratch node's one tenant. With no specialist named, the node chooses."""
    request = {key: value for key, value in example.request.items() if key != "gnus"}
    kept = {
        key: value for key, value in (example.request.get("gnus") or {}).items() if key == "role"
    }
    named = {"specialist": specialist} if specialist else {}
    return replace(example, request=request | {"gnus": kept | named})


def is_better(after: Evaluation, before: Evaluation) -> bool:
    """Free text is seldom right to the letter, so its likeness to the examples breaks a tie."""
    return (after.right.right, likeness(after) or 0) > (before.right.right, likeness(before) or 0)


def likeness(report: Evaluation) -> float | None:
    """The share of words, in order, that free-text answers have in common with their examples."""
    shares = [
        SequenceMatcher(None, _words(example.content), _words(reply.message["content"])).ratio()
        for example, reply in ((result.example, result.reply) for result in report.results)
        if example.content and not example.tools and example.schema is None
    ]
    return statistics.fmean(shares) if shares else None


def calibration_of(report: Evaluation) -> Calibration | None:
    """An answer that is cut short gets a confidence of 0 anyway, so it is left out."""
    whole = [result for result in report.results if not result.reply.cut_short]
    scored = [(p, result.right) for result in whole if (p := result.reply.logprob) is not None]
    return Calibration.fit([logprob for logprob, _ in scored], [right for _, right in scored])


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
