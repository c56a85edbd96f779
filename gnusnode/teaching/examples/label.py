"""Gets the answers that examples lack from another model, and saves them for a person to correct.

The file is only ever appended to, and a request that is in it is not asked again. So a run resumes
where the last one stopped, and a correction stays.
"""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import trio

from gnusnode.inference.chat.verification import VerifierRunner
from gnusnode.inference.model.messages import Message, Tool
from gnusnode.inference.model.progress import Progress, unreported
from gnusnode.inference.verifiers.settings import VerifySettings
from gnusnode.inference.verifiers.verifier import VerifierInput
from gnusnode.teaching.examples.asking import ChatReply, ask_all
from gnusnode.teaching.examples.check import wrong_use_of_tools
from gnusnode.teaching.examples.client import ChatClient, ServerAsker, ServerError
from gnusnode.teaching.examples.example import TOKEN_CAPS, Example, ExampleError, text_of
from gnusnode.teaching.examples.files import append_examples, parse_answer, read_examples
from gnusnode.teaching.examples.judge import request_key

KEY_VARIABLE = "TEACHER_API_KEY"
CLIENTS = 4
THINKING_TOKENS = 8192
MAX_REFUSALS = 8  # before any answer: by then the fault is not one request's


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
    remarks = []
    if new := [example for key, example in lacking.items() if key not in earlier]:
        append_examples(path, [])  # fail before anything is paid for
        with closing(ChatClient(url, os.getenv(KEY_VARIABLE))) as client:
            connect = partial(ServerAsker, client, model, {"learn": False})
            ask = await trio.to_thread.run_sync(connect, abandon_on_cancel=True)
            remarks = await _Labeller(ask, path, is_proven=bool(earlier)).run(new, progress)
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
    return Labelled([*(each for each in examples if each.is_labelled), *answered], notes + remarks)


class _Labeller:
    """Asks the teacher, verifies each answer, and saves it as it comes."""

    def __init__(self, ask: ServerAsker, path: Path, *, is_proven: bool) -> None:
        """`is_proven`: some requests have an answer already, so refusals are the others' fault."""
        self._ask, self._path, self._is_proven = ask, path, is_proven
        self._verifiers = VerifierRunner(VerifySettings())
        self._refusals: list[str] = []

    async def run(self, examples: Sequence[Example], progress: Progress) -> list[str]:
        """Sentences on the requests that got no answer."""
        stage = f"Labelling with {self._ask.model or 'the teacher'}"
        try:
            replies = await ask_all(self._label, examples, progress, stage, CLIENTS)
        finally:
            await self._verifiers.checker.aclose()
        notes = self._ask.notes
        if self._refusals:
            notes.append(
                f"Requests that the teacher refused: {len(self._refusals)}. {self._refusals[0]}"
            )
        if outages := [reply.outage for reply in replies if reply.outage]:
            note = (
                f"The teacher failed on {len(outages)} requests, which the same command asks "
                f"again. The first: {outages[0]}"
            )
            if self._ask.has_given_up or not self._is_proven:
                raise ServerError(note)
            notes.append(note)
        return notes

    async def _label(self, example: Example) -> ChatReply:
        reply = await self._ask(example)
        if reply.finish_reason == "length" and not reply.text.strip():
            reply = await self._ask(_with_room_to_think(example))
        if reply.refusal is not None:
            self._refusals.append(f"{example.where}: {reply.refusal}")
            if len(self._refusals) >= MAX_REFUSALS and not self._is_proven:
                raise ServerError(f"The teacher refuses every request. {self._refusals[-1]}")
        elif reply.outage is None:
            self._is_proven = True
            await self._save(example, reply)
        return reply

    async def _save(self, example: Example, reply: ChatReply) -> None:
        answered = replace(
            example.last_turn_only(), answer=reply.message, model_labelled=self._ask.model or "yes"
        )
        line = answered.line()
        if problem := await self._problem(answered, reply):
            line |= {"answer": None, "unsure_answer": reply.message, "problem": problem}
        append_examples(self._path, [line])

    async def _problem(self, example: Example, reply: ChatReply) -> str | None:
        if reply.cut_short:
            return f"It was cut short: {reply.finish_reason}."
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


def _with_room_to_think(example: Example) -> Example:
    """A cap that suits a small model's answer may be used up by the teacher's thought."""
    request = example.request
    caps = {cap: request[cap] for cap in TOKEN_CAPS if isinstance(request.get(cap), int)}
    raised = {cap: tokens + THINKING_TOKENS for cap, tokens in caps.items()}
    return replace(example, request=request | raised)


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
