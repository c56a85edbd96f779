"""A table as a spreadsheet saves it, or as flat JSON records. Its rows are read one at a time."""

import codecs
import csv
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from gnusnode.base.constants import MB
from gnusnode.teaching.examples.example import ExampleError, compact

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers", ".parquet")
HEAD_ROWS = 50  # in which the separator and the header are looked for
# A spreadsheet runs a CSV cell that starts so, unless an apostrophe comes first.
FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")  # noqa: RUF001

_MERGE = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d+):[A-Z]+(\d+)"')
_UNCALCULATED = re.compile(  # a formula with no value, not even an empty text
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f\b[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
_MAX_CELL_XML = 50_000  # bytes
_MAX_MERGED = 100_000  # rows
_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a separator that no text has
# What spreadsheets save in, on Windows and on old Macs.
_ENCODINGS = [f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949, 950)]
_ENCODINGS += ["gb18030", "mac-roman"]


class Cell(NamedTuple):
    value: Any = None  # as the file has it
    format: str = "General"  # how a workbook shows it

    @property
    def text(self) -> str:
        """What the user sees, with dates in ISO's form and numbers unrounded."""
        match self.value:
            case None:
                return ""
            case str(text):
                escaped = text.startswith("'") and FORMULA.match(text, 1)
                plain = text[1:] if escaped else text
                return unicodedata.normalize("NFC", plain).replace("\xa0", " ").strip()
            case bool() | list() | dict():
                return compact(self.value)
            case int() | float() if self.format.endswith("%"):
                return f"{self.value * 100:.15g}%"
            case int() if not self.format.strip("0"):  # as in a postcode
                return str(self.value).zfill(len(self.format))
            case float():
                return f"{self.value:.15g}"
            case datetime() if self.value.time() == time():
                return self.value.date().isoformat()
            case datetime() | time():
                return re.sub(r"(:\d\d):00$", r"\1", str(self.value))
        return str(self.value)


@dataclass(frozen=True)
class TableRow:
    number: int  # of its line, or its place in a JSON array
    where: str  # "FILE, line N", for messages
    cells: dict[str, Cell]

    def text(self, column: str) -> str:
        return self.cells.get(column, Cell()).text


@dataclass(frozen=True)
class Table:
    path: Path
    columns: tuple[str, ...]
    rows: Callable[[], Iterator[TableRow]]  # without the empty ones
    separator: str | None = None  # if it is a text file
    notes: tuple[str, ...] = ()  # what had to be guessed
    is_for_excel: bool = False  # it is a workbook, or is not in plain UTF-8
    sheet: str | None = None  # its name, if it is a workbook's

    def find(self, name: str) -> str | None:
        """The column of this name, whatever its case and spacing."""
        alike = (column for column in self.columns if _key(column) == _key(name))
        return name if name in self.columns else next(alike, None)

    def column(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            raise ExampleError(f"{self.path} has no column `{name}`. {self.listing}")
        return found

    @property
    def listing(self) -> str:
        return f"Its columns are {', '.join(f'`{name[:60]}`' for name in self.columns[:50])}."


_Line = tuple[int, Sequence[Cell]]


def _key(name: str) -> str:
    return " ".join(name.casefold().split())


def table_of_records(path: Path, records: Callable[[], Iterable[tuple[int, Any]]]) -> Table:
    def rows() -> Iterator[TableRow]:
        for number, record in records():
            where = f"{path}, line {number}"
            if not isinstance(record, dict):
                raise ExampleError(f"{where}: each row must be one object, as the first is.")
            yield TableRow(number, where, {key: Cell(value) for key, value in record.items()})

    return Table(path, tuple({key: None for row in rows() for key in row.cells}), rows)


def read_workbook(path: Path) -> Table:
    """Its first sheet that looks like a table, starting with the one that was open.

    A formula gives its last value.
    """
    with _workbook(path) as book:
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheets = sorted(shown, key=lambda sheet: sheet is not book.active)
        sheet = next(filter(_has_columns, sheets), sheets[0])
        title, merged = sheet.title, _merged_downwards(sheet)
        uncalculated = list(islice(_in_xml(sheet, _UNCALCULATED), 1))

    def lines() -> Iterator[_Line]:
        above: list[Cell] = []
        with _workbook(path) as book:
            for number, cells in enumerate(_cells(book[title]), 1):
                for at in merged.get(number, ()):
                    cells += [Cell()] * (at + 1 - len(cells))
                    cells[at] = above[at] if at < len(above) else Cell()
                above = cells
                yield number, cells

    notes = [f"{path} has several sheets. Only `{title}` was read."] if len(shown) > 1 else []
    if uncalculated:
        notes.append(
            f"Warning: formulas with no saved value, as in {uncalculated[0][1].decode()}, count as "
            f"empty cells. To give them values, open {path} in a spreadsheet and save it."
        )
    table = _below_header(path, list(islice(lines(), HEAD_ROWS)), lines, None, notes)
    return replace(table, sheet=title)


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and such that it drops
    try:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            yield book
    except Exception as error:  # it raises whatever zipfile, zlib and its XML parser do
        raise ExampleError(f"Cannot read {path} as a workbook: {error}.") from None


def _cells(sheet: Any) -> Iterator[list[Cell]]:
    sheet.reset_dimensions()  # some programs write wrong ones
    for cells in sheet.iter_rows():
        yield [Cell(cell.value, cell.number_format or "General") for cell in cells]


def _has_columns(sheet: Any) -> bool:
    return sum(len(_filled(cells)) > 1 for cells in islice(_cells(sheet), HEAD_ROWS)) > 1


def _merged_downwards(sheet: Any) -> dict[int, set[int]]:
    """For each row, the cells that are one with the cell above. Streaming, openpyxl omits this."""
    from openpyxl.utils import column_index_from_string

    merged = defaultdict[int, set[int]](set)
    for found in _in_xml(sheet, _MERGE):
        column, first, last = found.groups()
        for number in range(int(first) + 1, min(int(last), int(first) + _MAX_MERGED) + 1):
            merged[number].add(column_index_from_string(column.decode()) - 1)
    return merged


def _in_xml(sheet: Any, pattern: re.Pattern[bytes]) -> Iterator[re.Match[bytes]]:
    """A match may come twice."""
    tail = b""
    with sheet._get_source() as xml:
        for data in iter(partial(xml.read, MB), b""):
            yield from pattern.finditer(tail + data)
            tail = data[-_MAX_CELL_XML:]


def read_delimited(path: Path) -> Table:
    encoding = _encoding(path)

    def lines(separator: str, *, strict: bool = True) -> Iterator[_Line]:
        with open(path, encoding=encoding, newline="") as file:
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)
            number = 1
            try:
                for cells in reader:
                    is_fence = len(cells) == 1 and cells[0].startswith("```")  # from a chat
                    yield number, [] if is_fence else [*map(Cell, cells)]
                    number = reader.line_num + 1
            except csv.Error as error:
                raise ExampleError(f"{path}, line {number}: check its quotes ({error}).") from None
            except UnicodeError:
                raise ExampleError(f"{path} is not in one encoding. Save it as UTF-8.") from None

    def evenness(separator: str) -> tuple[float, int]:
        """The share of the first lines that it cuts into one number of cells, and that number."""
        head = islice(lines(separator, strict=False), HEAD_ROWS)
        widths = Counter(len(cells) for _, cells in head if _filled(cells))
        shares = [(count / widths.total(), width) for width, count in widths.items() if width > 1]
        return max(shares, default=(0, 0))

    separator = max(_SEPARATORS, key=evenness)
    start = [*islice(lines(_ONE_COLUMN, strict=False), 2), (0, ()), (0, ())]
    first, second = ("".join(cell.text for cell in cells) for _, cells in start[:2])
    # A lone column's name looks like a title, and the commas of its sentences like separators.
    if separator not in first and (f"{separator} " in second or evenness(separator)[0] <= 0.5):
        separator = _ONE_COLUMN
    notes = []
    if not encoding.startswith("utf"):
        notes.append(f"{path} was read as {encoding}. If its letters look wrong, save it as UTF-8.")
    head = list(islice(lines(separator), HEAD_ROWS))
    table = _below_header(path, head, partial(lines, separator), separator, notes)
    with open(path, "rb") as file:
        is_plain = encoding == "utf-8-sig" and file.read(3) != codecs.BOM_UTF8
    return replace(table, separator=separator.replace(_ONE_COLUMN, ","), is_for_excel=not is_plain)


def _encoding(path: Path) -> str:
    """That of the first megabyte whose letters are mostly not UTF-8."""
    import chardet

    with open(path, "rb") as file:
        for data in iter(lambda: file.read(MB) + file.readline(MB), b""):
            if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                return "utf-16"
            text = data.decode(errors="replace")
            if 2 * text.count("\N{REPLACEMENT CHARACTER}") > len(re.findall(r"[^\0-\x7f]", text)):
                found = chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)
                return found["encoding"] or "utf-8"
    return "utf-8-sig"


