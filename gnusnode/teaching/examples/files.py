"""Files of examples: chat requests as JSON, and tables. docs/examples.md has their forms."""

import os
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from io import BufferedReader, TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import from_json

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import explained
from gnusnode.base.home import refuse_to_replace, write_output
from gnusnode.inference.api.openai.schemas import ChatRequest
from gnusnode.teaching.examples import formats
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
from gnusnode.teaching.examples.tables.table import (
    JSON_SUFFIXES,
    OTHER_SPREADSHEETS,
    Table,
    read_delimited,
    read_workbook,
    table_of_records,
)
from gnusnode.teaching.examples.tables.table_job import (
    ExampleSet,
    TableJob,
    TableOptions,
    read_tables,
)

T = TypeVar("T")

MAX_LINE = 4 * MB
MAX_EXAMPLES = 100_000  # in one file

# What a line may say beside its request. Feedback and labelling add the second set, for people.
_LABELS = frozenset(
    {"id", "family", "answer", "accept", "expect", "model_labelled"}
    | {"unsure_answer", "problem", "confidence", "kept_at", "origin", "origin_name", "specialist"}
)
_REQUEST_KEYS = ChatRequest.model_fields.keys() | ChatRequest.ignored | ChatRequest.neutral.keys()


def read_examples(paths: Iterable[Path]) -> list[Example]:
    return read_files(paths).examples


def read_files(
    paths: Iterable[Path],
    options: TableOptions | None = None,
    known: TableJob | Callable[[], TableJob | None] | None = None,
    *,
    widen: bool = True,
) -> ExampleSet:
    """The examples of files of any kind, those of tables last.

    Tables are read as the `known` job's, which `widen` lets their new labels change. If it is
    a function, it is called only where there is a table.
    """
    options = options or TableOptions()
    examples, tables, notes = list[Example](), list[Table](), list[str]()
    for path in paths:
        if _is_json(path):
            lines = _at_most(read_lines(path), path)  # A pipe can be read only once.
            if not lines:
                raise ExampleError(f"{path} holds no requests.")
            if formats.is_chat(lines[0][1], names_columns=bool(options.inputs or options.outputs)):
                examples += [_example_at(path, number, line) for number, line in lines]
                notes += _unread_keys(path, [line for _, line in lines])
                continue
            table = table_of_records(path, partial(iter, lines))
        else:
            table = open_table(path)
        tables.append(replace(table, rows=partial(iter, _at_most(table.rows(), path))))
    if options.instructions:
        examples = [example.instructed(options.instructions) for example in examples]
    if not tables:
        if options.inputs or options.outputs:
            raise ExampleError("--input and --output name columns, and no file is a table.")
        return ExampleSet(examples, None, notes)
    read = read_tables(tables, options, known() if callable(known) else known, widen=widen)
    return ExampleSet(examples + read.examples, read.job, notes + read.notes)


def open_table(path: Path) -> Table:
    """Its rows are not held in memory: each call of `rows` reads the file again."""
    if path.exists() and not path.is_file():
        raise ExampleError(f"Cannot read {path}: a table must be a plain file.")
    if _is_json(path):
        if any(
            formats.is_chat(line, names_columns=True) for _, line in islice(read_lines(path), 1)
        ):
            raise ExampleError(f"{path} is not a table: each row must be one flat object.")
        return table_of_records(path, partial(read_lines, path))
    if path.suffix.lower() in OTHER_SPREADSHEETS:
        raise ExampleError(f"Cannot read {path}: save it as xlsx or CSV.")
    with explained(f"Cannot read {path}", ExampleError):
        is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
        return read_workbook(path) if is_workbook else read_delimited(path)


def _is_json(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".xlsx"):
        return False
    if suffix in JSON_SUFFIXES or not path.is_file():
        return True
    with explained(f"Cannot read {path}", ExampleError), open(path, "rb") as file:
        return _first_byte(file) in (b"{", b"[", b"")


def _first_byte(file: BufferedReader) -> bytes:
    """Of the text, which stays to be read."""
    if file.peek().startswith(BOM_UTF8):
        file.read(len(BOM_UTF8))
    return file.peek().lstrip()[:1]


def _at_most(items: Iterable[T], path: Path) -> list[T]:
    listed = list(islice(items, MAX_EXAMPLES + 1))
    if len(listed) > MAX_EXAMPLES:
        raise ExampleError(f"{path} holds more than {MAX_EXAMPLES:,} lines.")
    return listed


def _example_at(path: Path, number: int, line: Any) -> Example:
    where = f"{path}, line {number}"
    try:
        return parse_example(line, f"{path.name}:{number}", path.name.split(".")[0], where)
    except ExampleError as error:
        raise ExampleError(f"{where}: {error}") from None


