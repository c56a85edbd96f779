"""Keeps corrections and unsure answers, for the tenants whose settings ask for that.

The two kinds have a log each, and unsure answers, which are many, get only the room that
corrections leave.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import structlog
import trio

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import BadRequest, Busy, Forbidden, StorageError, Unavailable, explained
from gnusnode.base.home import Home
from gnusnode.base.limits import DAY_S, LruDict, SlidingWindow
from gnusnode.base.tenants import TenantSettings
from gnusnode.inference.api.bodies import read_json
from gnusnode.inference.api.openai.to_jobs import RequestDefaults
from gnusnode.inference.chat.job import Answer, Job
from gnusnode.inference.verifiers.checks.json_text import check_json
from gnusnode.teaching.examples.example import Example, ExampleError, assistant_message, compact
from gnusnode.teaching.examples.files import parse_example
from gnusnode.teaching.examples.judge import request_key
from gnusnode.teaching.examples.tables.rows import read_answer
from gnusnode.teaching.examples.tables.table_job import TableJob
from gnusnode.teaching.feedback_log import KeptLines, SegmentedLog, longest_line
from gnusnode.teaching.specialists.card import family_key
from gnusnode.teaching.specialists.job import JSON_MODE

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
        self._seen: LruDict[tuple[str, str | None, str], None] = LruDict(REMEMBERED)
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

    async def correct(self, line: Json, defaults: RequestDefaults) -> str | None:
        """Keep an example that a client posted. It is on disk when this returns any warning."""
        key = tenant, _ = defaults.tenant, _CORRECTIONS
        if key not in self._budgets:
            raise Forbidden(
                f"This node keeps no feedback for the tenant {tenant!r}. Its operator can set "
                f"tenants.{tenant}.keep_feedback = true.",
                code="feedback_not_kept",
            )
        example, job = _posted(line, defaults)
        data = _encoded(example)
        if len(data) > (limit := self._longest_line(key)):
            raise BadRequest(f"The example takes {len(data)} bytes, and the limit is {limit}.")
        _refuse_unlearnable(example, job)
        if not self._may_write(key, data):
            raise Busy(f"A day's feedback may fill tenants.{tenant}.feedback_mb once, and it has.")
        try:
            await self._in_turn(self._append, *key, [data])
        except StorageError as error:
            log.warning("cannot keep a correction", cause=str(error))
            raise Unavailable("The node cannot store it. Its log says why.") from None
        if isinstance(job.options.specialist, str):
            return None
        named = f"named {example.specialist[:100]!r}" if example.specialist else "for this request"
        return f"This node serves no specialist {named}. Give a specialist's name as `model`."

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
        example = replace(example, specialist=answer.specialist.name if answer.specialist else None)
        # Not as `answer`: a specialist must not be taught its own guesses.
        guess = assistant_message(answer.content, answer.calls + answer.withheld)
        data = _encoded(example, unsure_answer=guess, confidence=round(answer.confidence, 3))
        if (request := (tenant, example.specialist, request_key(example))) in self._seen:
            return
        if len(data) <= self._longest_line(key) and self._may_write(key, data):
            self._seen[request] = None
            waiting.append(data)

    async def read(self, tenant: str) -> KeptLines:
        """Whether or not the tenant still opts in. The caller closes the result."""
        await self._flush()
        logs = self._log(tenant, _CORRECTIONS), self._log(tenant, _UNSURE)
        return await self._in_turn(KeptLines, *(each.opened() for each in logs))

    def holds(self, tenant: str) -> bool:
        return bool(tenant) and self._folder(tenant).is_dir()

    async def forget(self, tenant: str) -> None:
        self._waiting.pop(tenant, None)
        self._seen.clear()
        await self._in_turn(lambda: self._erase(tenant))

    def _append(self, tenant: str, kind: str, lines: Sequence[bytes]) -> None:
        self._log(tenant, kind).append(lines, self._budgets[tenant, kind])
        whole = int(self._settings[tenant].feedback_mb * MB)
        self._log(tenant, _UNSURE).trim(whole - self._log(tenant, _CORRECTIONS).size())

    def _erase(self, tenant: str) -> None:
        if self.holds(tenant):
            with explained(f"Cannot erase {self._folder(tenant)}"):
                shutil.rmtree(self._folder(tenant))

    async def _flush(self) -> None:
        while self._waiting:
            tenant, lines = self._waiting.popitem()
            try:
                if lines:
                    with trio.CancelScope(shield=True):  # they are no longer waiting
                        await self._in_turn(self._append, tenant, _UNSURE, lines)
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


def _budgets(settings: TenantSettings) -> dict[str, int]:
    """The most bytes of each kind that is kept."""
    whole, budgets = int(settings.feedback_mb * MB), {}
    if settings.keep_feedback:
        budgets[_CORRECTIONS] = whole
    if settings.keep_below_confidence > 0:
        budgets[_UNSURE] = whole // 2 if settings.keep_feedback else whole
    return budgets


def _posted(line: Json, defaults: RequestDefaults) -> tuple[Example, Job]:
    """What is kept, and the job as its specialist completes it."""
    try:
        example = parse_example(line, where="The request")
        if example.specialist:
            example = replace(example, request=example.request | {"model": example.specialist})
        job = example.job(defaults)  # so that no line of a gathered file can stop `teach`
    except ExampleError as error:
        raise BadRequest(f"This is not an example. {error}", code="invalid_example") from None
    if example.answer is None:
        raise BadRequest(
            "Give the right answer, as `answer` or as the last of `messages`.", param="answer"
        )
    return replace(_trimmed(example), specialist=example.specialist or _specialist_of(job)), job


def _refuse_unlearnable(example: Example, job: Job) -> None:
    """By the taught schema and tools. A client's own could take any time to check."""
    if example.tools or example.schema not in (None, JSON_MODE):
        return
    offered = [tool.name for tool in job.tools]
    if offered and (unknown := {call.name for call in example.calls}.difference(offered)):
        raise BadRequest(f"The job has no tool {min(unknown)[:60]!r}.", param="answer")
    if job.schema in (None, JSON_MODE) or example.calls:
        return
    if (table := TableJob(None, job.schema)).inputs:
        read_answer(table.outputs, example.content)
    elif (result := check_json(example.content, compact(job.schema))).failure_kind:
        raise BadRequest(f"The job does not allow it. {result.detail[:300]}", param="answer")


def _specialist_of(job: Job) -> str | None:
    """A node may lack the specialist. A request that brings no job can only mean its `model`."""
    if isinstance(job.options.specialist, str):
        return job.options.specialist.partition("@")[0]
    return None if family_key(job.messages, job.tools, job.schema) else job.model


def _trimmed(example: Example) -> Example:
    kept = {key: value for key, value in example.request.items() if key in _KEPT_FIELDS}
    return replace(example, request=kept).last_turn_only()


def _encoded(example: Example, **more: object) -> bytes:
    line = {key: value for key, value in example.line().items() if value != ""}
    kept_at = datetime.now(UTC).isoformat(timespec="milliseconds")
    return compact(line | more | {"kept_at": kept_at}).encode()
