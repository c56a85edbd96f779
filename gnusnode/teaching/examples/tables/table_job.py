"""The job that a table shows: a row's inputs are a request, and its outputs a JSON answer.

The request's schema holds all that was worked out, so a specialist that carries the schema reads
later tables as it read the first.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from gnusnode.base.constants import Json
from gnusnode.base.numerals import number
from gnusnode.teaching.examples.example import (
    Example,
    ExampleError,
    assistant_message,
    compact,
    text_of,
)
from gnusnode.teaching.examples.tables import columns
from gnusnode.teaching.examples.tables.table import Cell, Table, TableRow

INPUTS = "x-inputs"  # in the schema: the names of the input columns
INSTRUCTIONS = (
    "Fill in these fields for the user's text, as JSON. "
    "Leave a field empty if the text does not give it."
)
SAMPLE_ROWS = 1000  # by which the input column is told
SHOWN_LABELS = 8

KINDS = {"number": "a number", "boolean": "a yes or no", "text": "text", "choice": "a choice"}
_TOTAL = re.compile(r"((grand )?totale?s?|sum|summe|gesamt|итого|合计|合計):?", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!)")


@dataclass(frozen=True)
class TableOptions:
    """What `--input`, `--output` and `--instructions` say."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    instructions: str | None = None


@dataclass(frozen=True)
class TableJob:
    """The system prompt and the schema of a job. Any specialist's will do."""

    system: str | None
    schema: Json | None

    @classmethod
    def of(cls, example: Example) -> "TableJob":
        first = example.request["messages"][0]
        system = text_of(first.get("content")) if first.get("role") == "system" else None
        return cls(system, example.schema)

    @property
    def inputs(self) -> list[str]:
        """Empty for a job that was not taught from a table."""
        return list((self.schema or {}).get(INPUTS, ()))

    @property
    def outputs(self) -> dict[str, Json]:
        fields = (self.schema or {}).get("properties", {})
        return {name: field if isinstance(field, dict) else {} for name, field in fields.items()}

    def request(self, text: str) -> Json:
        system = [{"role": "system", "content": self.system}] if self.system else []
        request: Json = {"messages": [*system, {"role": "user", "content": text}], "temperature": 0}
        if self.schema is not None:
            form = {"name": "answer", "schema": self.schema}
            request["response_format"] = {"type": "json_schema", "json_schema": form}
        return request

    def has(self, example: Example) -> bool:
        """Whether this is a table's job, and that an example of it."""
        return bool(self.inputs) and (example.schema or {}).get(INPUTS) == self.inputs

    def restated(self, example: Example) -> Example:
        """An earlier example of this table, under the job as it has been widened since."""
        if not self.has(example):
            return example
        request = self.request(example.question)
        request["messages"][-1:] = [m for m in example.request["messages"] if m["role"] != "system"]
        return replace(example, request=request)

    def changed(self, outputs: dict[str, Json], instructions: str | None) -> "TableJob":
        """The prompt of a table's job ends with a list of its outputs, which changes with them."""
        system = instructions or self.system
        if self.inputs:
            kept = (self.system or INSTRUCTIONS).removesuffix(_listed(self.outputs))
            system = (instructions or kept) + _listed(outputs)
        schema = {"required": list(outputs)} | (self.schema or {}) | {"properties": outputs}
        return TableJob(system, schema)


@dataclass(frozen=True)
class ExampleSet:
    """What some files hold."""

    examples: list[Example]
    job: TableJob | None  # if there was a table among them
    notes: list[str]  # what was worked out or left out. Escape them for a terminal


def input_columns(table: Table, options: TableOptions, job: TableJob | None) -> dict[str, str]:
    """Each input's name in the job, and in this table."""
    taught = job.inputs if job else []
    if options.inputs:
        given = [table.column(name) for name in options.inputs]
        if taught and len(taught) != len(given):
            raise ExampleError(f"Give --input once for each of the job's: {', '.join(taught)}.")
        by_name = {name: table.find(name) or "" for name in taught}
        is_reordered = set(by_name.values()) == set(given)
        return by_name if is_reordered else dict(zip(taught or given, given, strict=True))
    if lacking := [name for name in taught if table.find(name) is None]:
        raise ExampleError(
            f"{table.path} has no column `{lacking[0]}`, which the job reads. {table.listing} "
            "If one of them stands for it, name that with --input."
        )
    if taught:
        return {name: table.column(name) for name in taught}
    outputs = {table.find(name) for name in (*options.outputs, *(job.outputs if job else ()))}
    rows = list(islice(table.rows(), SAMPLE_ROWS))
    if not rows:
        raise ExampleError(f"{table.path} has no rows below its header.")
    others = {name: [r.text(name) for r in rows] for name in table.columns if name not in outputs}
    found = columns.input_column(others)
    if found is None:
        raise ExampleError(
            f"Cannot tell which column of {table.path} is the input. {table.listing} "
            "Name it with --input COLUMN, once for each."
        )
    return {found: found}


