"""Keeps corrections and unsure answers, for the tenants whose settings ask for that.

The two kinds have a log each, so that unsure answers, which are many, never push out a correction.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import structlog
import trio

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import BadRequest, Busy, Forbidden, StorageError, Unavailable
from gnusnode.base.home import Home, make_folder, refuse_newer, replace_file
from gnusnode.base.limits import DAY_S, LruDict, SlidingWindow
from gnusnode.base.tenants import TenantSettings
from gnusnode.inference.api.bodies import read_json
from gnusnode.inference.api.openai.to_jobs import RequestDefaults
from gnusnode.inference.chat.job import Answer, Job
from gnusnode.teaching.examples.example import Example, ExampleError, assistant_message, compact
from gnusnode.teaching.examples.files import append_lines, parse_example
from gnusnode.teaching.examples.judge import request_key

FOLDER = "feedback"
MAX_LINE_BYTES = 128_000
FLUSH_S = 60.0  # unsure answers wait in memory for so long, and are then written together
MAX_WAITING = 64  # of one tenant
REMEMBERED = 4096  # unsure requests, so that one that recurs is written once

_CORRECTIONS, _UNSURE = "corrections", "unsure"
# Of a request, only what an example needs. The rest may identify a person, or one node's set-up.
_KEPT_FIELDS = frozenset(
    {"messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "stop"}
    | {"max_tokens", "max_completion_tokens", "reasoning_effort", "chat_template_kwargs"}
)

log = structlog.get_logger()
T = TypeVar("T")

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


class FeedbackStore:
    """The kept examples of every tenant, under `feedback/` in the home."""

    def __init__(self, home: Home, tenants: Mapping[str, TenantSettings]) -> None:
        self._home = home
        self._settings = tenants
        self._budgets = {
            (tenant, kind): budget
            for tenant, settings in tenants.items()
            for kind, budget in _budgets(settings).items()
        }
        # Each log may be filled once a day, which bounds the wear on flash.
        self._writes = {key: SlidingWindow(budget, DAY_S) for key, budget in self._budgets.items()}
        self._waiting: dict[str, list[bytes]] = {}
        self._seen: LruDict[tuple[str, str], None] = LruDict(REMEMBERED)
        self._turn = trio.Lock()

    @property
    def tenants(self) -> frozenset[str]:
        """Those that have opted in."""
        return frozenset(tenant for tenant, _ in self._budgets)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        try:
            while True:
                await trio.sleep(FLUSH_S)
                await self._flush()
        finally:
            with trio.CancelScope(shield=True):
                await self._flush()

    async def correct(self, line: Json, defaults: RequestDefaults) -> None:
        """Keep an example that a client posted. It is on disk when this returns."""
        key = tenant, _ = defaults.tenant, _CORRECTIONS
        if key not in self._budgets:
            raise Forbidden(
                f"This node keeps no feedback for the tenant {tenant!r}. Its operator can set "
                f"tenants.{tenant}.keep_feedback = true.",
                code="feedback_not_kept",
            )
        data = _encoded(_posted(line, defaults))
        if len(data) > (limit := self._longest_line(key)):
            raise BadRequest(f"The example takes {len(data)} bytes, and the limit is {limit}.")
        if not self._may_write(key, data):
            raise Busy(f"A day's feedback may fill tenants.{tenant}.feedback_mb once, and it has.")
        try:
            await self._in_turn(self._log(*key).append, [data], self._budgets[key])
        except StorageError as error:
            log.warning("cannot keep a correction", cause=str(error))
            raise Unavailable("The node cannot store it. Its log says why.") from None

    def observe(self, body: bytes, job: Job, answer: Answer) -> None:
        """Keep a chat request if its answer was unsure. `learn: false` keeps it out."""
        key = tenant, _ = job.tenant, _UNSURE
        if key not in self._budgets or answer.confidence is None or not job.options.learn:
            return
        if answer.confidence >= self._settings[tenant].keep_below_confidence:
            return
        waiting = self._waiting.setdefault(tenant, [])
        if len(waiting) >= MAX_WAITING or len(body) > self._longest_line(key):
            return
        try:
            example = _trimmed(parse_example({"request": read_json(body)}))
        except ExampleError:  # it has no messages
            return
        # Not as `answer`: a specialist must not be taught its own guesses.
        guess = assistant_message(answer.content, answer.calls + answer.withheld)
        data = _encoded(example, unsure_answer=guess, confidence=round(answer.confidence, 3))
        if (request := (tenant, request_key(example))) in self._seen:
            return
        if len(data) <= self._longest_line(key) and self._may_write(key, data):
            self._seen[request] = None
            waiting.append(data)

    async def read(self, tenant: str) -> list[Json]:
        """The tenant's lines, as `latest` leaves them, whether or not it still opts in."""
        await self._flush()
        logs = [self._log(tenant, kind) for kind in (_CORRECTIONS, _UNSURE)]
        return await self._in_turn(lambda: latest(line for one in logs for line in one.read()))

    def holds(self, tenant: str) -> bool:
        return bool(tenant) and self._folder(tenant).is_dir()

    async def forget(self, tenant: str) -> None:
        self._waiting.pop(tenant, None)
        self._seen.clear()
        await self._in_turn(lambda: self._erase(tenant))

    def _erase(self, tenant: str) -> None:
        if self.holds(tenant):
            shutil.rmtree(self._folder(tenant))

    async def _flush(self) -> None:
        while self._waiting:
            tenant, lines = self._waiting.popitem()
            key = tenant, _UNSURE
            try:
                if lines:
                    with trio.CancelScope(shield=True):  # they are no longer waiting
                        await self._in_turn(self._log(*key).append, lines, self._budgets[key])
            except StorageError as error:
                log.warning("cannot keep unsure answers", count=len(lines), cause=str(error))

    async def _in_turn(self, work: Callable[..., T], *arguments: object) -> T:
        async with self._turn:
            try:
                return await trio.to_thread.run_sync(work, *arguments)
            except OSError as error:
                path = error.filename or self._home.path / FOLDER
                raise StorageError(f"Cannot use {path}: {error.strerror}.") from None

    def _may_write(self, key: tuple[str, str], data: bytes) -> bool:
        window, now = self._writes[key], trio.current_time()
        if allowed := window.left(now) >= len(data):
            window.spend(len(data), now)
        return allowed

    def _longest_line(self, key: tuple[str, str]) -> int:
        return min(MAX_LINE_BYTES, longest_line(self._budgets[key]))

    def _log(self, tenant: str, kind: str) -> SegmentedLog:
        return SegmentedLog(self._folder(tenant), kind)

    def _folder(self, tenant: str) -> Path:
        return self._home.tenant_folder(FOLDER, tenant)


