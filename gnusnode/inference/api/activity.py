"""How the node's requests have gone, for its fleet.

A figure of answers ends with what it is about: a specialist's with that version, and the node's
own with a change of its model, its specialists or a setting that bears on answers.
"""

import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from http import HTTPStatus

from gnusnode.base.constants import Json
from gnusnode.inference.api.family_stats import AnswerSum
from gnusnode.inference.api.health import Health
from gnusnode.inference.chat.job import Answer

RECENT_ANSWERS = 256  # that latency and confidence are taken over
PACES, MIN_PACES = 7, 3  # samples of decoding, whose median says how slow the node is
PACE_S = 3600  # an older sample says nothing of now
# On the cost curve. A shorter answer's time is mostly overhead, and short ones share a sample.
MIN_ANSWER_MS, SAMPLE_MS = 4, 20
UNSURE_BELOW = 0.5  # or below the request's own `min_confidence`
MIN_GAP, MOST = 0.05, 0.5  # by which a share of bad answers is worse, and far worse
_COUNTS = ("requests", "answered", "unsure", "cut_off", "failed")
_NOT_REQUESTS = ("/gnus/", "/v1/feedback", "/api/show")

_Version = tuple[str, str, str]  # tenant, name and hash


class Activity:
    """Counts of requests, and figures of the latest answers. It outlives reloads."""

    def __init__(self) -> None:
        self.requests = 0
        self.errors = 0
        self.health = Health()
        self.metrics_fault: str | None = None  # why `api.metrics_file` was not written
        self._started = time.monotonic()
        self._paces = deque[tuple[float, float]](maxlen=PACES)  # with when each was taken
        self._sample = AnswerSum()
        self._by_specialist: dict[_Version, Counter[str]] = {}
        self._followed = False
        self._tally = Counter[str]()
        self._before: Counter[str] | None = None
        self._latencies = deque[float](maxlen=RECENT_ANSWERS)
        self._confidences = deque[float](maxlen=RECENT_ANSWERS)

    def start_over(self) -> None:
        """What the node answers with has changed. Harm does not become the next change's norm."""
        ended, before = self._tally, self._before
        gap = MIN_GAP if before else MOST
        if before is None or (ended and _bad_share(ended) <= _bad_share(before) + gap):
            self._before = ended
        self._tally = Counter()
        self._latencies.clear()
        self._confidences.clear()

    @property
    def answers(self) -> Json:
        return _describe(self._tally)

    @property
    def answers_before(self) -> Json | None:
        """None if nothing has changed since the node started."""
        return None if self._before is None else _describe(self._before)

    def with_answers(self, specialists: Sequence[Json]) -> list[Json]:
        """The specialists that are served now, each with its tally."""
        self._follow(specialists)
        tallies = self._by_specialist
        return [each | {"answers": _describe(tallies[_version(each)])} for each in specialists]

    def begin(
        self, tenant: str, specialist: str | bool | None, specialists: Sequence[Json]
    ) -> Callable[[Answer | None], None]:
        """Returns what counts a job's answer, or with None its failure, for what serves now."""
        self._follow(specialists)
        name = specialist.partition("@")[0].lower() if isinstance(specialist, str) else None
        of_tenant = [(key, tally) for key, tally in self._by_specialist.items() if key[0] == tenant]
        asked = [self._tally, *(tally for _, tally in of_tenant)]
        answering = [self._tally, *(tally for key, tally in of_tenant if key[1].lower() == name)]

        def count(answer: Answer | None) -> None:
            for tally in asked:
                tally["requests"] += 1
            for tally in answering:
                tally.update(("answered", _outcome(answer)))

        return count

    def _follow(self, specialists: Sequence[Json]) -> None:
        versions, before = set(map(_version, specialists)), self._by_specialist
        if versions != before.keys():
            self._by_specialist = {each: before.get(each, Counter()) for each in versions}
            if self._followed:  # The first that it sees are those that it started with.
                self.start_over()
        self._followed = True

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


def _version(specialist: Json) -> _Version:
    return specialist["tenant"], specialist["name"], specialist["hash"]


def _describe(tally: Counter[str]) -> Json:
    return {name: tally[name] for name in _COUNTS}


def _bad_share(tally: Counter[str]) -> float:
    return (tally["cut_off"] + tally["failed"]) / max(tally["answered"], 1)


def _outcome(answer: Answer | None) -> str:
    """Only the first that applies: an answer that was cut off also fails its checks."""
    if answer is None:
        return "failed"
    if answer.finish_reason == "length":
        return "cut_off"
    failed = {name for name, verdict in answer.verdicts.items() if not verdict.ok}
    if failed - {"confidence"}:
        return "failed"
    if answer.confidence is not None and (failed or answer.confidence < UNSURE_BELOW):
        return "unsure"
    return "good"
