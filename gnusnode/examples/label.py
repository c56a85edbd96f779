"""Gets the answers that examples lack from another model, and saves them for a person to correct.

The file is only ever appended to, and a request that is in it is not asked again. So a run resumes
where the last one stopped, and a correction stays.
"""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import trio

from gnusnode.chat.verification import VerifierRunner
from gnusnode.examples.asking import Reply, ServerAsker
from gnusnode.examples.check import wrong_use_of_tools
from gnusnode.examples.client import ChatClient, ServerError
from gnusnode.examples.example import Example, ExampleError, text_of
from gnusnode.examples.judge import request_key
from gnusnode.examples.reader import parse_answer, read_examples
from gnusnode.examples.writer import append_examples
from gnusnode.model.messages import Message, Tool
from gnusnode.model.progress import Progress, unreported
from gnusnode.verifiers.settings import VerifySettings
from gnusnode.verifiers.verifier import VerifierInput

KEY_VARIABLE = "TEACHER_API_KEY"
CLIENTS = 4
RETRIES = 5
MAX_REFUSALS = 8  # in a row: by then the fault is not one request's


@dataclass(frozen=True)
class Labelled:
    """The examples that have an answer now, and sentences on how the others fared."""

    examples: list[Example]
    notes: list[str]


async def label(
    examples: Sequence[Example],
    url: str,
    path: Path,
    model: str | None = None,
    progress: Progress = unreported,
) -> Labelled:
    """Unless `model` names one, the teacher is the first model that the server lists."""
    lacking = {request_key(each): each for each in examples if not each.is_labelled}
    if not lacking:
        return Labelled(list(examples), [])
    earlier = _saved(path)
    refusals = []
    if new := [example for key, example in lacking.items() if key not in earlier]:
        append_examples(path, [])  # fail before anything is paid for
        with closing(ChatClient(url, os.getenv(KEY_VARIABLE), RETRIES)) as client:
            ask = await trio.to_thread.run_sync(ServerAsker, client, model, abandon_on_cancel=True)
            refusals = await _Labeller(ask, path, progress).run(new)
    saved = _saved(path)
    found = [saved[key] for key in lacking if key in saved]
    answered = [example for example in found if example.answer is not None]
    notes = [
        f"{len(answered)} of {len(lacking)} requests have a model-labelled answer in {path}. "
        "Correct any that is wrong there: it will not be overwritten."
    ]
    if rejected := [example for example in found if example.answer is None]:
        notes.append(
            f"Answers that failed a check: {len(rejected)}. Give such a line an `answer`, or "
            f"delete it to ask again. The first is {rejected[0].where}."
        )
    if refusals:
        notes.append(f"Requests that the teacher refused: {len(refusals)}. {refusals[0]}")
    return Labelled([*(each for each in examples if each.is_labelled), *answered], notes)


class _Labeller:
    """Asks the teacher, verifies each answer, and saves it as it comes."""

    def __init__(self, ask: ServerAsker, path: Path, progress: Progress) -> None:
        self._ask, self._path, self._progress = ask, path, progress
        self._verifiers = VerifierRunner(VerifySettings())
        self._refusals: list[str] = []
        self._done = self._refused_in_a_row = 0

    async def run(self, examples: Sequence[Example]) -> list[str]:
        """The refusals."""
        waiting, stage = iter(examples), f"Labelling with {self._ask.model or 'the teacher'}"

        async def client() -> None:
            for example in waiting:
                await self._label(example)
                self._done += 1
                self._progress(stage, self._done, len(examples))

        self._progress(stage, 0, len(examples))
        try:
            async with trio.open_nursery() as nursery:
                for _ in range(CLIENTS):
                    nursery.start_soon(client)
        finally:
            await self._verifiers.checker.aclose()
        return self._refusals

    async def _label(self, example: Example) -> None:
        reply = await self._ask(example)
        if reply.refusal is not None:
            self._refusals.append(f"{example.where}: {reply.refusal}")
            self._refused_in_a_row += 1
            if self._refused_in_a_row >= MAX_REFUSALS:
                raise ServerError(f"The teacher refuses every request. {self._refusals[-1]}")
            return
        self._refused_in_a_row = 0
        answered = replace(
            example.last_turn_only(), answer=reply.message, model_labelled=self._ask.model or "yes"
        )
        line = answered.line()
        if problem := await self._problem(answered, reply):
            line |= {"answer": None, "unsure_answer": reply.message, "problem": problem}
        append_examples(self._path, [line])

    async def _problem(self, example: Example, reply: Reply) -> str | None:
        if reply.cut_short:
            return "It was cut short."
        if not (example.calls or example.content.strip()):
            return "It is empty."
        if problem := wrong_use_of_tools(example):
            return problem
        answer = _verifier_input(example)
        for verifier in self._verifiers.verifiers.values():
            if (result := await verifier(answer)) and not result.ok:
                return result.detail
        try:
            parse_answer(example.answer)  # or the file could not be read again
        except ExampleError as error:
            return str(error)
        return None


def _verifier_input(example: Example) -> VerifierInput:
    """The verifiers read the messages only for what they declare, such as SQL's tables."""
    texts = [text_of(message.get("content")) for message in example.request["messages"]]
    return VerifierInput(
        messages=tuple(Message("user", text) for text in texts),
        content=example.content,
        calls=example.calls,
        schema=example.schema,
        tools=tuple(Tool(t["name"], "", t.get("parameters") or {}) for t in example.tools),
    )


def _saved(path: Path) -> dict[str, Example]:
    if not path.is_file() or not path.read_bytes().strip():
        return {}
    return {request_key(example): example for example in read_examples([path])}
