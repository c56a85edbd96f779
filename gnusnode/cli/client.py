"""Talks to the daemon over its socket. Only the standard library, so that commands start fast."""

import base64
import http.client
import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from gnusnode.api.http.unix_socket import address_of
from gnusnode.constants import Json
from gnusnode.errors import GnusError
from gnusnode.home import Home

SYSTEM_SOCKET = Path("/run/gnusnode/gnusnode.sock")
SYSTEM_HOME = Path("/var/lib/gnusnode")
TIMEOUT_S = 600
CHUNK_BYTES = 1_000_000  # of a file, so that each fits in a request

Sender = Callable[[str, Json], Json]  # runs an operator command


class NoNode(GnusError):
    """No daemon listens on the home's socket."""


def get(home: Home, path: str) -> Json:
    with exchange(home, "GET", path) as response:
        return _read(response)


def call(home: Home, name: str, arguments: Json | None = None) -> Json:
    """Run one of the daemon's operator commands, such as `vtg/stats`."""
    with exchange(home, "POST", f"/gnus/v1/{name}", json.dumps(arguments or {}).encode()) as reply:
        return _read(reply)


def upload(send: Sender, name: str, arguments: Json, data: bytes) -> Json:
    """Run an operator command that takes a file, which goes in chunks."""
    for offset in range(0, len(data) or 1, CHUNK_BYTES):
        chunk = base64.b64encode(data[offset : offset + CHUNK_BYTES]).decode()
        reply = send(name, arguments | {"offset": offset, "size": len(data), "data": chunk})
    return reply


def events(home: Home, path: str, body: Json) -> Iterator[Json]:
    """The chunks of a streamed answer."""
    with exchange(home, "POST", path, json.dumps(body).encode()) as response:
        if response.status != http.client.OK:
            _read(response)
        for line in response:
            if line.strip() == b"data: [DONE]":
                return
            if line.startswith(b"data: "):
                yield _unless_error(json.loads(line.removeprefix(b"data: ")))
        raise GnusError("The node stopped before it finished the answer.")


@contextmanager
def exchange(
    home: Home, method: str, path: str, body: bytes | None = None
) -> Iterator[http.client.HTTPResponse]:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("GNUS_API_KEY"):
        headers["Authorization"] = f"Bearer {key.strip()}"
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = _connect(find_socket(home))
        try:
            connection.request(method, path, body, headers)
            yield connection.getresponse()
        except (ConnectionError, TimeoutError, http.client.HTTPException) as error:
            raise GnusError(f"The node did not answer: {error}.") from None


def find_socket(home: Home) -> Path:
    """The home's socket; or the system service's, if no home was chosen and ours has none."""
    # os.path, since Path.exists raises where a folder is closed to us.
    if _unchosen(home) and not os.path.exists(home.socket) and os.path.exists(SYSTEM_SOCKET.parent):  # noqa: PTH110
        return SYSTEM_SOCKET
    return home.socket


def refuse_if_service_stopped(home: Home) -> None:
    """For a command that would go on without a node, and so change the wrong home."""
    if _unchosen(home) and os.path.exists(SYSTEM_HOME):  # noqa: PTH110
        raise GnusError(
            "The system service is not running. Start it with `systemctl start gnusnode`, or set "
            f"GNUSNODE_HOME={home.path} if you mean that home."
        )


def _unchosen(home: Home) -> bool:
    return "GNUSNODE_HOME" not in os.environ and home == Home.find()


def _connect(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(TIMEOUT_S)
    try:
        with address_of(path) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            raise NoNode(f"No node at {path}. Start one with `gnusnode run`.") from None
        hint = " Join the socket's group, or use sudo." * isinstance(error, PermissionError)
        raise GnusError(f"Cannot reach the node at {path}: {error.strerror}.{hint}") from None
    return connection


def _read(response: http.client.HTTPResponse) -> Json:
    try:
        return _unless_error(json.loads(response.read()))
    except ValueError:
        raise GnusError(f"The node answered {response.status}, and not in JSON.") from None


def _unless_error(reply: Json) -> Json:
    if isinstance(error := reply.get("error"), dict):
        raise GnusError(error["message"])
    return reply
