"""How the node's requests have gone since it started, over all tenants, for its fleet."""

import statistics
import time
from collections import deque
from http import HTTPStatus

from gnusnode.inference.api.family_stats import AnswerSum
from gnusnode.inference.api.health import Health
from gnusnode.inference.chat.job import Answer

RECENT_ANSWERS = 256  # that latency and confidence are taken over
PACES, MIN_PACES = 7, 3  # samples of decoding, whose median says how slow the node is
PACE_S = 3600  # an older sample says nothing of now
# On the cost curve. A shorter answer's time is mostly overhead, and short ones share a sample.
MIN_ANSWER_MS, SAMPLE_MS = 4, 20
_NOT_REQUESTS = ("/gnus/", "/v1/feedback", "/api/show")


class Activity:
    """Counts of requests, and figures of the latest answers. It outlives reloads."""

    def __init__(self) -> None:
        self.requests = 0
        self.errors = 0
        self.health = Health()
        self._started = time.monotonic()
        self._latencies = deque[float](maxlen=RECENT_ANSWERS)
        self._confidences = deque[float](maxlen=RECENT_ANSWERS)
        self._paces = deque[tuple[float, float]](maxlen=PACES)  # with when each was taken
        self._sample = AnswerSum()

    @property
    def uptime_s(self) -> int:
        return int(time.monotonic() - self._started)

    @property
    def latency_ms(self) -> float | None:
        """The median time from an answer's arrival in the queue to its last token."""
        return round(statistics.median(self._latencies), 1) if self._latencies else None

    @property
    def mean_confidence(self) -> float | None:
        return round(statistics.fmean(self._confidences), 4) if self._confidences else None

    @property
    def slowdown(self) -> float | None:
        """How many times longer decoding takes than the device's cost curve says, lately."""
        paces = [pace for at, pace in self._paces if at > time.monotonic() - PACE_S]
        return statistics.median(paces) if len(paces) >= MIN_PACES else None

    def count_request(self, method: str, path: str, status: int | None, body: bytes) -> None:
        """`status` is None if the client hung up."""
        if method == "POST" and not path.startswith(_NOT_REQUESTS):
            self.requests += 1
            if status:
                self.errors += status >= HTTPStatus.BAD_REQUEST
                self.health.count(status, body)

    def count_answer(self, answer: Answer) -> None:
        timings, clocked = answer.timings, AnswerSum.clocked(answer)
        self._latencies.append(timings.queue_ms + timings.prompt_ms + timings.decode_ms)
        if answer.confidence is not None:
            self._confidences.append(answer.confidence)
        if clocked.priced_ms >= MIN_ANSWER_MS:
            self._sample += clocked
        if self._sample.priced_ms >= SAMPLE_MS:
            self._paces.append((time.monotonic(), self._sample.decode_ms / self._sample.priced_ms))
            self._sample = AnswerSum()