def _below_header(
    path: Path,
    head: Sequence[_Line],
    lines: Callable[[], Iterator[_Line]],
    separator: str | None,
    notes: list[str],
) -> Table:
    if not any(_filled(cells) for _, cells in head):
        raise ExampleError(f"{path} holds no rows.")
    start = _header_index([cells for _, cells in head])
    header_number, header = head[start]
    if any(_filled(cells) for _, cells in head[:start]):
        notes.append(f"{path}: the header is line {header_number}. What is above it was left out.")
    titles = [" ".join(cell.text.split()) for cell in header]
    if repeated := [title for title, count in Counter(titles).items() if title and count > 1]:
        raise ExampleError(
            f"{path}, line {header_number}: two columns are named `{repeated[0][:60]}`. "
            "The header must give each a name of its own."
        )
    used = {at for _, cells in islice(lines(), start, None) for at in _filled(cells)}
    names = {at: "".join(titles[at : at + 1]) or f"column {at + 1}" for at in sorted(used)}

    def rows() -> Iterator[TableRow]:
        for number, cells in islice(lines(), start + 1, None):
            where, filled = f"{path}, line {number}", _filled(cells)
            if not filled or cells == header:  # files get joined, headers and all
                continue
            if separator and filled[-1] >= len(header):
                raise ExampleError(
                    f"{where} has more cells than the header. "
                    f"Put double quotes around a text that holds {separator!r}."
                )
            yield TableRow(
                number, where, {names[at]: c for at, c in enumerate(cells) if at in names}
            )

    return Table(path, tuple(names.values()), rows, separator, tuple(notes), is_for_excel=True)


def _header_index(head: Sequence[Sequence[Cell]]) -> int:
    """Titles and details of the export are narrower than the table, or have a colon."""
    counts = [len(_filled(cells)) for cells in head]
    for at, cells in enumerate(head):
        if counts[at] and cells[0].text.endswith(":") and counts[at + 1 : at + 6].count(0):
            counts[at] = 1
    widest, *others = sorted(counts, reverse=True)
    width = max([min(widest, 2), *others])  # One row may have a remark beside it.
    full = next(at for at, count in enumerate(counts) if count >= width)
    # The header may leave a column unnamed, and so come before the first full row.
    block = max((at + 1 for at in range(full) if not counts[at]), default=0)
    return next((at for at in range(block, full) if counts[at] > max(1, width / 2)), full)


def _filled(cells: Sequence[Cell]) -> list[int]:
    return [at for at, cell in enumerate(cells) if cell.text]
