"""The socket and the optional port, and HTTP on each connection that they accept."""

import grp
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import structlog
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp

from gnusnode.base import failures
from gnusnode.base.errors import SettingError, explained
from gnusnode.base.home import Home
from gnusnode.inference.api.http.auth import ConnectionOrigin, is_loopback
from gnusnode.inference.api.http.unix_socket import address_of, too_long
from gnusnode.inference.api.settings import ApiSettings

log = structlog.get_logger()

MAX_CONNECTIONS = 256
IDLE_S = 75
STALLED_READER_S = 30


@contextmanager
def open_socket(home: Home, settings: ApiSettings) -> Iterator[socket.socket]:
    path = settings.socket or home.socket
    group = _group_id(settings.group) if settings.group else None
    with socket.socket(socket.AF_UNIX) as listener:
        with explained(f"Cannot listen at {path}", SettingError):
            _bind(listener, path)
            # Nobody can connect before `listen`, so there is no moment at which it is too open.
            path.chmod(0o600 if group is None else 0o660)
            os.chown(path, -1, -1 if group is None else group)
            listener.listen(MAX_CONNECTIONS)
        if too_long(path):
            log.warning("only gnusnode's commands reach so long a path", set="api.socket")
        if path != home.socket:
            with suppress(OSError):  # the home may be read-only; the link is only a convenience
                home.socket.unlink(missing_ok=True)
                home.socket.symlink_to(path.absolute())
        try:
            yield listener
        finally:
            with suppress(OSError):
                path.unlink(missing_ok=True)
                home.socket.unlink(missing_ok=True)


def open_port(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with explained(f"Cannot listen on api.host {host}, api.port {port}", SettingError):
        return socket.create_server((host.strip("[]"), port), family=family)


def _bind(listener: socket.socket, path: Path) -> None:
    with address_of(path) as address:
        if path.is_symlink() or path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(address) == 0:
                    raise SettingError(f"Another server listens at {path}. Stop it first.")
            path.unlink()
        listener.bind(address)


def _group_id(name: str) -> int:
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        raise SettingError(f"api.group is {name!r}, and there is no such group.") from None


class ConnectionServer:
    """Hypercorn's protocol under an accept loop of our own, which bounds what its own does not:
    the number of connections, and the wait for a client that has stopped reading.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = ASGIWrapper(cast(Any, app))
        self._config = Config()
        self._config.errorlog = None
        self._config.include_server_header = False
        self._config.keep_alive_timeout = IDLE_S
        self._context = WorkerContext(None)
        self._accepting: list[trio.CancelScope] = []
        self._served: list[trio.Event] = []

    async def serve(self, listener: socket.socket) -> None:
        """Until `finish` is called and the last connection has closed."""
        places = trio.CapacityLimiter(MAX_CONNECTIONS)
        accepting, served = trio.CancelScope(), trio.Event()
        self._accepting.append(accepting)
        self._served.append(served)

        async def converse(stream: trio.SocketStream) -> None:
            if places.available_tokens:
                async with places:
                    await self._converse(stream)

        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
        async with trio.open_nursery() as connections:
            with accepting:
                await trio.serve_listeners(converse, listeners, handler_nursery=connections)
        served.set()

    async def finish(self) -> None:
        """Accept no more, close idle connections, and wait for the others' responses."""
        for accepting in self._accepting:
            accepting.cancel()
        await self._context.terminated.set()
        for served in self._served:
            await served.wait()

    async def _converse(self, stream: trio.SocketStream) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_close_when_cancelled, stream)
            try:
                state = ConnectionState({"origin": _origin_of(stream)})
                connection = cast(Any, _Connection(stream, nursery.cancel_scope))
                await TCPServer(self._app, self._config, self._context, state, connection).run()
            except Exception as error:  # one connection must never end the node
                failures.record("a connection", error)
            nursery.cancel_scope.cancel()


class _Connection:
    """A stream that ends its conversation when the client has left, or has stopped reading."""

    def __init__(self, stream: trio.SocketStream, conversation: trio.CancelScope) -> None:
        self._stream = stream
        self._conversation = conversation

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def receive_some(self, limit: int) -> bytes:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            if data := await self._stream.receive_some(limit):
                return data
        # Hypercorn would keep the descriptor until its idle timer ran out.
        self._conversation.cancel()
        return b""

    async def send_all(self, data: bytes) -> None:
        with trio.move_on_after(STALLED_READER_S):
            return await self._stream.send_all(data)
        self._stream.socket.close()
        raise trio.BrokenResourceError


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Hypercorn shields its writes, so only closing the socket ends one that is stuck."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()


def _origin_of(stream: trio.SocketStream) -> ConnectionOrigin:
    if stream.socket.family != socket.AF_UNIX:
        return ConnectionOrigin(
            "loopback" if is_loopback(stream.socket.getsockname()[0]) else "network"
        )
    layout = struct.Struct("iII")
    _, user, _ = layout.unpack(
        stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    )
    return ConnectionOrigin("socket", operator=user in (0, os.geteuid()))