def latest(lines: Iterable[Json]) -> list[Json]:
    """One line for each request: its last correction, or else its last unsure answer.

    Lines that are not examples are left out, so they may come from a peer or a damaged disk.
    """
    chosen: dict[str, Json] = {}
    for line in sorted(lines, key=lambda line: ("answer" in line, str(line.get("kept_at")))):
        try:
            chosen[request_key(parse_example(line))] = line
        except ExampleError:
            continue
    return sorted(chosen.values(), key=lambda line: "answer" not in line)


def _budgets(settings: TenantSettings) -> dict[str, int]:
    """Bytes for each kind that is kept."""
    wanted = {_CORRECTIONS: settings.keep_feedback, _UNSURE: settings.keep_below_confidence > 0}
    kinds = [kind for kind, kept in wanted.items() if kept]
    return {kind: int(settings.feedback_mb * MB / len(kinds)) for kind in kinds}


def _posted(line: Json, defaults: RequestDefaults) -> Example:
    try:
        example = _trimmed(parse_example(line, where="The request"))
        example.job(defaults)  # so that no line of a gathered file can stop `teach`
    except ExampleError as error:
        raise BadRequest(f"This is not an example. {error}", code="invalid_example") from None
    if example.answer is None:
        raise BadRequest(
            "Give the right answer, as `answer` or as the last of `messages`.", param="answer"
        )
    return example


def _trimmed(example: Example) -> Example:
    kept = {key: value for key, value in example.request.items() if key in _KEPT_FIELDS}
    return replace(example, request=kept).last_turn_only()


def _encoded(example: Example, **more: object) -> bytes:
    line = {key: value for key, value in example.line().items() if value != ""}
    kept_at = datetime.now(UTC).isoformat(timespec="seconds")
    return compact(line | more | {"kept_at": kept_at}).encode()


def longest_line(budget: int) -> int:
    return budget // SEGMENTS - len(_HEADER) - 1


def _check_format(path: Path) -> None:
    with open(path, "rb") as file:
        version = _object(file.readline(1024)).get("format")
    if isinstance(version, int):
        refuse_newer(path, version, FORMAT)


def _object(text: bytes) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
