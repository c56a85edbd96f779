"""Which peer to ask for which chunk, and which chunks to give. No I/O.

1. A holder sends each chunk to `SHARE` peers. Until then the chunk is *spare*. So however many
   nodes fetch a file together, they get most of it from each other.
2. A fetcher takes spare chunks in random order, so that fetchers soon hold different ones.
3. One that has received nothing for `PATIENCE_S` insists on the chunks that nobody has spare, and
   asks a second source for those that a first is slow to send.
4. A source that was of no use rests, for twice as long each time.
5. More chunks are under way at once while they come quickly, and fewer when they do not. Sources
   take turns, so slow ones cannot keep a quick one out.
6. A chunk comes in pieces of a second or two. So a slow link meets no timeout, and a manifest or a
   question never waits on it behind a whole chunk.

A set of chunks is an integer with one bit for each.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from gnusnode.base.limits import Backoff, LruDict

SHARE = 2
MAX_SOURCES = 8  # at once
FIRST_WINDOW = 2  # chunks under way at once
SLOW_S = 10.0  # for one chunk
CHUNK_S = 300.0  # the longest that one may take, however steadily it comes
MIN_PIECE, FIRST_PIECE, MAX_PIECE = 1 << 12, 1 << 13, 1 << 19  # bytes
PIECE_S = 1.0  # beyond a round trip. Pieces double while they take less, and halve at twice this
PATIENCE_S = 2.0
LINGER_S = 5.0  # with a source that has nothing of use, since it may be fetching too
STUCK_S = 5.0  # without a chunk. Then members that are not neighbours are tried too
FIRST_REST_S, LAST_REST_S = 0.25, 300.0


class Rations:
    """How often this node has sent each chunk of one file."""

    def __init__(self) -> None:
        self.used_up = 0
        self._sent: Counter[int] = Counter()

    def grant(self, chunk: int, insist: bool) -> bool:
        if self._sent[chunk] >= SHARE and not insist:
            return False
        self._sent[chunk] += 1
        if self._sent[chunk] >= SHARE:
            self.used_up |= 1 << chunk
        return True


@dataclass
class _Source:
    useful_at: float
    held: int = 0
    spare: int = 0
    asked: int = 0  # the chunk that it is sending
    asked_at: float = 0
    piece: int = FIRST_PIECE
    piece_at: float = -math.inf


class FetchSchedule:
    """One node's fetch of one file."""

    def __init__(self, clock: Callable[[], float], random: Random) -> None:
        self._clock, self._random = clock, random
        self._sources: dict[str, _Source] = {}
        self._rests: LruDict[str, tuple[float, Backoff]] = LruDict()  # until when, and the next
        self._progress_at = clock()
        self._impatient = False
        self._window = FIRST_WINDOW
        self._untried = 0  # neighbours for which there was no room
        self._line: list[str] = []  # the sources that wait for room in the window

    @property
    def idle_s(self) -> float:
        """Pieces count as progress until their source is dismissed."""
        pieces_at = (each.piece_at for each in self._sources.values())
        return self._clock() - max([self._progress_at, *pieces_at])

    @property
    def stuck(self) -> bool:
        return self.idle_s >= STUCK_S and not self._under_way

    def takes_turn(self, peer: str, lacking: int) -> bool:
        """Whether this source may be asked now. If not, it keeps its place in the line."""
        if peer not in self._line:
            self._line.append(peer)
        if self._line.index(peer) < self._window - self._under_way:
            self._line.remove(peer)
            return True
        if self._sources[peer].held & lacking:
            self._sources[peer].useful_at = self._clock()
        return False

    def recruit(self, neighbours: Sequence[str], others: Sequence[str]) -> list[str]:
        """The peers to start on now. One of `others` must be dialled, so they come one by one."""
        now = self._clock()

        def some(peers: Sequence[str], count: int) -> list[str]:
            rested = (peer for peer in peers if self._rests.get(peer, (0,))[0] <= now)
            free = [peer for peer in rested if peer not in self._sources]
            self._random.shuffle(free)
            return sorted(free, key=self._rests.__contains__)[:count]  # the untried first

        room = MAX_SOURCES - len(self._sources)
        chosen = some(neighbours, room)
        if self.stuck and len(chosen) < room:
            chosen += some(others, 1)
        self._sources |= {peer: _Source(now) for peer in chosen}
        self._untried = len({*neighbours} - self._sources.keys() - self._rests.keys())
        return chosen

    def heard(self, peer: str, held: int, spare: int) -> None:
        source = self._sources[peer]
        source.held, source.spare, source.asked = held, spare & held, 0

    def choose(self, peer: str, lacking: int) -> tuple[int, bool] | None:
        """The chunk to ask this source for, and whether to insist."""
        now, source = self._clock(), self._sources[peer]
        self._impatient |= now - self._progress_at >= PATIENCE_S
        under_way = spare_elsewhere = 0
        for other in self._sources.values():
            if not (other.asked and now - other.asked_at >= PATIENCE_S):
                under_way |= other.asked
                spare_elsewhere |= other.spare if other is not source else 0
        wanted = lacking & ~under_way
        scarce = wanted & ~spare_elsewhere
        options = scarce & source.spare or wanted & source.spare
        if insist := not options and self._impatient:
            options = scarce & source.held
        if not options:
            return None
        chunk = _any_bit(options, self._random)
        source.asked, source.asked_at = 1 << chunk, now
        return chunk, insist

    def piece(self, peer: str) -> int:
        """How many bytes to ask this source for at once."""
        return self._sources[peer].piece

    def received_piece(self, peer: str, size: int, took_s: float) -> None:
        source = self._sources[peer]
        source.piece_at = self._clock()
        if took_s > 2 * PIECE_S:
            source.piece = max(source.piece // 2, MIN_PIECE)
        elif took_s < PIECE_S and size == source.piece:
            source.piece = min(2 * source.piece, MAX_PIECE)

    def received(self, peer: str) -> None:
        self._progress_at = self._sources[peer].useful_at = self._clock()
        self._rests.pop(peer, None)
        if self._sources[peer].asked and not self._slow_down(peer):
            self._window = min(self._window + 1, MAX_SOURCES)

    def worth_keeping(self, peer: str) -> bool:
        """A hub must not linger over each of its devices while it looks for the one holder."""
        source = self._sources[peer]
        if self._untried and not source.held:
            return False
        return self._clock() - source.useful_at < LINGER_S

    def dismiss(self, peer: str, lied: bool = False) -> None:
        self._slow_down(peer)
        del self._sources[peer]
        if peer in self._line:
            self._line.remove(peer)
        _, rests = self._rests.get(peer, (0, Backoff(FIRST_REST_S, LAST_REST_S)))
        if lied:
            rests = Backoff(LAST_REST_S, LAST_REST_S)
        self._rests[peer] = self._clock() + rests.next_s(), rests

    def rejoined(self, peer: str) -> None:
        self._rests.pop(peer, None)

    @property
    def _under_way(self) -> int:
        return sum(bool(each.asked) for each in self._sources.values())

    def _slow_down(self, peer: str) -> bool:
        source = self._sources[peer]
        if slow := bool(source.asked) and self._clock() - source.asked_at > SLOW_S:
            self._window = max(1, self._window // 2)
        return slow


def _any_bit(bits: int, random: Random) -> int:
    """The first one at or after a random place."""
    start = random.randrange(bits.bit_length())
    rest = bits >> start
    return start + (rest & -rest).bit_length() - 1
