"""Has a specialist answer every row of a table, in two passes that hold no rows in memory.

The first asks for whatever a journal lacks, and the second writes the table with the answers. The
journal files each under a hash of the specialist's file and the row's input. So a run that was
killed goes on, and an answer never lands on a row that has changed or comes from another version.
"""

import hashlib
import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import trio

from gnusnode.base.constants import Json
from gnusnode.base.errors import GnusError, StorageError, explained
from gnusnode.inference.model.progress import Progress
from gnusnode.teaching.examples.asking import Ask, ChatReply, in_parallel
from gnusnode.teaching.examples.example import Example, ExampleError
from gnusnode.teaching.examples.judge import parsed
from gnusnode.teaching.examples.tables.columns import POINT, WORDS, decimal_marks
from gnusnode.teaching.examples.tables.table import HEAD_ROWS, JSON_SUFFIXES, Cell, Table
from gnusnode.teaching.examples.tables.table_job import TableJob, input_text
from gnusnode.teaching.examples.tables.writing import Cells, write_table

CONFIDENCE = "confidence"


class Journal:
    """The results so far, in SQLite, which undoes a torn write and locks out a second run."""

    def __init__(self, database: sqlite3.Connection, salt: str) -> None:
        self._database, self._salt = database, salt

    def get(self, text: str) -> Json:
        """`fields` and `confidence`, or else `failure`."""
        query = "SELECT result FROM results WHERE key = ?"
        found = self._database.execute(query, [self._key(text)]).fetchone()
        return dict(json.loads(found[0])) if found else {"failure": "It was not asked."}

    def put(self, text: str, result: Json) -> None:
        row = self._key(text), json.dumps(result)
        self._database.execute("REPLACE INTO results VALUES (?, ?)", row)

    def _key(self, text: str) -> bytes:
        return hashlib.sha256(json.dumps([self._salt, text]).encode()).digest()


@contextmanager
def open_journal(path: Path, specialist_hash: str) -> Iterator[Journal]:
    with explained(f"Cannot write {path}"):
        path.touch(0o600)
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                "PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS results (key PRIMARY KEY, result) WITHOUT ROWID"
            )
            yield Journal(database, specialist_hash)
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise StorageError(f"Another `gnusnode apply` is using {path}.") from None
        raise StorageError(f"Cannot use {path}: {error}. Delete it to start again.") from None


def written_columns(job: TableJob, *, calls_tools: bool) -> list[str]:
    fields = ["tool", "answer"] if calls_tools else list(job.outputs) or ["answer"]
    return [*fields, CONFIDENCE]


@dataclass(frozen=True)
class Application:
    """One specialist, put to one table."""

    table: Table
    inputs: dict[str, str]  # from `input_columns`
    name: str
    version: int
    job: TableJob
    calls_tools: bool
    journal: Journal

    def count(self) -> tuple[int, int]:
        """The rows that have an input, and those of them that the journal has answers to."""
        total = answered = 0
        for text in self._texts():
            total, answered = total + 1, answered + self._is_answered(text)
        return total, answered

    async def ask(self, ask: Ask, clients: int, total: int, progress: Progress) -> None:
        done = 0

        async def answer(text: str) -> None:
            nonlocal done
            if not self._is_answered(text):
                try:
                    reply = await ask(self._example(text))
                except ExampleError as error:  # the model in this process cannot take the request
                    reply = ChatReply(refusal=str(error).removeprefix(": "))
                self.journal.put(text, self._result(reply))
            await trio.lowlevel.checkpoint()
            done += 1
            progress(f"Asking {self.name}", done, total)

        progress(f"Asking {self.name}", done, total)
        await in_parallel(answer, self._texts(), clients)

    def write(self, path: Path, report: Callable[[str], None]) -> int:
        """Returns the number of rows that failed, which it reports and leaves unanswered."""
        written = written_columns(self.job, calls_tools=self.calls_tools)
        columns = {name: self.table.find(name) or name for name in written}
        is_json, failures = path.suffix.lower() in JSON_SUFFIXES, 0
        point = "." if is_json or path.suffix.lower() == ".xlsx" else self._decimal_mark()
        replaced = Counter[str]()

        def cell(name: str, value: object) -> Cell:
            words = self.job.outputs.get(name, {}).get(WORDS)
            if isinstance(value, bool) and words and not is_json:
                return Cell(words[value])
            is_local = isinstance(value, float) and point != "."
            return Cell(str(value).replace(".", point) if is_local else value)

        def rows() -> Iterator[Cells]:
            nonlocal failures
            for row in self.table.rows():
                text = input_text(row, self.inputs)
                result = self.journal.get(text) if text else {}
                if "failure" in result:
                    failures += 1
                    report(f"{row.where}: {result['failure']}")
                values = result.get("fields", {}) | {CONFIDENCE: result.get(CONFIDENCE)}
                replaced.update(filter(row.text, columns.values()))
                yield row.cells | {columns[name]: cell(name, values.get(name)) for name in columns}

        names = list(dict.fromkeys([*self.table.columns, *columns.values()]))
        write_table(path, names, rows(), self.table)
        for column, count in replaced.items():
            report(f"Filled cells of `{column}` that are replaced in {path}: {count:,}.")
        return failures

    def _texts(self) -> Iterator[str]:
        return filter(None, (input_text(row, self.inputs) for row in self.table.rows()))

    def _is_answered(self, text: str) -> bool:
        return "failure" not in self.journal.get(text)

    def _example(self, text: str) -> Example:
        """The specialist adds its job. The node neither learns from the row nor keeps it."""
        gnus = {"specialist": self.name, "learn": False}
        return Example("", "", TableJob(None, None).request(text) | {"gnus": gnus})

    def _result(self, reply: ChatReply) -> Json:
        if failure := reply.refusal or reply.outage:
            return {"failure": failure}
        if reply.specialist != f"{self.name} v{self.version}":
            raise GnusError(f"{self.name} was replaced meanwhile. Run the command again.")
        if reply.cut_short:
            return {"failure": "The answer was cut short, by the context or by api.max_tokens."}
        fields = {"tool": reply.tool, "answer": reply.text}
        if self.job.outputs and not self.calls_tools:
            fields = parsed(reply.text)
        if not isinstance(fields, dict):
            return {"failure": "The answer is not a JSON object."}
        confidence = None if reply.confidence is None else round(reply.confidence, 3)
        return {"fields": fields, CONFIDENCE: confidence}

    def _decimal_mark(self) -> str:
        """That of most of the table's numbers, or else of the taught table's."""
        if self.table.separator is None:
            return "."
        head = islice(self.table.rows(), HEAD_ROWS)
        possible = (decimal_marks([cell.text]) for row in head for cell in row.cells.values())
        seen = [marks[0] for marks in possible if len(marks) == 1]
        if not seen and self.table.separator != ",":
            seen = [field[POINT] for field in self.job.outputs.values() if POINT in field]
        return "," if seen.count(",") > seen.count(".") else "."
