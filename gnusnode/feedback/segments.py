"""A bounded log of JSON lines, in numbered files. Each line is written once, and never moved."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gnusnode.constants import Json
from gnusnode.errors import StorageError
from gnusnode.examples.files import append_lines
from gnusnode.home import make_folder, replace_file

FORMAT = 1
SEGMENTS = 8  # in a full log, so that dropping the oldest loses little
_HEADER = json.dumps({"format": FORMAT}).encode() + b"\n"


@dataclass(frozen=True)
class SegmentedLog:
    """The files NAME-NUMBER.jsonl in a folder. Its methods block, and raise `OSError`."""

    folder: Path
    name: str

    def append(self, lines: Sequence[bytes], budget: int) -> None:
        """Each line must fit in a segment. The oldest segments go, to keep `budget` bytes."""
        make_folder(self.folder)
        segments = self._segments()
        number = max(segments, default=0)
        room = budget // SEGMENTS - segments[number].stat().st_size if segments else 0
        if segments:
            _check_format(segments[number])
        batches: dict[int, list[bytes]] = {}
        for line in lines:
            if len(line) >= room:
                number, room = number + 1, budget // SEGMENTS - len(_HEADER)
            batches.setdefault(number, []).append(line)
            room -= len(line) + 1
        for number, batch in batches.items():
            path = segments.get(number) or self.folder / f"{self.name}-{number:08}.jsonl"
            if number not in segments:
                replace_file(path, _HEADER)
            append_lines(path, batch)
        self._trim(budget)

    def _trim(self, budget: int) -> None:
        for path in reversed(self._segments().values()):
            if (budget := budget - path.stat().st_size) < 0:
                _check_format(path)
                path.unlink()

    def read(self) -> Iterator[Json]:
        """Oldest first, without any line that a power cut tore."""
        for path in self._segments().values():
            _check_format(path)
            for text in path.read_bytes().splitlines()[1:]:
                if line := _object(text):
                    yield line

    def _segments(self) -> dict[int, Path]:
        paths = sorted(self.folder.glob(f"{self.name}-{'[0-9]' * 8}.jsonl"))
        return {int(path.stem.rpartition("-")[2]): path for path in paths}


def longest_line(budget: int) -> int:
    return budget // SEGMENTS - len(_HEADER) - 1


def _check_format(path: Path) -> None:
    with open(path, "rb") as file:
        version = _object(file.readline(1024)).get("format")
    if isinstance(version, int) and version > FORMAT:
        raise StorageError(
            f"{path} has format {version}, from a newer gnusnode; this one reads up to {FORMAT}."
        )


def _object(text: bytes) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