def _unread_keys(path: Path, lines: Sequence[Json]) -> list[str]:
    read = _LABELS | _REQUEST_KEYS | formats.KEYS | {"request"}
    unread = {
        f"`{key[:40]}`": None
        for line in lines
        for key, value in line.items()
        if key not in read and not (key == "label" and isinstance(value, bool))
    }
    return [f"{path}: keys that were not read: {', '.join([*unread][:12])}."] if unread else []


def read_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each line's number and JSON value, without the blank lines; or each item of a JSON array."""
    with explained(f"Cannot read {path}", ExampleError), open(path, "rb") as data:
        if _first_byte(data) == b"[":
            yield from _items(data, path)
            return
        file = TextIOWrapper(data, encoding="utf-8", errors="surrogateescape")
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise ExampleError(f"{path}, line {number}: longer than {MAX_LINE // MB} MB.")
            if text := line.removeprefix("\ufeff").strip():  # files get joined, BOMs and all
                yield number, _json(text, f"{path}, line {number}")


def _items(data: BufferedReader, path: Path) -> Iterator[tuple[int, Any]]:
    import ijson

    number = 0
    try:
        for number, item in enumerate(ijson.items(data, "item", use_float=True), 1):
            yield number, item
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).splitlines()[0][:100]
        raise ExampleError(f"{path}: not a JSON array after item {number} ({cause}).") from None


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
    line = formats.in_our_form(line)
    request = _request(line.get("request", {k: v for k, v in line.items() if k in _REQUEST_KEYS}))
    answer, accept, expect = (line.get(key) for key in ("answer", "accept", "expect"))
    *before, last = request["messages"]
    if "request" not in line and answer is None and before and last.get("role") == "assistant":
        request, answer = request | {"messages": before}, last
    tools = request.get("tools") or []
    if not isinstance(expect, dict | None):
        raise ExampleError("`expect` must be an object.")
    return Example(
        id=str(line.get("id", name)),
        family=str(line.get("family") or family),
        request=request,
        answer=None if answer is None or _is_masked(answer) else parse_answer(answer, tools),
        accept=None if accept is None else _accept(accept),
        expect=expect,
        model_labelled=str(line.get("model_labelled") or "") or None,
        specialist=str(line.get("specialist") or "") or None,
        where=where,
    )


def _request(request: Any) -> Json:
    """Checks only what this package reads. A server, or `Example.job`, judges the rest."""
    match request:
        case {"messages": [_, *_] as messages} if all(isinstance(m, dict) for m in messages):
            tools = formats.tools_of(request.get("tools") or [])
        case _:
            raise ExampleError("a request must be an object with a list of `messages`.")
    if not isinstance(tools, list) or not all(map(_names_a_function, tools)):
        raise ExampleError('`tools` must be a list, each like {"function": {"name": ...}}.')
    if not isinstance(request.get("gnus") or {}, dict):
        raise ExampleError("`gnus` must be an object.")
    request = request | {"messages": [_in_api_form(message, tools) for message in messages]}
    return request | {"tools": tools} if tools else without(request, "tools")


def _in_api_form(message: Json, tools: Sequence[Json]) -> Json:
    """With text where the API wants JSON text, and a file may have the object itself."""
    message = formats.message_of(message)
    check_parts(message.get("content"))
    if isinstance(message.get("content"), dict):
        message = message | {"content": compact(message["content"])}
    if not (calls := message.get("tool_calls")):
        return message
    if not isinstance(calls, list) or not all(map(_names_a_function, calls)):
        raise ExampleError(
            '`tool_calls` must be a list, each like {"function": {"name": ..., "arguments": ...}}.'
        )
    calls = [formats.without_padding(call, tools) for call in calls]
    written = [
        call | {"function": {"name": read.name, "arguments": read.arguments}}
        for call, read in zip(calls, calls_of({"tool_calls": calls}), strict=True)
    ]
    return message | {"tool_calls": written}


def _names_a_function(entry: Any) -> bool:
    match entry:
        case {"function": {"name": str()}}:
            return True
    return False


def parse_answer(answer: Any, tools: Sequence[Json] = ()) -> Json:
    """An assistant message. Anything that is not a message is taken for its content."""
    if not isinstance(answer, dict) or not _is_message(answer):
        match answer:
            case [{"type": "text", "text": str()}, *_]:
                check_parts(answer)
        return assistant_message(text_of(answer))
    if answer.get("function_call"):
        raise ExampleError("`function_call` is the old form of a call. Use `tool_calls`.")
    calls = calls_of(_in_api_form(answer, tools))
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


def _is_masked(answer: Any) -> bool:
    return formats.is_masked(answer) and _is_message(answer)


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


def write_examples(path: Path, lines: Iterable[Json]) -> None:
    """To a new file only, since an old one may hold a person's corrections."""
    refuse_to_replace(path)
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