def input_text(row: TableRow, inputs: dict[str, str]) -> str:
    """The user's message: the cell, or of several a line for each that is filled."""
    texts = {name: row.text(column) for name, column in inputs.items()}
    if len(texts) == 1:
        return "".join(texts.values())
    return "\n".join(f"{name}: {text}" for name, text in texts.items() if text)


def read_tables(
    tables: Sequence[Table], options: TableOptions, known: TableJob | None, *, widen: bool
) -> ExampleSet:
    """The first table names the columns of a new job, and all of them show its types."""
    if known and not known.outputs:
        raise ExampleError(
            f"{tables[0].path} is a table, and this job's answers have no fields for its columns. "
            "Give examples as chat requests."
        )
    notes = [note for table in tables for note in table.notes]
    inputs = input_columns(tables[0], options, known)
    blank = {"type": "object", "additionalProperties": False, INPUTS: [*inputs]}
    base = known or TableJob(None, blank)
    parts = [_Part.read(table, options, base, notes) for table in tables]
    texts = [text for part in parts for text in part.texts]
    names = list(base.outputs) if known else _output_names(parts[0], options, notes)
    if options.outputs and {*map(tables[0].column, options.outputs)} != {
        *map(tables[0].find, names)
    }:
        raise ExampleError(f"The job's outputs are {', '.join(names)}. Teach it anew for others.")
    outputs, answers = {}, [dict[str, Any]() for _ in texts]
    for name in names:
        outputs[name], values = _read_output(name, base.outputs.get(name), parts, notes, widen)
        for answer, value in zip(answers, values, strict=True):
            answer[name] = value
    may_change = widen or not known or options.instructions
    job = base.changed(outputs, options.instructions) if may_change else base
    lines = [(part.table.path, row) for part in parts for row in part.rows]
    examples = [
        Example(
            f"{path.name}:{row.number}",
            path.name.split(".")[0],
            job.request(text),
            where=row.where,
            **_label(answer, job),
        )
        for (path, row), text, answer in zip(lines, texts, answers, strict=True)
    ]
    found = [f"Input: {', '.join(inputs.values())}."]
    found += _describe(job, answers) if job != known else ()
    return ExampleSet(examples, job, [*found, *notes])


@dataclass(frozen=True)
class _Part:
    """One table's usable rows, and the input of each."""

    table: Table
    inputs: dict[str, str]
    rows: list[TableRow]
    texts: list[str]

    @classmethod
    def read(cls, table: Table, options: TableOptions, job: TableJob, notes: list[str]) -> "_Part":
        inputs = input_columns(table, options, job)
        rows, left_out = list[TableRow](), list[TableRow]()
        outputs = [*map(table.column, job.outputs or options.outputs or table.columns)]
        for row in table.rows():
            cells = map(row.text, (*inputs.values(), *outputs))
            is_usable = input_text(row, inputs) and not any(map(_SPREADSHEET_ERROR.match, cells))
            (rows if is_usable else left_out).append(row)
        if rows and _is_total(rows[-1], table):
            notes.append(f"Left out as a row of totals: {rows.pop().where}.")
        if not rows:
            raise ExampleError(f"{table.path} has no row with an input.")
        if left_out:
            notes.append(
                f"Rows left out for an empty input, or an error such as #N/A: {len(left_out)}. "
                f"The first is {left_out[0].where}."
            )
        return cls(table, inputs, rows, [input_text(row, inputs) for row in rows])

    def cells(self, name: str) -> list[str]:
        column = self.table.column(name)
        return [row.text(column) for row in self.rows]

    def decimal_mark(self, name: str) -> str | None:
        """None if the column is not of numbers."""
        column, cells = self.table.column(name), self.cells(name)
        marks = columns.decimal_marks(cells)
        if len(marks) < 2:
            return marks[0] if marks else None
        for row, cell in zip(self.rows, cells, strict=True):
            # Only where the comma is the decimal mark do spreadsheets separate with another.
            is_typed = not isinstance(row.cells.get(column, Cell()).value, str)
            is_plain = is_typed or ("," not in cell and self.table.separator == ",")
            if number(cell, ".") != number(cell, ",") and not is_plain:
                raise ExampleError(
                    f"{row.where}: is {cell} in `{name}` {number(cell, '.')} or "
                    f"{number(cell, ',')}? Save the table as xlsx, or write the column "
                    "with no mark between thousands and not with three decimals."
                )
        return "."


