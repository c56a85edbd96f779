"""What a benchmark measured: its samples, the file that keeps them, and their figures."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import median

from gnusnode.base.constants import Json
from gnusnode.base.errors import explained
from gnusnode.cli.bench.workload import BenchError
from gnusnode.teaching.examples.example import without
from gnusnode.teaching.examples.files import read_lines

FORMAT = 1

_ENOUGH_RUNS = 3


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


@contextmanager
def results_writer(path: Path, setup: Json) -> Iterator[Keep]:
    """Start a file with a line for the setup. Each sample adds one, and one closes each run."""

    def write(line: Json) -> None:
        with explained(f"Cannot write {path}", BenchError):
            file.write(json.dumps(line).encode() + b"\n")

    def keep(item: Measurement | Run) -> None:
        write({"run" if isinstance(item, Run) else "sample": without(vars(item), "samples")})

    first_lines = islice(read_lines(path), 1) if path.is_file() else ()
    if not all(isinstance(line, dict) and "setup" in line for _, line in first_lines):
        raise BenchError(f"{path} holds no results, so --json will not replace it.")
    with explained(f"Cannot write {path}", BenchError):
        file = path.open("wb", buffering=0)  # only once, since it may be a pipe
    with file:
        write({"format": FORMAT, "setup": setup})
        yield keep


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


@dataclass(frozen=True)
class Ratio:
    """A ratio of two medians, and whether it stands out from the noise."""

    value: float
    clear: bool  # there were enough runs, and all of one side beat all of the other

    @classmethod
    def of(cls, above: Sequence[float], below: Sequence[float]) -> "Ratio | None":
        if not (above and below and median(above) and median(below)):
            return None
        apart = min(above) > max(below) or max(above) < min(below)
        enough = min(len(above), len(below)) >= _ENOUGH_RUNS
        return cls(median(above) / median(below), apart and enough)

    def __str__(self) -> str:
        return f"{'' if self.clear else '~'}{self.value:.2f}x"


@dataclass(frozen=True)
class Series:
    """The measurements of one arm on one family. Each list of figures has one for each run."""

    runs: tuple[tuple[Measurement, ...], ...]

    def mean(self, measure: Callable[[Measurement], float]) -> list[float]:
        return [sum(map(measure, run)) / len(run) for run in self.runs]

    def counted(self, key: str) -> list[float]:
        """The mean of a number in the responses' `gnus` objects."""
        return self.mean(lambda sample: (sample.gnus or {}).get(key, 0))

    @property
    def wall_ms(self) -> list[float]:
        return self.mean(lambda sample: sample.wall_ms)

    @property
    def decode_ms(self) -> list[float]:
        return self.mean(lambda sample: sample.decode_ms)

    @property
    def first_token_ms(self) -> list[float]:
        return self.mean(lambda sample: sample.wall_ms - sample.decode_ms)

    @property
    def tokens(self) -> list[float]:
        return self.mean(lambda sample: sample.tokens)

    @property
    def tokens_per_s(self) -> list[float]:
        return quotients([1000 * tokens for tokens in self.tokens], self.decode_ms)

    @property
    def wall_ms_per_token(self) -> list[float]:
        return quotients(self.wall_ms, self.tokens)

    @property
    def priced_ms(self) -> list[float]:
        """The decode passes on the cost curve; in shadow mode, those that were predicted."""

        def price(sample: Measurement) -> float:
            gnus = sample.gnus or {}
            shadow = gnus.get("shadow")
            return float(shadow["predicted_ms"] if shadow else gnus.get("priced_ms", 0))

        return self.mean(price)

    @property
    def right(self) -> tuple[int, int]:
        """How many answers of the first run were right, of how many that could be judged."""
        verdicts = [sample.right for sample in self.runs[0] if sample.right is not None]
        return sum(verdicts), len(verdicts)

    def same_as(self, other: "Series") -> tuple[int, int]:
        """How many prompts got the other's first answer in every run, of how many in common."""
        theirs = {(sample.id, sample.prompt): sample.answer for sample in other.runs[0]}
        ours: dict[tuple[str, str], set[str]] = {}
        for sample in (sample for run in self.runs for sample in run):
            ours.setdefault((sample.id, sample.prompt), set()).add(sample.answer)
        common = ours.keys() & theirs.keys()
        return sum(ours[key] == {theirs[key]} for key in common), len(common)


def tabulate(runs: Sequence[Run]) -> dict[str, dict[str, Series]]:
    """By family, then by arm. A prompt that any arm refused counts for none."""
    refused = {sample.prompt for run in runs for sample in run.samples if sample.refusal}
    table: dict[str, dict[str, Series]] = {}
    for run in runs:
        answered = [sample for sample in run.samples if sample.prompt not in refused]
        for family in dict.fromkeys(sample.family for sample in answered):
            arms = table.setdefault(family, {})
            earlier = arms[run.arm].runs if run.arm in arms else ()
            arms[run.arm] = Series((*earlier, tuple(s for s in answered if s.family == family)))
    return table


def whole_runs(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """By arm. Where an arm took its families in separate turns, those are joined."""
    turns: dict[str, dict[frozenset[str], list[Run]]] = {}
    for run in runs:
        families = frozenset(sample.family for sample in run.samples)
        turns.setdefault(run.arm, {}).setdefault(families, []).append(run)
    return {
        arm: [_joined(parts) for parts in zip(*by_families.values(), strict=False)]
        for arm, by_families in turns.items()
    }


def _joined(parts: Sequence[Run]) -> Run:
    return replace(
        parts[0],
        busy_s=sum(part.busy_s for part in parts),
        peak_mb=max(part.peak_mb or 0 for part in parts),
        samples=tuple(sample for part in parts for sample in part.samples),
    )


def quotients(above: Iterable[float], below: Iterable[float]) -> list[float]:
    return [a / b if b else 0.0 for a, b in zip(above, below, strict=True)]


def gain(times: Sequence[float], cold: Sequence[float]) -> float | None:
    """The share of a cold node's time that is saved."""
    return 1 - median(times) / median(cold) if median(cold) else None
