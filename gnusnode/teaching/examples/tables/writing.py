"""Writes a table, a row at a time, in the form that its file's name asks for."""

import csv
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any

from gnusnode.base.constants import MB
from gnusnode.base.home import write_output
from gnusnode.teaching.examples.example import compact
from gnusnode.teaching.examples.tables.columns import decimal_marks
from gnusnode.teaching.examples.tables.table import FORMULA, JSON_SUFFIXES, Cell, Table

Cells = dict[str, Cell]


def write_table(path: Path, names: Sequence[str], rows: Iterable[Cells], like: Table) -> None:
    """Whole or not at all. No cell of it is a formula."""
    suffix = path.suffix.lower()
    lines = chain([[*map(Cell, names)]], ([row.get(n, Cell()) for n in names] for row in rows))
    if suffix == ".xlsx":
        write_output(path, _workbook(lines, like.sheet))
    elif suffix in JSON_SUFFIXES:
        write_output(path, map(str.encode, _records(rows, as_array=suffix == ".json")))
    else:
        usual = "\t" if suffix == ".tsv" else ","
        separator = like.separator if suffix == like.path.suffix.lower() else None
        mark = "\ufeff" * like.is_for_excel  # without which Excel does not take it for UTF-8
        write_output(path, map(str.encode, chain([mark], _delimited(lines, separator or usual))))


def _delimited(lines: Iterable[Sequence[Cell]], separator: str) -> Iterator[str]:
    for cells in lines:
        line = StringIO()
        csv.writer(line, delimiter=separator).writerow(map(_inert, cells))
        yield line.getvalue()


def _inert(cell: Cell) -> str:
    text = cell.value if isinstance(cell.value, str) else cell.text
    return f"'{text}" if FORMULA.match(text) and not decimal_marks([text.rstrip("%")]) else text


def _records(rows: Iterable[Cells], *, as_array: bool) -> Iterator[str]:
    yield "[\n" * as_array
    for index, row in enumerate(rows):
        record = {name: _in_json(cell) for name, cell in row.items()}
        yield "," * bool(as_array and index) + compact(record) + "\n"
    yield "]\n" * as_array


def _in_json(cell: Cell) -> Any:
    is_plain = isinstance(cell.value, str | int | float | list | dict | None)
    return cell.value if is_plain else cell.text


def _workbook(lines: Iterable[Sequence[Cell]], title: str | None) -> Iterator[bytes]:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet(title)

    def written(cell: Cell) -> Any:
        value = cell.text if isinstance(cell.value, list | dict) else cell.value
        if isinstance(value, str):
            made = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(" ", value))
            made.data_type = "s"  # or it would take `=1+1` for a formula
        else:
            made = WriteOnlyCell(sheet, value)
        made.number_format = cell.format
        return made

    for cells in lines:
        sheet.append([*map(written, cells)])
    with tempfile.TemporaryFile() as file:
        book.save(file)
        file.seek(0)
        yield from iter(partial(file.read, MB), b"")
