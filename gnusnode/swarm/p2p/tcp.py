"""Metered TCP sockets for libp2p to upgrade.

Its own transport cannot count bytes, lets a second node listen on a taken port, and stops
accepting for good once a fixed number of peers have ever connected.
"""

import os
import resource
import socket
from collections.abc import Iterator
from dataclasses import replace

import ifaddr
import trio
from libp2p.io.abc import ReadWriteCloser
from libp2p.io.exceptions import ConnectionClosedError

from gnusnode.base.errors import SettingError
from gnusnode.swarm.protocol.address import Address
from gnusnode.swarm.protocol.network import Unreachable
from gnusnode.swarm.traffic_meter import HEADER_BYTES, TrafficMeter, on_the_wire

UNACKNOWLEDGED_MS = 20_000
OPEN_AND_CLOSE_BYTES = 8 * HEADER_BYTES
OTHER_FILES = 400  # that a node may have open: its clients' sockets, strangers', and its stores


class Socket(ReadWriteCloser):
    def __init__(self, stream: trio.SocketStream, meter: TrafficMeter) -> None:
        self._stream = stream
        self._meter = meter
        self._unread = bytearray()
        self._writing = trio.Lock()
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Else a write into a cut link is retried for a quarter of an hour.
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNACKNOWLEDGED_MS)

    async def read(self, n: int | None = None) -> bytes:
        if not self._unread and n != 0:
            try:
                self._unread += await self._stream.receive_some()
            except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
                raise ConnectionClosedError(str(error)) from None
            self._meter.count(received=on_the_wire(len(self._unread)))
            self._enforce_cap()
        data = bytes(self._unread[:n])
        del self._unread[:n]
        return data

    async def write(self, data: bytes) -> None:
        self._enforce_cap(on_the_wire(len(data)))
        self._meter.count(sent=on_the_wire(len(data)))
        try:
            async with self._writing:
                await self._stream.send_all(data)
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            raise ConnectionClosedError(str(error)) from None

    async def close(self) -> None:
        self.abort()

    def abort(self) -> None:
        self._stream.socket.close()

    def get_remote_address(self) -> tuple[str, int] | None:
        try:
            host, port, *_ = self._stream.socket.getpeername()
        except OSError:
            return None
        return host, port

    def _enforce_cap(self, wanted: int = 0) -> None:
        if self._meter.balance < wanted:
            self.abort()
            raise ConnectionClosedError("the monthly cap is reached")


def make_room(connections: int) -> int:
    """How many of them the process can hold. Its soft limit of open files is usually 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = connections + 2 * OTHER_FILES
    if hard != resource.RLIM_INFINITY:
        files = min(files, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return min(connections, max(files - OTHER_FILES, files // 4))


async def connect(address: Address, meter: TrafficMeter) -> Socket:
    meter.count(sent=OPEN_AND_CLOSE_BYTES)
    try:
        return Socket(await trio.open_tcp_stream(address.host, address.port), meter)
    except (socket.gaierror, UnicodeError):
        raise Unreachable(f"the name {address.host} does not resolve") from None
    except OSError as error:
        cause: BaseException | None = error.__cause__
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise Unreachable(_describe(cause if isinstance(cause, OSError) else error)) from None


async def bind(address: Address) -> trio.SocketListener:
    try:
        (listener,) = await trio.open_tcp_listeners(address.port, host=address.host)
    except OSError as error:
        raise SettingError(
            f"Cannot listen on {address}: {_describe(error)}. Change swarm.listen."
        ) from None
    return listener


def reachable_at(address: Address) -> Iterator[Address]:
    """What to tell peers. For 0.0.0.0 that is each interface, and loopback only if it is alone."""
    if not (address.ip and address.ip.is_unspecified):
        yield address
        return
    hosts = [
        each.ip if isinstance(each.ip, str) else each.ip[0]
        for adapter in ifaddr.get_adapters()
        for each in adapter.ips
        if each.is_IPv4 == (address.kind == "ip4")
    ]
    usable = [each for host in hosts if (each := replace(address, host=host)).dialable]
    yield from [each for each in usable if each.ip and not each.ip.is_loopback] or usable


def _describe(error: OSError) -> str:
    return os.strerror(error.errno).lower() if error.errno else str(error)
