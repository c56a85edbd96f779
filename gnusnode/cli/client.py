"""The operator's channel to a node: its daemon's socket, or `offline` if no daemon runs.

It imports only the standard library until then, so that commands start fast.
"""

import http.client
import json
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, BinaryIO, ParamSpec, TypeVar

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import GnusError, first_error
from gnusnode.base.home import Home, write_output
from gnusnode.inference.api.http.unix_socket import address_of
from gnusnode.inference.model.progress import Progress, unreported

SYSTEM_SOCKET = Path("/run/gnusnode/gnusnode.sock")
SYSTEM_HOME = Path("/var/lib/gnusnode")
TIMEOUT_S = 600
RETRY_S = 0.2

_WORK_OFFLINE = ("vtg/", "specialist/", "model/", "feedback/")

Overrides = Sequence[str] | None  # settings from `--set`, which apply only if no daemon runs
P = ParamSpec("P")
T = TypeVar("T")


class NoNode(GnusError):
    """No daemon listens on the home's socket."""


class NodeStarting(GnusError):
    """The daemon listens, and has yet to load its model."""


def _once_started(request: Callable[P, T]) -> Callable[P, T]:
    """A node that is starting has done nothing with a request, so it is safe to repeat."""

    @wraps(request)
    def waiting(*arguments: P.args, **options: P.kwargs) -> T:
        with suppress(NodeStarting):
            return request(*arguments, **options)
        sys.stderr.write("Waiting for the node to start.\n")
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            time.sleep(RETRY_S)
            with suppress(NodeStarting):
                return request(*arguments, **options)
        return request(*arguments, **options)

    return waiting


def get(home: Home, path: str) -> Json:
    with exchange(home, "GET", path) as response:
        return _read(response)


@_once_started
def fleet_now(home: Home) -> Json:
    """The fleet's list, for which every device is asked, whatever its traffic cap."""
    return get(home, "/gnus/v1/fleet?fresh")


@_once_started
def call(home: Home, name: str, arguments: Json | None = None, overrides: Overrides = ()) -> Json:
    """Run an operator command, such as `vtg/stats`."""
    body = json.dumps(arguments or {}).encode()
    with _or_offline(name), exchange(home, "POST", f"/gnus/v1/{name}", body) as response:
        return _read(response)
    return dict(_run_offline(home, overrides, name, arguments or {}))


@_once_started
def upload(
    home: Home,
    name: str,
    arguments: Json,
    file: BinaryIO,
    overrides: Overrides = (),
    progress: Progress = unreported,
) -> Json:
    """Run an operator command that takes a file."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)

    def chunks() -> Iterator[bytes]:
        while data := file.read(min(MB, size - file.tell())):
            yield data
            progress("Handing the file to the node", file.tell(), size)

    headers = {"Content-Length": str(size), "Gnus-Arguments": json.dumps(arguments)}
    with _or_offline(name), exchange(home, "PUT", f"/gnus/v1/{name}", chunks(), headers) as reply:
        return _read(reply)
    from gnusnode.inference.api.backend import Upload

    async def arriving() -> AsyncIterator[bytes]:
        for data in chunks():
            yield data

    arguments = arguments | {"upload": Upload(size, arriving())}
    return dict(_run_offline(home, overrides, name, arguments))


@_once_started
def download(home: Home, name: str, arguments: Json, path: Path, overrides: Overrides = ()) -> Json:
    """Run an operator command that gives a file, and write that to `path`."""
    body = json.dumps(arguments).encode()
    with _or_offline(name), exchange(home, "POST", f"/gnus/v1/{name}", body) as response:
        if response.status != http.client.OK:
            _read(response)
        write_output(path, iter(partial(response.read, MB), b""))
        return dict(json.loads(response.headers["Gnus-Reply"]))
    result = _run_offline(home, overrides, name, arguments)
    write_output(path, result.chunks())
    return dict(result.reply)


@contextmanager
def downloaded(
    home: Home, name: str, arguments: Json, overrides: Overrides = ()
) -> Iterator[tuple[BinaryIO, Json]]:
    """The file that a command gives, in a private folder until the block ends, and its reply."""
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "download")
        reply = download(home, name, arguments, path, overrides)
        with path.open("rb") as file:
            yield file, reply


@_once_started
def chat(home: Home, body: Json, show: Callable[[Json], None], overrides: Overrides = ()) -> bool:
    """Show each chunk of a streamed answer. Returns whether a daemon gave it."""
    request = json.dumps(body).encode()
    with suppress(NoNode), exchange(home, "POST", "/v1/chat/completions", request) as response:
        if response.status != http.client.OK:
            _read(response)
        for line in response:
            if line.strip() == b"data: [DONE]":
                return True
            if line.startswith(b"data: "):
                show(_unless_error(json.loads(line.removeprefix(b"data: "))))
        raise GnusError("The node stopped before it finished the answer.")
    import trio

    from gnusnode.cli import offline

    trio.run(offline.chat, home, overrides or (), body, show)
    return False


def _or_offline(name: str) -> suppress:
    """Where no daemon runs, leave the block, if the command can do without one."""
    ignored = [NoNode] if name.startswith(_WORK_OFFLINE) else []
    return suppress(*ignored)


def _run_offline(home: Home, overrides: Overrides, name: str, arguments: Json) -> Any:
    import trio

    from gnusnode.cli import offline

    try:
        return trio.run(offline.run_command, home, overrides or (), name, arguments)
    except ExceptionGroup as group:  # Callers catch the same errors as a daemon would give.
        raise first_error(group) or group from None


@contextmanager
def exchange(
    home: Home,
    method: str,
    path: str,
    body: bytes | Iterable[bytes] | None = None,
    more_headers: Mapping[str, str] | None = None,
) -> Iterator[http.client.HTTPResponse]:
    headers = {"Content-Type": "application/json", **(more_headers or {})}
    if key := os.environ.get("GNUS_API_KEY"):
        headers["Authorization"] = f"Bearer {key.strip()}"
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = _connect(home)
        try:
            with suppress(BrokenPipeError):  # A refusal may come before the whole body has gone.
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


def refuse_beside_service(home: Home, cause: str) -> None:
    """On a device with the system service, a command that names no home means the service's."""
    if _unchosen(home) and os.path.exists(SYSTEM_HOME):  # noqa: PTH110
        raise GnusError(f"{cause}, or set GNUSNODE_HOME={home.path} if you mean that home.")


def _unchosen(home: Home) -> bool:
    return not os.environ.get("GNUSNODE_HOME") and home == Home.find()


def _connect(home: Home) -> socket.socket:
    path, connection = find_socket(home), socket.socket(socket.AF_UNIX)
    connection.settimeout(TIMEOUT_S)
    try:
        with address_of(path) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            refuse_beside_service(
                home, "The system service is not running. Start it with `systemctl start gnusnode`"
            )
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
        raise (NodeStarting if error.get("code") == "starting" else GnusError)(error["message"])
    return reply
