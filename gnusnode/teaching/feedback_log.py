"""The logs that feedback is kept in, and the reading of them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, starmap
from pathlib import Path
from typing import BinaryIO

from pydantic_core import from_json

from gnusnode.base.constants import Json
from gnusnode.base.home import make_folder, refuse_newer, replace_file
from gnusnode.teaching.examples.example import ExampleError
from gnusnode.teaching.examples.files import append_lines, parse_example
from gnusnode.teaching.examples.judge import request_key

FORMAT = 1
SEGMENTS = 8  # in a full log, so that dropping the oldest loses little
_HEADER = json.dumps({"format": FORMAT}).encode() + b"\n"


@dataclass(frozen=True)
class SegmentedLog:
    """A bounded log in the files NAME-NUMBER.jsonl. Each line is written once, and never moved.

    Its methods block, and raise `OSError`.
    """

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
        self.trim(budget)

    def trim(self, budget: int) -> None:
        for path in reversed(self._segments().values()):
            if (budget := budget - path.stat().st_size) < 0:
                _check_format(path)
                path.unlink()

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._segments().values())

    def opened(self) -> Iterator[BinaryIO]:
        """Each segment, oldest first, past its header. It stays readable if it is then dropped."""
        for path in self._segments().values():
            _check_format(path)
            file = path.open("rb")
            file.readline()
            yield file

    def _segments(self) -> dict[int, Path]:
        paths = sorted(self.folder.glob(f"{self.name}-{'[0-9]' * 8}.jsonl"))
        return {int(path.stem.rpartition("-")[2]): path for path in paths}


class KeptLines:
    """For each request its last correction, or else its last unsure answer; corrections first.

    "Last" is by the order of the log, since a clock may go back. Only the lines' places are held in
    memory. Reading gives JSON Lines, which begin with a note on each segment's unreadable lines.
    """

    def __init__(self, corrections: Iterable[BinaryIO], unsure: Iterable[BinaryIO]) -> None:
        self._files, self._notes = ExitStack(), list[bytes]()
        corrected, guessed = self._index(corrections), self._index(unsure)
        places = [*corrected.values(), *(at for key, at in guessed.items() if key not in corrected)]
        self.corrections, self.unsure = len(corrected), len(places) - len(corrected)
        self._lines = chain(self._notes, starmap(_line_at, places))
        self._buffer = bytearray()

    def read(self, size: int) -> bytes:
        """Fewer bytes only at the end."""
        while len(self._buffer) < size and (line := next(self._lines, None)):
            self._buffer += line
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def close(self) -> None:
        self._files.close()

    def _index(self, segments: Iterable[BinaryIO]) -> dict[bytes, tuple[BinaryIO, int]]:
        places: dict[bytes, tuple[BinaryIO, int]] = {}
        for file in map(self._files.enter_context, segments):
            unreadable = []
            for number, text in enumerate(file, 2):
                try:
                    example = parse_example(_object(text))
                except ExampleError:  # as where a power cut tore it
                    unreadable.append(number)
                    continue
                request = bytes.fromhex(request_key(example))[:16]
                key = request + (example.specialist or "").encode()
                for earlier in request, key:  # The first is from before it had a specialist.
                    places.pop(earlier, None)
                places[key] = file, file.tell() - len(text)
            if unreadable:
                first = f"{file.name}, line {unreadable[0]}"
                note = {"unreadable": len(unreadable), "first": first}
                self._notes.append(json.dumps(note).encode() + b"\n")
        return places


@dataclass
class KeptReader:
    """Reads what `KeptLines` gave, here or on a peer, and counts what it finds."""

    corrections: int = 0
    unsure: int = 0
    unreadable: int = 0
    first_unreadable: str = ""

    def lines(self, texts: Iterable[bytes], source: str) -> Iterator[Json]:
        for number, text in enumerate(texts, 1):
            line = _object(text)
            try:
                parse_example(line)
            except ExampleError:
                match line:
                    case {"unreadable": int(count), "first": str(where)}:
                        self._lost(count, where[:200], source)
                    case _:
                        self._lost(1, f"line {number} of what it gave", source)
                continue
            self.corrections += "answer" in line
            self.unsure += "answer" not in line
            yield line

    @property
    def totals(self) -> str:
        return f"Corrections: {self.corrections:,}. Unsure answers: {self.unsure:,}."

    def notes(self) -> Iterator[str]:
        """Escape them for a terminal."""
        if self.unreadable:
            yield f"Lines that cannot be read: {self.unreadable:,}. {self.first_unreadable}"

    def _lost(self, count: int, where: str, source: str) -> None:
        self.unreadable += count
        self.first_unreadable = self.first_unreadable or f"The first is {where}, on {source}."


def longest_line(budget: int) -> int:
    return budget // SEGMENTS - len(_HEADER) - 1


def _check_format(path: Path) -> None:
    with open(path, "rb") as file:
        version = _object(file.readline(1024)).get("format")
    if isinstance(version, int):
        refuse_newer(path, version, FORMAT)


def _line_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.readline().rstrip() + b"\n"


def _object(text: bytes) -> Json:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
