"""Where members can be reached, kept across restarts, and when to try each again."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gnusnode.home import Home, VersionedJsonFile
from gnusnode.limits import LruDict
from gnusnode.swarm.protocol.address import Address, from_peer
from gnusnode.swarm.protocol.identity import public_key_of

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

    def __init__(self, home: Home, bootstrap: Iterable[Address], metered: bool = False) -> None:
        self.bootstrap: dict[str, tuple[Address, ...]] = {}
        # Those that signed an announcement, with or without an address. Revocation needs all.
        self.members: LruDict[str, tuple[Address, ...]] = LruDict()
        self.dial_failures: LruDict[str, DialFailure] = LruDict()
        self._suggested: LruDict[str, tuple[Address, ...]] = LruDict(MAX_LEADS)
        self._record = VersionedJsonFile(home.path / "peers.json", 1)
        self._bootstrap_s = LAST_METERED_BOOTSTRAP_RETRY_S if metered else LAST_BOOTSTRAP_RETRY_S
        for address in bootstrap:
            assert address.peer
            self.bootstrap[address.peer] = (*self.bootstrap.get(address.peer, ()), address)
        self._load()
        self._unsaved = False

    def addresses(self, peer_id: str) -> tuple[Address, ...]:
        """Configured addresses first, then the peer's own, then third parties'; relays last."""
        tables = (self.bootstrap, self.members, self._suggested)
        found = [replace(each, peer=peer_id) for table in tables for each in table.get(peer_id, ())]
        return tuple(sorted(dict.fromkeys(found), key=lambda each: each.relay is not None))

    def remember(self, peer_id: str, addresses: tuple[Address, ...]) -> None:
        if self.members.get(peer_id) != addresses:
            self._unsaved = True
            self.dial_failures.pop(peer_id, None)
        self.members[peer_id] = addresses

    def suggest(self, peer_id: str, addresses: tuple[Address, ...]) -> None:
        if addresses:
            self._suggested[peer_id] = addresses

    def forget(self, peer_id: str) -> None:
        self._unsaved |= self.members.pop(peer_id, None) is not None
        self._suggested.pop(peer_id, None)

    def reachable(self) -> list[str]:
        tables = (self.bootstrap, self.members, self._suggested)
        return list(dict.fromkeys(peer for each in tables for peer, at in each.items() if at))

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

    def save(self) -> None:
        if self._unsaved:
            members = {peer: list(map(str, at)) for peer, at in self.members.items()}
            self._unsaved = not self._record.write({"members": members})

    def _load(self) -> None:
        try:
            for peer_id, texts in (self._record.read() or {}).get("members", {}).items():
                public_key_of(peer_id)
                self.members[peer_id] = from_peer(texts)
        except (AttributeError, TypeError, ValueError):
            pass  # the rest is learned again from peers
