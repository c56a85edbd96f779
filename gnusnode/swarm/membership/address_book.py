"""Where to dial a peer, and when to try it again. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gnusnode.base.limits import LruDict
from gnusnode.swarm.membership.roster import Roster
from gnusnode.swarm.protocol.address import Address

MAX_LEADS = 256
FIRST_RETRY_S = 0.5
# A retry waits this share of the time for which the peer has been away. So a short outage heals
# at once, and a peer that is gone for good soon costs next to nothing.
RETRY_SHARE = 1 / 8
LAST_RETRY_S = 3600.0
LAST_BOOTSTRAP_RETRY_S = 15.0
LAST_METERED_BOOTSTRAP_RETRY_S = 300.0  # every 15 s would cost 70 MB a month


@dataclass(frozen=True)
class DialFailure:
    since: float
    retry_at: float
    cause: str


class AddressBook:
    """Peers' addresses by source, and the backoff after failed dials."""

    def __init__(self, roster: Roster, bootstrap: Iterable[Address], metered: bool = False) -> None:
        self.bootstrap: dict[str, tuple[Address, ...]] = {}
        self.dial_failures: LruDict[str, DialFailure] = LruDict()
        self._suggested: LruDict[str, tuple[Address, ...]] = LruDict(MAX_LEADS)
        self._roster = roster
        self._bootstrap_s = LAST_METERED_BOOTSTRAP_RETRY_S if metered else LAST_BOOTSTRAP_RETRY_S
        for address in bootstrap:
            assert address.peer
            self.bootstrap[address.peer] = (*self.bootstrap.get(address.peer, ()), address)

    def addresses(self, peer_id: str) -> tuple[Address, ...]:
        """Configured addresses first, then the peer's own, then third parties'; relays last."""
        known = self.bootstrap.get(peer_id, ()) + self._roster.addresses(peer_id)
        found = [replace(each, peer=peer_id) for each in known + self._suggested.get(peer_id, ())]
        return tuple(sorted(dict.fromkeys(found), key=lambda each: each.relay is not None))

    def suggest(self, peer_id: str, addresses: tuple[Address, ...]) -> None:
        if addresses:
            self._suggested[peer_id] = addresses

    def reachable(self) -> list[str]:
        members = (peer for peer, each in self._roster.members.items() if each.addresses)
        return list(dict.fromkeys((*self.bootstrap, *members, *self._suggested)))

    def retry_at(self, peer_id: str) -> float:
        failure = self.dial_failures.get(peer_id)
        return failure.retry_at if failure else float("-inf")

    def missed(self, peer_id: str, cause: str, now: float, wait_s: float = FIRST_RETRY_S) -> bool:
        """Schedules the next dial. Returns whether the cause has changed."""
        before = self.dial_failures.get(peer_id, DialFailure(now, now, ""))
        last = self._bootstrap_s if peer_id in self.bootstrap else LAST_RETRY_S
        wait_s = max(wait_s, min(last, (now - before.since) * RETRY_SHARE))
        self.dial_failures[peer_id] = DialFailure(
            before.since, max(before.retry_at, now + wait_s), cause
        )
        return cause != before.cause
