"""Whether the node's own errors have made it useless.

One client can meet a bug that no other does, so an internal error alone proves nothing. After one,
the node asks itself a question. That also lets it recover when nobody sends it requests any more.
"""

import math
from http import HTTPStatus

import trio

from gnusnode.base import failures
from gnusnode.base.errors import RequestError, first_error
from gnusnode.inference.api.backend import Backend
from gnusnode.inference.api.openai.schemas import ChatRequest
from gnusnode.inference.api.openai.to_jobs import RequestDefaults, parse_chat
from gnusnode.inference.api.openai.writer import ChatFormatter, CompletionWriter
from gnusnode.inference.api.settings import ApiSettings
from gnusnode.inference.chat.job import Answer

PROBE_S = 1.0  # the longest that /health waits for a probe, and the least time between two
# So many different requests that fail in a row outweigh a probe that passes, for this long.
STREAK, STREAK_S = 5, 30.0

_PROBE = {
    "messages": [{"role": "user", "content": "Say hello."}],
    "max_tokens": 4,
    "gnus": {"learn": False, "route": "local_only"},
}


class Health:
    """The requests that have ended in internal errors since one was last answered."""

    def __init__(self) -> None:
        self._failed: set[int] = set()  # hashes of their bodies, so that a retry counts once
        self._failed_at = self._probed_at = -math.inf
        self._suspect = self._probe_failed = False
        self._probing = trio.Lock()

    def count(self, status: int, body: bytes) -> None:
        """A request for an answer has ended. A refusal says nothing either way."""
        if status == HTTPStatus.OK:
            self._failed.clear()
            self._suspect = False
        elif status == HTTPStatus.INTERNAL_SERVER_ERROR:
            self._suspect, self._failed_at = True, trio.current_time()
            if len(self._failed) < STREAK:
                self._failed.add(hash(body))

    async def trouble(self, backend: Backend, settings: ApiSettings) -> str | None:
        async with self._probing:
            if self._suspect and trio.current_time() >= self._probed_at + PROBE_S:
                self._suspect = self._probe_failed = await _probe_fails(backend, settings)
                self._probed_at = trio.current_time()
        if self._suspect and self._probe_failed:
            return "Requests end in internal errors, and so does the node's own test request."
        if len(self._failed) >= STREAK and trio.current_time() < self._failed_at + STREAK_S:
            return f"The last {STREAK} requests all ended in internal errors."
        return None


async def _probe_fails(backend: Backend, settings: ApiSettings) -> bool:
    """A node that is slow, or refuses the request, has not failed."""
    if backend.answerer is None:
        return False
    try:
        defaults = RequestDefaults(settings.tenant, settings, backend.defaults)
        parsed = parse_chat(ChatRequest.model_validate(_PROBE), defaults)
        with trio.move_on_after(PROBE_S):
            async with backend.answerer.answer(parsed.jobs[0]) as events:
                answers = [event async for event in events if isinstance(event, Answer)]
            list(CompletionWriter(parsed, ChatFormatter, backend.model).whole(answers))
    except Exception as error:
        if not isinstance(first_error(error), RequestError):
            failures.record("a request", error)
            return True
    return False
