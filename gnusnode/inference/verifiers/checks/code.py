"""Code is compiled and never run: Python to byte code, and SQL against the prompt's tables.

SQLite runs only the declarations.
"""

import difflib
import re
import sqlite3
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

from gnusnode.inference.verifiers.verifier import CheckResult

_TABLE = re.compile(
    r"CREATE\s+(TEMP\w*\s+)?TABLE\s+(IF NOT EXISTS\s+)?(\"[\w ]+\"|[^\s(]+)\s*\(", re.I
)
_COMMENTS = re.compile(r"--[^\n]*|/\*.*?\*/", re.S)
_DECLARATION = re.compile(r"(CREATE\s+(TEMP\w*\s+)?(TABLE|VIEW)|ALTER\s+TABLE)\b", re.I)


def check_python(code: str, _prompt: str) -> CheckResult:
    try:
        compile(textwrap.dedent(code), "<answer>", "exec", dont_inherit=True)
    except SyntaxError as error:
        kind = error.msg.partition(" (")[0].partition(" on line")[0]
        return CheckResult(False, f"Python, line {error.lineno}: {error.msg}.", f"python {kind}")
    except (ValueError, RecursionError, MemoryError) as error:
        return CheckResult(
            False, f"Python: {str(error) or 'nested too deeply'}.", "python unreadable"
        )
    return CheckResult(True, "Python compiles.")


def check_sql(code: str, prompt: str) -> CheckResult:
    statements = list(_statements(code))
    if not statements:
        return CheckResult(False, "SQL: no statement.", "sql empty")
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.set_authorizer(_ignore_pragmas)
        declared = [_declare(database, table) for table in _tables(prompt)]
        # Unless every table is known, a missing one may only be one that we failed to declare.
        tables_known = bool(declared) and all(declared)
        for statement in statements:
            message = _prepare(database, statement)
            if message and (tables_known or not message.startswith("no such ")):
                return CheckResult(
                    False, f"SQL: {message}.{_hint(database, message)}", _failure_kind(message)
                )
            if _DECLARATION.match(_bare(statement)):
                tables_known &= _declare(database, statement)
    return CheckResult(True, "SQL compiles against the tables." if tables_known else "SQL parses.")


def _prepare(database: sqlite3.Connection, statement: str) -> str | None:
    """SQLite's error, if any. EXPLAIN compiles a statement and lists its program instead."""
    explained = _bare(statement).upper().startswith("EXPLAIN")
    try:
        database.execute(statement if explained else f"EXPLAIN {statement}")
    except (sqlite3.Error, ValueError) as error:
        message = str(error)
        # Placeholders are counted only once it has compiled, and an answer may repeat a table.
        if not message.startswith("Incorrect number of bindings") and not _is_duplicate(message):
            return message
    return None


def _declare(database: sqlite3.Connection, statement: str) -> bool:
    """Make an empty table, so that later statements can name it. Whether that worked."""
    if _bare(statement).upper().startswith("CREATE"):  # ALTER runs queries of SQLite's own
        database.set_authorizer(_deny_queries)
    try:
        database.execute(statement)
    except (sqlite3.Error, ValueError) as error:
        return _is_duplicate(str(error))
    finally:
        database.set_authorizer(_ignore_pragmas)
    return True


def _is_duplicate(message: str) -> bool:
    return message.endswith("already exists")


def _bare(statement: str) -> str:
    return _COMMENTS.sub(" ", statement).strip("; \t\r\n")


def _ignore_pragmas(action: int, *_: str | None) -> int:
    """Some pragmas act while they are being compiled."""
    return sqlite3.SQLITE_IGNORE if action == sqlite3.SQLITE_PRAGMA else sqlite3.SQLITE_OK


def _deny_queries(action: int, *_: str | None) -> int:
    """CREATE TABLE ... AS would run its query."""
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_SELECT else sqlite3.SQLITE_OK


def _tables(prompt: str) -> Iterator[str]:
    """Each CREATE TABLE, up to its closing bracket: a prompt's prose may follow with no `;`."""
    for start in _TABLE.finditer(prompt):
        depth = 1
        for bracket in re.compile(r"'[^'\n]*'|--[^\n]*|[()]").finditer(prompt, start.end()):
            depth += {"(": 1, ")": -1}.get(bracket[0], 0)
            if depth == 0:
                yield prompt[start.start() : bracket.end()]
                break


def _statements(code: str) -> Iterator[str]:
    pending = ""
    for part in code.split(";"):
        pending += part + ";"
        if sqlite3.complete_statement(pending.replace("\0", " ").encode(errors="replace").decode()):
            if _bare(pending):
                yield pending
            pending = ""
    if _bare(pending):
        yield pending


def _hint(database: sqlite3.Connection, message: str) -> str:
    """The names nearest to one that does not exist."""
    kind, _, missing = message.partition(": ")
    if kind not in ("no such table", "no such column"):
        return ""
    names = defaultdict[str, list[str]](list)
    for (table,) in database.execute(
        "SELECT name FROM sqlite_master WHERE type = 'table'"
    ).fetchall():
        if kind == "no such table":
            names[table.lower()].append(table)
            continue
        quoted = table.replace('"', '""')
        for column, *_ in database.execute(f'SELECT * FROM "{quoted}"').description:
            names[column.lower()].append(f"{table}.{column}")
    nearest = difflib.get_close_matches(missing.rpartition(".")[2].lower(), names, n=1)
    return f" The nearest is {' or '.join(names[nearest[0]][:3])}." if nearest else ""


def _failure_kind(message: str) -> str:
    return "sql " + ("syntax" if message.endswith("syntax error") else message.partition(":")[0])
