"""What this node knows first hand of how busy and how fast each node is. No I/O."""

from collections import deque
from dataclasses import dataclass, field

from gnusnode.limits import LruDict
from gnusnode.policy.outcome import SpeculationStats

GOSSIP_LAG_S = 4.0
MAX_NODES = 256
TOKEN_MS = (1.0, 1000.0)  # a peer reports its own speed, and is believed this far


@dataclass
class Load:
    running: int = 0  # jobs that this node gave it
    token_ms: float | None = None
    answered: bool = False
    backoff_until: float = 0.0
    ended: deque[float] = field(default_factory=lambda: deque(maxlen=64))

    def estimate(self, advertised: int, now: float) -> int:
        """A profile is seconds old: it lacks the jobs just sent, and still has those just done."""
        stale = sum(now - when < GOSSIP_LAG_S for when in self.ended)
        return max(self.running, advertised - stale)

    def learn_speed(self, account: SpeculationStats) -> None:
        if account.tokens > 1 and account.plain_ms > 0:
            low, high = TOKEN_MS
            seen = min(max(account.plain_ms / (account.tokens - 1), low), high)
            self.token_ms = seen if self.token_ms is None else 0.8 * self.token_ms + 0.2 * seen


class Loads:
    def __init__(self) -> None:
        self.local = Load()
        self._peers: LruDict[str, Load] = LruDict(MAX_NODES)

    def of(self, peer_id: str | None) -> Load:
        if peer_id is None:
            return self.local
        load = self._peers[peer_id] = self._peers.get(peer_id, Load())
        return load
