"""Which web pages may use the node, and the headers that tell their browser so."""

import re
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gnusnode.errors import SettingError

# Not the status, the metrics or the operator's commands.
_OPEN_TO_PAGES = ("/v1/", "/api/", "/health")
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://([a-z0-9_*.-]+|\[[0-9a-f:]+\])(:(\d+|\*))?")
_USUAL_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class AllowedOrigins:
    """`api.allowed_origins`. In an origin, `*` stands for one label of the host, or the port."""

    def __init__(self, origins: Sequence[str]) -> None:
        self._patterns = [re.compile(_pattern(origin)) for origin in origins]

    def admit(self, path: str, headers: Headers) -> bool:
        origin = headers.get("origin")
        if origin is None or not path.startswith(_OPEN_TO_PAGES):
            return False
        return any(pattern.fullmatch(origin) for pattern in self._patterns)


class PagesMiddleware:
    """Answers an allowed page's preflight, which has no key, and lets it read any response.

    It leaves `allowed_page` in the request's state, for the `Authenticator`.
    """

    def __init__(self, app: ASGIApp, origins: Callable[[], AllowedOrigins]) -> None:
        self._app = app
        self._origins = origins
        self._with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("Retry-After", "X-Should-Retry"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_http = scope["type"] == "http"
        allowed = is_http and self._origins().admit(scope["path"], Headers(scope=scope))
        scope["state"]["allowed_page"] = allowed
        await (self._with_cors if allowed else self._app)(scope, receive, send)


def _pattern(origin: str) -> str:
    # As a browser writes it, and not as an address bar shows it.
    written = _USUAL_PORT.sub(r"\1\2", origin.strip().lower().removesuffix("/"))
    if not _ORIGIN.fullmatch(written):
        raise SettingError(
            f"api.allowed_origins has {origin!r}. An origin is a scheme, a host and perhaps a "
            "port, with no path, such as http://localhost:3000."
        )
    return ".*" if written == "*" else re.escape(written).replace(r"\*", "[a-z0-9_-]+")