def _is_total(row: TableRow, table: Table) -> bool:
    label, *others = filter(None, map(row.text, table.columns))
    return bool(_TOTAL.fullmatch(label) and columns.decimal_marks(others))


def _output_names(part: _Part, options: TableOptions, notes: list[str]) -> list[str]:
    others = [name for name in part.table.columns if name not in part.inputs.values()]
    if options.outputs:
        names = list(dict.fromkeys(map(part.table.column, options.outputs)))
        if both := [name for name in names if name not in others]:
            raise ExampleError(f"The column `{both[0]}` cannot be both an input and an output.")
        return names
    reasons = {name: columns.why_unlearnable(name, part.cells(name), part.texts) for name in others}
    left_out = [
        f"Left out: {name}, since {reason}. --output takes it all the same."
        for name, reason in reasons.items()
        if reason
    ]
    if len(left_out) == len(others):
        raise ExampleError(
            " ".join([f"{part.table.path} has no column to learn.", part.table.listing, *left_out])
        )
    notes += left_out
    return [name for name in others if not reasons[name]]


def _read_output(
    name: str, field: Json | None, parts: Sequence[_Part], notes: list[str], widen: bool
) -> tuple[Json, list[Any]]:
    """The column's schema, and its value in each row."""
    cells = [cell for part in parts for cell in part.cells(name)]
    rows = [row for part in parts for row in part.rows]
    is_new = field is None
    if field is None:
        texts = [text for part in parts for text in part.texts]
        is_numeric = all(columns.decimal_marks(part.cells(name)) for part in parts)
        field = columns.type_of(cells, texts, is_numeric=is_numeric)
    kind = columns.kind_of(field)
    if kind == "number":
        if is_new and parts[0].decimal_mark(name) == ",":
            field = field | {columns.POINT: ","}
        values = [
            value
            for part in parts
            for value in columns.values_of(field, part.cells(name), part.decimal_mark(name))
        ]
    else:
        values = columns.values_of(field, cells)
    for row, cell, value in zip(rows, cells, values, strict=True):
        if kind in ("number", "boolean") and isinstance(value, str):
            raise ExampleError(f"{row.where}: `{name}` is {KINDS[kind]}, and not {cell[:60]!r}.")
    if kind == "choice":
        merged = {cell: value for cell, value in zip(cells, values, strict=True) if cell != value}
        if merged:
            shown = [f"{cell!r} as {value!r}" for cell, value in merged.items()][:SHOWN_LABELS]
            notes.append(f"In {name}, read {', '.join(shown)}.")
    if is_new and kind in ("choice", "text"):
        odd = [at for at, cell in enumerate(cells) if not columns.decimal_marks([cell])]
        if 0 < len(odd) <= 0.2 * sum(map(bool, cells)):
            where, cell = rows[odd[0]].where, cells[odd[0]][:60]
            notes.append(f"{name} is not taken for a number, since {where} has {cell!r}.")
    return columns.widened(field, values) if widen or is_new else field, values


def _label(answer: Json, job: TableJob) -> Json:
    """An example's `answer`, or its `expect`: a blank that the job cannot give is no label."""
    empty = {name for name, value in answer.items() if value in ("", None)}
    unknown = {name for name in empty if not columns.may_be_empty(job.outputs[name])}
    if not unknown:
        return {"answer": assistant_message(compact(answer))}
    known = {name: value for name, value in answer.items() if name not in unknown}
    return {} if len(empty) == len(answer) else {"expect": known}


def _listed(outputs: dict[str, Json]) -> str:
    labels = {name: [*filter(None, field.get("enum", ()))] for name, field in outputs.items()}
    return "".join(f"\n- {name}: {', '.join(labels[name])}".removesuffix(": ") for name in outputs)


def _describe(job: TableJob, answers: Sequence[Json]) -> Iterator[str]:
    for name, field in job.outputs.items():
        kind = KINDS[columns.kind_of(field)]
        if labels := [str(label)[:40] for label in field.get("enum", ()) if label]:
            more = ", ..." * (len(labels) > SHOWN_LABELS)
            kind += f" of {len(labels)} labels ({', '.join(labels[:SHOWN_LABELS])}{more})"
        empty = sum(answer[name] in ("", None) for answer in answers)
        may_be_empty = f", which may be empty, as in {empty} of {len(answers)} rows" * bool(empty)
        yield f"Output: {name}, {kind}{may_be_empty}."
