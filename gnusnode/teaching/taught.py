"""The examples that a version of a specialist was taught, as its home keeps them. No I/O.

The file is JSON Lines in gzip: a header, the examples that were given, and those added since.
"""

import gzip
import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gnusnode.base.constants import Json
from gnusnode.base.errors import StorageError
from gnusnode.base.home import refuse_newer
from gnusnode.teaching.dataset import split_turns
from gnusnode.teaching.examples.example import Example, ExampleError, compact
from gnusnode.teaching.examples.files import parse_example
from gnusnode.teaching.examples.judge import request_key
from gnusnode.teaching.examples.tables.table_job import TableJob
from gnusnode.teaching.specialists.job import JSON_MODE

FORMAT = 1
_ANSWER_FORM = "response_format", "tools", "tool_choice", "parallel_tool_calls"


class Post(NamedTuple):
    """When and where a correction was kept."""

    time: str
    origin: str

    @classmethod
    def of(cls, line: Json) -> "Post":
        """A clock that is ahead must not overrule corrections that are still to come."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        return cls(min(str(line.get("kept_at", "")), now), line.get("origin", ""))

    def overrules(self, other: "Post") -> bool:
        """On one device the order of its log decides, since its clock may go back."""
        return self.origin != other.origin and self.time > other.time


@dataclass(frozen=True)
class TaughtExamples:
    """All that one version learned from."""

    given: Sequence[Example]
    added: Sequence[Example] = ()  # Each replaces any earlier answer to its request.
    feedback: Sequence[str] = ()  # the `feedback_id` of each kept correction that was taken
    # The replies to the held-back requests, by `request_key`, from before it learned those too.
    tested: dict[str, Json] = field(default_factory=dict)
    posted: dict[str, Post] = field(default_factory=dict)  # by `key`, its latest correction

    @cached_property
    def sides(self) -> tuple[list[Example], list[Example]]:
        """An example for each turn that still holds: to train on, and held back."""
        training, held_back = split_turns([*self.given, *self.added])
        latest = {self.key(turn): turn for turn in self.corrections}

        def holds(turn: Example) -> bool:
            return latest.get(self.key(turn), turn).answer == turn.answer

        return [*filter(holds, training)], [*filter(holds, held_back)]

    @cached_property
    def turns(self) -> list[Example]:
        return [turn for side in self.sides for turn in side if turn.answer is not None]

    @cached_property
    def corrections(self) -> list[Example]:
        """The turns that were added, the latest for each request, oldest first."""
        turns = (turn for example in self.added for turn in example.turns() if turn.answer)
        latest = {self.key(turn): (at, turn) for at, turn in enumerate(turns)}
        return [turn for _, turn in sorted(latest.values(), key=lambda pair: pair[0])]

    @cached_property
    def answers(self) -> set[tuple[str, str]]:
        """Equal for examples that teach the same."""
        return {(request_key(turn), compact(turn.answer)) for turn in self.turns}

    @property
    def table_job(self) -> TableJob:
        return TableJob.of(self._usual or self.given[0])

    def key(self, example: Example) -> str:
        """Where all were taught one job, a client's small edit to it makes no other request."""
        if len(self._jobs) == 1:
            turns = [each for each in example.request["messages"] if not _instructs(each)]
            example = replace(example, request={"messages": turns})
        return request_key(example)

    def correction_id(self, example: Example) -> str:
        """Equal for the same answer to the same request, wherever and whenever it was posted."""
        return hashlib.sha256(compact([self.key(example), example.answer]).encode()).hexdigest()[:8]

    def extended(self, new: Sequence[Example], *, as_corrections: bool) -> "TaughtExamples":
        """Either way they replace the earlier answers. Corrections weigh more in the fit."""
        if as_corrections:
            return replace(self, added=[*self.added, *new])
        latest = {self.key(example): example for example in new}
        given = [example for example in self.given if self.key(example) not in latest]
        added = [example for example in self.added if self.key(example) not in latest]
        return replace(self, given=[*given, *latest.values()], added=added)

    def adds_to(self, earlier: "TaughtExamples") -> bool:
        """An answer that it had counts too, the first time that it comes as a correction."""
        corrected = set(map(earlier.correction_id, earlier.corrections))
        is_corrected = not corrected.issuperset(map(earlier.correction_id, self.corrections))
        return is_corrected or self.answers != earlier.answers

    def replaced(self, earlier: "TaughtExamples") -> int:
        """How many requests have lost an earlier answer."""
        return len({key for key, _ in earlier.answers - self.answers})

    def restated(self, table: TableJob) -> "TaughtExamples":
        """Under a table's job, which new rows have given more labels."""
        given, added = ([*map(table.restated, part)] for part in (self.given, self.added))
        return replace(self, given=given, added=added)

    def completed(self, example: Example) -> Example:
        """With the parts of the job that it left out, as a request may that names it."""
        if self._usual is None:
            return example
        usual, request = self._usual.request, dict(example.request)
        if not any(map(_instructs, request["messages"])):
            request["messages"] = [*filter(_instructs, usual["messages"]), *request["messages"]]
        if not example.tools and example.schema in (None, JSON_MODE):
            request |= {key: usual[key] for key in _ANSWER_FORM if key in usual}
        return replace(example, request=request)

    def encode(self) -> bytes:
        header: Json = {"format": FORMAT, "given": len(self.given), "posted": self.posted}
        lines = [header | {"feedback": self.feedback, "tested": self.tested}]
        lines += [each.line() | {"where": each.where} for each in (*self.given, *self.added)]
        return gzip.compress("\n".join(map(json.dumps, lines)).encode(), compresslevel=3)

    @classmethod
    def decode(cls, data: bytes, name: str) -> "TaughtExamples":
        try:
            header, *lines = map(json.loads, gzip.decompress(data).splitlines())
            refuse_newer(Path(f"{name}.taught"), header["format"], FORMAT)
            examples = [parse_example(line, where=line["where"]) for line in lines]
            given, added = examples[: header["given"]], examples[header["given"] :]
            posted = {key: Post(*post) for key, post in header["posted"].items()}
            return cls(given, added, header["feedback"], header["tested"], posted)
        except (OSError, EOFError, zlib.error, ValueError, KeyError, ExampleError) as error:
            raise StorageError(f"The kept examples of {name} are damaged ({error}).") from None

    @cached_property
    def _jobs(self) -> Counter[str]:
        return Counter(map(_job_of, self.given))

    @cached_property
    def _usual(self) -> Example | None:
        """An example of the job that more than half have."""
        [(job, count)] = self._jobs.most_common(1)
        usual = next(example for example in self.given if _job_of(example) == job)
        return usual if 2 * count > len(self.given) else None


def feedback_id(line: Json) -> str:
    """Of a kept correction, so that it never undoes an answer that was given after it."""
    posted = [line.get(key) for key in ("request", "answer", "kept_at")]
    return hashlib.sha256(json.dumps(posted, sort_keys=True).encode()).hexdigest()[:16]


def _job_of(example: Example) -> str:
    instructions = [*filter(_instructs, example.request["messages"])]
    return compact([instructions, example.tools, example.schema])


def _instructs(message: Json) -> bool:
    return message.get("role") in ("system", "developer")
