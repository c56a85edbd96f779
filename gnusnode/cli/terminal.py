"""Text for a terminal: made safe to print, and laid out in columns."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from gnusnode.base.home import is_standard_output

# Control characters but tab and newline, and those that reorder what is shown.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """The text with its control characters escaped."""
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str) -> None:
    """A remark beside the output. It goes through `sys.stderr`, which a progress bar redirects."""
    print(escape_controls(text), file=sys.stderr)


def report_written(path: Path, text: str) -> None:
    """Say what was written, but never into the file itself, as where that is /dev/stdout."""
    is_apart = path.is_file() and not is_standard_output(path)
    print(text, file=sys.stdout if is_apart else sys.stderr)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """A plain table that never wraps or cuts, since names and ids are copied out of it."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{round(seconds, 1):g} s"
