"""The multiaddrs that a node understands: TCP, directly or through one relay."""

import ipaddress
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from gnusnode.base.errors import SettingError
from gnusnode.swarm.protocol.identity import public_key_of

MAX_ADDRESSES = 6  # for one peer

_SHAPE = re.compile(
    r"/(?P<kind>ip4|ip6|dns|dns4|dns6)/(?P<host>[\w.:-]{1,253})/tcp/(?P<port>\d{1,5})"
    r"(?:/p2p/(?P<relay>\w{1,64})/p2p-circuit)?(?:/p2p/(?P<peer>\w{1,64}))?/?",
    re.ASCII,
)


@dataclass(frozen=True)
class Address:
    kind: str
    host: str
    port: int
    relay: str | None = None  # if set, the host and port are this relay's
    peer: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Raises ValueError, with the cause."""
        parts = _SHAPE.fullmatch(text)
        if not parts:
            raise ValueError("it is not of the form /ip4/HOST/tcp/PORT, or /ip6 or /dns4 likewise")
        address = cls(parts["kind"], parts["host"], int(parts["port"]), *parts.group(4, 5))
        if address.port > 65535:
            raise ValueError("ports end at 65535")
        if address.ip and address.kind != f"ip{address.ip.version}":
            raise ValueError(f"{address.host} is not an {address.kind} address")
        for peer_id in filter(None, (address.relay, address.peer)):
            public_key_of(peer_id)
        return address

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        return ipaddress.ip_address(self.host) if self.kind.startswith("ip") else None

    @property
    def dialable(self) -> bool:
        ip = self.ip
        odd = ip is not None and (ip.is_unspecified or ip.is_multicast or ip.is_link_local)
        return self.port > 0 and not odd

    def __str__(self) -> str:
        relay = f"/p2p/{self.relay}/p2p-circuit" if self.relay else ""
        peer = f"/p2p/{self.peer}" if self.peer else ""
        return f"/{self.kind}/{self.host}/tcp/{self.port}{relay}{peer}"


def from_setting(key: str, text: str) -> Address:
    try:
        address = Address.parse(text)
        if key == "bootstrap" and not address.peer:
            raise ValueError("it must end in /p2p/ID, as `gnusnode swarm invite` prints it")
        if key == "listen" and (address.ip is None or address.relay):
            raise ValueError("a node listens on an /ip4 or /ip6 address")
        if key != "listen" and address.port == 0:
            raise ValueError("nobody can dial port 0")
    except ValueError as error:
        raise SettingError(f"swarm.{key} cannot be {text!r}: {error}.") from None
    return address


def from_peer(texts: Iterable[str]) -> tuple[Address, ...]:
    """Those that are worth dialling. A later release may send kinds that this one cannot use."""
    addresses = []
    for text in texts:
        with suppress(ValueError):
            addresses.append(Address.parse(text))
    return tuple(each for each in addresses if each.dialable)[:MAX_ADDRESSES]
