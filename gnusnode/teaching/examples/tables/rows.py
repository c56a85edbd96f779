"""Examples of a table's job that may come from anywhere, read as that table's rows would be."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest
from gnusnode.teaching.examples.example import Example, assistant_message, compact
from gnusnode.teaching.examples.judge import normalised, parsed
from gnusnode.teaching.examples.tables import columns
from gnusnode.teaching.examples.tables.table_job import KINDS, TableJob
from gnusnode.teaching.specialists.wording import is_typo

RARE = 2  # examples of a label, at most, for it to be taken for a slip


def as_rows(job: TableJob, examples: Sequence[Example]) -> tuple[TableJob, list[Example]]:
    """The job with their new labels, and the examples under it. Raises `BadRequest`."""
    outputs, rows = job.outputs, list(examples)
    for at, example in enumerate(examples):
        if job.has(example):
            answer = read_answer(outputs, example.content)
            outputs = {name: columns.widened(outputs[name], [answer[name]]) for name in outputs}
            rows[at] = replace(example, answer=assistant_message(compact(answer)))
    if outputs != job.outputs:
        job = job.changed(outputs, None)
    return job, [row if row.schema == job.schema else job.restated(row) for row in rows]


def read_answer(outputs: dict[str, Json], content: str) -> Json:
    """In the job's spelling. Raises `BadRequest` if no row could have it."""
    given, names = parsed(content), {normalised(name): name for name in outputs}
    fields = f"Give a JSON object with all of {', '.join(outputs)}."
    if not isinstance(given, dict):
        raise BadRequest(f"The answer has no fields. {fields}")
    given = {
        key if key in outputs else names.get(normalised(key), key): given[key] for key in given
    }
    if unknown := given.keys() - outputs.keys():
        raise BadRequest(f"The job has no field {min(unknown)[:60]!r}. {fields}")
    if lacking := outputs.keys() - given.keys():
        raise BadRequest(f"The answer lacks `{min(lacking)}`. {fields}")
    return {name: _read_value(name, field, given[name]) for name, field in outputs.items()}


def _read_value(name: str, field: Json, given: Any) -> Any:
    if given in field.get("enum", ()):
        return given
    if isinstance(given, str):
        cell, points = given.strip(), columns.decimal_marks([given.strip()]) or ["."]
    else:
        cell, points = "" if given is None else compact(given), ["."]
    value, *others = {columns.values_of(field, [cell], point)[0] for point in points}
    if others:
        raise BadRequest(f"Is {cell} in `{name}` {value} or {others[0]}? Give a JSON number.")
    kind = columns.kind_of(field)
    is_textual = kind in ("choice", "text")
    if is_textual != isinstance(value, str) or (is_textual and type(given) in (list, dict, bool)):
        raise BadRequest(f"`{name}` is {KINDS[kind]}, and not {cell[:60]!r}.")
    return value


def mistyped(
    job: TableJob, examples: Sequence[Example], known: TableJob | None = None
) -> Iterator[tuple[int, str]]:
    """The index of each that has a rare label one slip from a usual or `known` one, and why."""
    answers = [parsed(each.content) if job.has(each) else None for each in examples]
    for name, field in job.outputs.items():
        if "enum" not in field:
            continue
        labels = [str(each.get(name, "")) if isinstance(each, dict) else "" for each in answers]
        counts = Counter(labels)
        usual = {label for label, count in counts.items() if count > RARE}
        usual.update(known.outputs[name]["enum"] if known else ())
        for at, label in enumerate(labels):
            if label not in usual and (meant := _meant(label, usual)):
                cause = f"Is {label!r} in `{name}` a slip for {meant!r}?"
                yield at, f"{cause} Mend it, or give {RARE + 1} examples of it."


def _meant(label: str, usual: Collection[str]) -> str | None:
    for other in sorted(usual):
        one, two = ("".join(filter(str.isalnum, text.casefold())) for text in (label, other))
        if one != two and is_typo(one, two, lambda word: False):
            return other
    return None
