"""`gnusnode dashboard`: a loopback port for the status page, as browsers cannot use a socket.

Every user of the machine can reach the port, and can read the link in the browser's command line.
So the link works once, and redirects to a secret path. A cookie would not do: browsers send it to
every port of the host.
"""

import json
import secrets
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated

import typer

from gnusnode.base.errors import GnusError, explained
from gnusnode.base.home import Home
from gnusnode.cli.client import NoNode, exchange, get
from gnusnode.cli.options import HomeOption

MAX_BODY_BYTES = 1_000_000
# What the page needs. Operator commands are not among them.
_ROUTES = {
    "GET": {"", "page.css", "page.js", "common.js", "fleet.js", "gnus/v1/status", "gnus/v1/fleet"},
    "POST": {"v1/chat/completions"},
}
_HEADERS = ("Content-Type", "Content-Security-Policy", "Referrer-Policy", "X-Content-Type-Options")


def dashboard(
    home: HomeOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Default: any free port.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page, or only print its link.")] = True,
) -> None:
    """Open the daemon's status page, through a loopback port that lasts until Ctrl-C."""
    import webbrowser

    place = Home.find(home)
    get(place, "/gnus/v1/status")
    with DashboardProxy(place, port) as proxy, suppress(KeyboardInterrupt):
        typer.echo(proxy.link)
        typer.echo("The link works once. Ctrl-C closes the page's way to the node.", err=True)
        if browser:  # a text-mode browser does not return until it quits
            threading.Thread(target=webbrowser.open, args=(proxy.link,), daemon=True).start()
        proxy.serve_forever()


class DashboardProxy(ThreadingHTTPServer):
    """An HTTP proxy from a loopback port to the daemon's socket."""

    def __init__(self, home: Home, port: int) -> None:
        with explained(f"Cannot listen on port {port}", GnusError):
            super().__init__(("127.0.0.1", port), _Handler)
        self.home = home
        self.session = secrets.token_urlsafe(16)
        self._token = secrets.token_urlsafe(16)
        self._spent = threading.Lock()
        self.link = f"http://127.0.0.1:{self.server_port}/{self._token}"

    def redeem(self, token: str) -> bool:
        return _same(token, self._token) and self._spent.acquire(blocking=False)


class _Handler(BaseHTTPRequestHandler):
    server: DashboardProxy
    timeout = 30

    def do_GET(self) -> None:
        secret, _, route = self.path.removeprefix("/").partition("/")
        length = self.headers.get("Content-Length", "0")
        if self.server.redeem(secret):
            self.send_response(HTTPStatus.SEE_OTHER)
            self.send_header("Location", f"/{self.server.session}/")
            self.end_headers()
        elif not _same(secret, self.server.session):
            self.send_error(HTTPStatus.FORBIDDEN, explain="Run gnusnode dashboard for a new link")
        elif route not in _ROUTES[self.command]:
            self.send_error(HTTPStatus.NOT_FOUND)
        elif not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        else:
            try:
                self._forward(route, self.rfile.read(int(length)))
            except GnusError as error:
                with suppress(OSError):  # it may be the browser that has gone
                    self._blame_node(error)

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Paths hold the secret, so nothing is logged."""

    def _blame_node(self, error: GnusError) -> None:
        """In the node's own shape of error, by which the page tells it from this proxy's."""
        message = "The node is not running." if isinstance(error, NoNode) else str(error)
        self.send_response(HTTPStatus.BAD_GATEWAY)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"message": message}}).encode())

    def _forward(self, route: str, body: bytes) -> None:
        with exchange(self.server.home, self.command, f"/{route}", body or None) as response:
            self.send_response(response.status)
            self.send_header("Cache-Control", "no-store")
            for name in _HEADERS:
                if value := response.getheader(name):
                    self.send_header(name, value)
            self.end_headers()
            while data := response.read1():
                self.wfile.write(data)


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(), secret.encode())
