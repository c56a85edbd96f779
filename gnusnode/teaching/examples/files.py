"""Examples as JSON Lines. docs/eval.md has the forms that a line may take."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import explained
from gnusnode.base.home import write_output
from gnusnode.teaching.examples.example import (
    Example,
    ExampleError,
    assistant_message,
    calls_of,
    check_parts,
    compact,
    text_of,
    texts_of_answer,
    without,
)

MAX_LINE = 4 * MB
MAX_EXAMPLES = 100_000  # in one file

# What a line may say beside its request. Feedback and labelling add the second set, for people.
_LABELS = frozenset(
    {"id", "family", "answer", "accept", "expect", "model_labelled"}
    | {"unsure_answer", "problem", "confidence", "kept_at", "origin"}
)


def read_examples(paths: Iterable[Path]) -> list[Example]:
    examples = []
    for path in paths:
        count = 0
        for count, (number, line) in enumerate(read_lines(path), 1):
            if count > MAX_EXAMPLES:
                raise ExampleError(f"{path} holds more than {MAX_EXAMPLES:,} lines.")
            where = f"{path}, line {number}"
            try:
                name, family = f"{path.name}:{number}", path.name.split(".")[0]
                examples.append(parse_example(line, name, family, where))
            except ExampleError as error:
                raise ExampleError(f"{where}: {error}") from None
        if not count:
            raise ExampleError(f"{path} holds no requests.")
    return examples


def read_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each line's number and JSON value, without the blank lines."""
    with (
        explained(f"Cannot read {path}", ExampleError),
        open(path, encoding="utf-8", errors="surrogateescape") as file,
    ):
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise ExampleError(f"{path}, line {number}: longer than {MAX_LINE // MB} MB.")
            if text := line.removeprefix("\ufeff").strip():  # files get joined, BOMs and all
                yield number, _json(text, f"{path}, line {number}")


def _json(text: str, where: str) -> Any:
    try:
        return from_json(text.encode(), allow_inf_nan=False)
    except UnicodeError:
        raise ExampleError(f"{where}: not UTF-8. Save the file in that encoding.") from None
    except ValueError as error:
        cause = str(error).replace("line 1 ", "")
        raise ExampleError(f"{where}: not JSON ({cause}). Write one object on each line.") from None


def parse_example(line: Any, name: str = "", family: str = "", where: str = "") -> Example:
    """One line's example. `name` and `family` are for a line that has no `id` or `family`."""
    if not isinstance(line, dict):
        raise ExampleError("a line must be one object, with a list of `messages`.")
    request = _request(line.get("request", without(line, *_LABELS)))
    answer, accept, expect = (line.get(key) for key in ("answer", "accept", "expect"))
    *before, last = request["messages"]
    if "request" not in line and answer is None and before and last.get("role") == "assistant":
        request, answer = request | {"messages": before}, None if last.get("weight") == 0 else last
    if not isinstance(expect, dict | None):
        raise ExampleError("`expect` must be an object.")
    return Example(
        id=str(line.get("id", name)),
        family=str(line.get("family") or family),
        request=request,
        answer=None if answer is None else parse_answer(answer),
        accept=None if accept is None else _accept(accept),
        expect=expect,
        model_labelled=str(line.get("model_labelled") or "") or None,
        where=where,
    )


def _request(request: Any) -> Json:
    """Checks only what this package reads. A server, or `Example.job`, judges the rest."""
    match request:
        case {"messages": [_, *_] as messages} if all(isinstance(m, dict) for m in messages):
            tools = request.get("tools") or []
        case _:
            raise ExampleError("a request must be an object with a list of `messages`.")
    if not isinstance(tools, list) or not all(map(_names_a_function, tools)):
        raise ExampleError('`tools` must be a list, each like {"function": {"name": ...}}.')
    if not isinstance(request.get("gnus") or {}, dict):
        raise ExampleError("`gnus` must be an object.")
    return {**request, "messages": [_in_api_form(message) for message in messages]}


def _in_api_form(message: Json) -> Json:
    """With text where the API wants JSON text, and a file may have the object itself."""
    check_parts(message.get("content"))
    if isinstance(message.get("content"), dict):
        message = message | {"content": compact(message["content"])}
    if not (calls := message.get("tool_calls")):
        return message
    if not isinstance(calls, list) or not all(map(_names_a_function, calls)):
        raise ExampleError(
            '`tool_calls` must be a list, each like {"function": {"name": ..., "arguments": ...}}.'
        )
    written = [
        call | {"function": {"name": read.name, "arguments": read.arguments}}
        for call, read in zip(calls, calls_of(message), strict=True)
    ]
    return message | {"tool_calls": written}


def _names_a_function(entry: Any) -> bool:
    match entry:
        case {"function": {"name": str()}}:
            return True
    return False


def parse_answer(answer: Any) -> Json:
    """An assistant message. Anything that is not a message is taken for its content."""
    if not isinstance(answer, dict) or not _is_message(answer):
        match answer:
            case [{"type": "text", "text": str()}, *_]:
                check_parts(answer)
        return assistant_message(text_of(answer))
    if answer.get("function_call"):
        raise ExampleError("`function_call` is the old form of a call. Use `tool_calls`.")
    calls = calls_of(_in_api_form(answer))
    for call in calls:
        try:
            if not isinstance(from_json(call.arguments, allow_inf_nan=False), dict):
                raise ValueError(f"they are {call.arguments[:40]}")
        except ValueError as error:
            cause = str(error).replace("line 1 ", "")
            raise ExampleError(
                f"the arguments of {call.name} must be a JSON object ({cause})."
            ) from None
    return assistant_message("\n".join(texts_of_answer(answer.get("content"))), calls)


def _is_message(answer: Json) -> bool:
    return answer.get("role") == "assistant" or "tool_calls" in answer or [*answer] == ["content"]


def _accept(accept: Any) -> list[Json]:
    def is_call(entry: Any) -> bool:
        match entry:
            case {"name": str(), "arguments": dict(arguments)}:
                return all(isinstance(values, list) for values in arguments.values())
        return False

    if not isinstance(accept, list) or not all(map(is_call, accept)):
        raise ExampleError(
            '`accept` must be a list, each like {"name": ..., "arguments": {"KEY": [VALUE, ...]}}.'
        )
    return accept


def write_examples(path: Path, lines: Sequence[Json]) -> None:
    """To a new file only, since an old one may hold a person's corrections."""
    if path.is_file() and path.stat().st_size:
        raise ExampleError(f"{path} exists. Choose another name, or delete it.")
    write_output(path, (compact(line).encode() + b"\n" for line in lines))


def append_examples(path: Path, lines: Sequence[Json]) -> None:
    with explained(f"Cannot write {path}", ExampleError):
        append_lines(path, [compact(line).encode() for line in lines])


def append_lines(path: Path, lines: Sequence[bytes]) -> None:
    """Durably, and all or none if the disk is full. A new file is private. Raises `OSError`."""
    with open(path, "a+b", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        size = file.seek(0, os.SEEK_END)
        # An editor, or a power cut, may have left the last line open.
        unended = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        data = b"".join(line + b"\n" for line in ([b"", *lines] if unended and lines else lines))
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise
