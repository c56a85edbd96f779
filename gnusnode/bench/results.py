"""What a benchmark measured, and the JSON Lines file that keeps it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from gnusnode.bench.workload import BenchError
from gnusnode.constants import Json
from gnusnode.examples.reader import read_lines

FORMAT = 1


@dataclass(frozen=True)
class Measurement:
    """The result of one request in one run."""

    id: str
    family: str
    prompt: str  # a digest, as is `answer`: the file holds no text
    answer: str = ""
    right: bool | None = None
    wall_ms: float = 0.0
    decode_ms: float = 0.0
    tokens: int = 0
    usage: Json | None = None
    gnus: Json | None = None
    refusal: str | None = None


@dataclass(frozen=True)
class Run:
    """The measurements of one arm's pass over the requests."""

    arm: str
    rival: bool
    clients: int
    busy_s: float  # with a measured request in flight
    start_s: float | None
    peak_mb: float | None
    samples: tuple[Measurement, ...]


Keep = Callable[[Measurement | Run], None]


def results_writer(path: Path, setup: Json) -> Keep:
    """Start a file with a line for the setup. Each sample adds one, and one closes each run."""

    def write(line: Json, mode: str) -> None:
        try:
            with open(path, mode, encoding="utf-8") as file:
                print(json.dumps(line), file=file)
        except OSError as error:
            raise BenchError(f"Cannot write {path}: {error.strerror}.") from None

    def keep(item: Measurement | Run) -> None:
        fields = {key: value for key, value in vars(item).items() if key != "samples"}
        write({"run" if isinstance(item, Run) else "sample": fields}, "a")

    write({"format": FORMAT, "setup": setup}, "w")
    return keep


def read_runs(paths: Iterable[Path]) -> list[Run]:
    """The finished runs in these files."""
    runs = []
    for path in paths:
        samples: list[Measurement] = []
        for number, line in read_lines(path):
            try:
                if "sample" in line:
                    samples.append(Measurement(**line["sample"]))
                elif "run" in line:
                    runs.append(Run(**line["run"], samples=tuple(samples)))
                    samples = []
                elif line["format"] > FORMAT:
                    raise BenchError(f"{path} was written by a newer gnusnode.")
            except (TypeError, KeyError):
                raise BenchError(f"{path}, line {number}: not written by --json.") from None
    return runs
