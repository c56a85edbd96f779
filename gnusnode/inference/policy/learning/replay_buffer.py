"""Recent traces, in memory only."""

import random
import threading
from collections import Counter, deque
from itertools import zip_longest

from gnusnode.inference.policy.costs import DeviceTraits
from gnusnode.inference.policy.idle import Pause, no_pause
from gnusnode.inference.policy.learning.fitness import ReplaySample
from gnusnode.inference.policy.replay.shard_simulator import ShardSimulator
from gnusnode.inference.policy.replay.trace import Trace

MAX_WAITING = 32  # traces that wait for an idle moment
MAX_TRAINING, MAX_HELD_BACK = 96, 48
BATCH = 8  # samples that a node scores in one generation

FULL_ENOUGH = 48
# Tracing holds up the next request, so it gets only a share of the time spent decoding. Until the
# buffer is full enough, a trace that held up nobody is free.
TRACING_SHARE = 0.01
MAX_CREDIT_MS = 100.0

HELD_BACK_SHARE = 1 / 3
_GOLDEN = 0.6180339887  # its multiples spread evenly, whatever the period of the traffic


class ReplayBuffer:
    """A bounded store of traces, split into training and held-back samples. It is thread-safe."""

    def __init__(self, device: DeviceTraits) -> None:
        self.training: tuple[ReplaySample, ...] = ()
        self.held_back: tuple[ReplaySample, ...] = ()  # never used for scoring
        self.entered = 0  # samples ever added
        self._device = device
        self._waiting: deque[Trace] = deque(maxlen=MAX_WAITING)
        self._shards = ShardSimulator(device)
        self._credit_ms = 0.0
        self._lock = threading.Lock()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def _filling(self) -> bool:
        return len(self.training) + len(self.held_back) + self.waiting < FULL_ENOUGH

    def wants_trace(self) -> bool:
        return self.waiting < MAX_WAITING and self._credit_ms >= 0

    def served(self, ms: float) -> None:
        """Decoding earns the time that tracing spends."""
        with self._lock:
            self._credit_ms = min(self._credit_ms + TRACING_SHARE * ms, MAX_CREDIT_MS)

    def record(self, trace: Trace) -> None:
        with self._lock:
            if trace.held_up or not self._filling:
                self._credit_ms = max(self._credit_ms - trace.ms, -10 * MAX_CREDIT_MS)
            if len(trace.positions) > 1:
                self._waiting.append(trace)

    def prepare_next(self, pause: Pause = no_pause) -> None:
        """Turn the oldest waiting trace into a sample. One that raises is not tried again."""
        with self._lock:
            if not self._waiting:
                return
            trace, shards = self._waiting.popleft(), self._shards
        sample = ReplaySample.of(trace, self._device.costs, shards, pause)
        with self._lock:
            if shards is not self._shards:
                return  # a tenant was forgotten meanwhile, and it may be this trace's
            self.entered += 1
            if self.entered * _GOLDEN % 1 < HELD_BACK_SHARE:
                self.held_back = _with(self.held_back, sample, MAX_HELD_BACK)
            else:
                self.training = _with(self.training, sample, MAX_TRAINING)

    def batch(self, rng: random.Random) -> list[ReplaySample]:
        """A random batch of training samples, in which families take turns."""
        training = self.training
        families: dict[str, list[ReplaySample]] = {}
        for sample in rng.sample(training, len(training)):
            families.setdefault(sample.situation.family, []).append(sample)
        return [one for turn in zip_longest(*families.values()) for one in turn if one][:BATCH]

    def forget(self, tenant: str) -> None:
        with self._lock:
            self._waiting = deque((t for t in self._waiting if t.tenant != tenant), MAX_WAITING)
            self.training = tuple(one for one in self.training if one.tenant != tenant)
            self.held_back = tuple(one for one in self.held_back if one.tenant != tenant)
            self._shards = ShardSimulator(self._device)


def _with(
    kept: tuple[ReplaySample, ...], new: ReplaySample, limit: int
) -> tuple[ReplaySample, ...]:
    """The largest family gives up its oldest, so that a flood of one kind leaves the others."""
    samples = [*kept, new]
    if len(samples) > limit:
        sizes = Counter(one.situation.family for one in samples)
        samples.remove(max(samples, key=lambda one: sizes[one.situation.family]))
    return tuple(samples)
