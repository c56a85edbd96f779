"""Who may send requests: from which hosts and web pages, and for which tenants."""

import hashlib
import ipaddress
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import structlog
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.errors import Forbidden, SettingError, explained
from gnusnode.base.tenants import TenantSettings
from gnusnode.inference.api.http.errors import Unauthorized
from gnusnode.inference.api.settings import ApiSettings

log = structlog.get_logger()

NO_KEY = "none"  # OpenAI's clients insist on sending some key
_COMMENT = re.compile(r"(^|\s)(#|// |; ).*")
_SEPARATOR = re.compile(r"""[\s"',]""")
# Not the status, the metrics or the operator's commands.
_OPEN_TO_PAGES = ("/v1/", "/api/", "/health")
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://([a-z0-9_*.-]+|\[[0-9a-f:]+\])(:(\d+|\*))?")
_USUAL_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


@dataclass(frozen=True)
class ConnectionOrigin:
    """How a connection came in."""

    kind: Literal["socket", "loopback", "network"]
    operator: bool = False  # the node's own user, or root


@dataclass(frozen=True)
class Caller:
    """Whoever sent a request, once authenticated."""

    origin: ConnectionOrigin
    tenants: tuple[str, ...]  # those that it may act for, its usual one first
    has_key: bool = False

    @property
    def sees_all(self) -> bool:
        """A key limits even the operator to its own tenants."""
        return self.origin.operator and not self.has_key

    def sees(self, tenant: str) -> bool:
        """Whether the status may show that tenant."""
        return tenant in self.tenants or self.sees_all

    def tenant(self, named: str | None) -> str:
        if not self.tenants:
            raise Unauthorized("This node serves only requests that have an API key.")
        if named is not None and named not in self.tenants:
            raise Forbidden(
                f"This caller has no right to the tenant {named!r}. Send that tenant's API key.",
                param="gnus.tenant",
            )
        return named or self.tenants[0]


class Authenticator:
    """The API keys, and the rules for requests that have none."""

    def __init__(self, settings: ApiSettings, tenants: Mapping[str, TenantSettings]) -> None:
        tenants = {DEFAULT_TENANT: TenantSettings()} | dict(tenants)
        if settings.tenant not in tenants:
            raise SettingError(f"api.tenant is {settings.tenant!r}; choose from {list(tenants)}.")
        self.allowed_origins = AllowedOrigins(settings.allowed_origins)
        self._allowed_hosts = {_host_name(host.split("://")[-1]) for host in settings.allowed_hosts}
        self._keys: dict[bytes, tuple[str, ...]] = {}
        for name, tenant in tenants.items():
            for key in _read_keys(tenant.api_key_file) if tenant.api_key_file else ():
                self._keys[_digest(key)] = (*self._keys.get(_digest(key), ()), name)
        unlocked = [name for name, tenant in tenants.items() if not tenant.api_key_file]
        self._keyless = () if settings.require_key else (settings.tenant, *unlocked)
        exposed = settings.port is not None and not is_loopback(settings.host)
        if not self._keys and (exposed or settings.require_key):
            cause = f"api.host = {settings.host}" if exposed else "api.require_key"
            raise SettingError(f"{cause} needs API keys. Set tenants.default.api_key_file.")

    def admit(
        self,
        origin: ConnectionOrigin,
        headers: Headers,
        *,
        public: bool,
        allowed_page: bool = False,
    ) -> Caller:
        """A `public` route holds nothing of any tenant's, and needs no key."""
        if origin.kind == "loopback":
            self._refuse_foreign_host(_host_name(headers.get("host", "")))
        if origin.kind != "socket" and not allowed_page:
            _refuse_foreign_page(headers)
        if public:
            return Caller(origin, ())
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else ""
        if tenants := self._keys.get(_digest(key)):
            return Caller(origin, tenants, has_key=True)
        # A mistyped key must not land its text in the node's own tenant.
        if self._keys and key not in ("", NO_KEY):
            raise Unauthorized(f"This node does not know that API key. To send none, use {NO_KEY}.")
        if origin.kind == "network" or (origin.kind == "loopback" and not self._keyless):
            raise Unauthorized("This address needs an API key: `Authorization: Bearer KEY`.")
        return Caller(origin, self._keyless)

    def _refuse_foreign_host(self, host: str) -> None:
        """A page's own name can be made to lead to this port."""
        if not is_loopback(host) and host not in self._allowed_hosts:
            raise Forbidden(
                f"On a loopback port, Host must be localhost, a loopback address or in "
                f"api.allowed_hosts, and not {host[:100]!r}."
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _host_name(host: str) -> str:
    """Without its port."""
    return (host if host.endswith("]") else host.rsplit(":", 1)[0]).lower()


def _refuse_foreign_page(headers: Headers) -> None:
    """A browser lets any page send to this port."""
    foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if foreign or headers.get("origin") not in (None, f"http://{headers.get('host', '')}"):
        raise Forbidden(
            "Web pages from other origins may not use this node, except those in "
            "api.allowed_origins, which may use /v1, /api and /health."
        )


def _read_keys(path: Path) -> set[str]:
    with explained(f"Cannot read the API keys in {path}", SettingError):
        lines = path.expanduser().read_text(encoding="utf-8-sig", errors="replace").splitlines()
    keys = set()
    for number, line in enumerate(lines, 1):
        if not (key := _COMMENT.sub("", line).strip()):
            continue
        if key == NO_KEY or not key.isascii():
            raise SettingError(
                f"{path}, line {number}: a line holds one API key, in ASCII, and not `{NO_KEY}`."
            )
        if _SEPARATOR.search(key):
            log.warning(
                "the whole line is one API key, with its spaces, quotes and commas",
                file=str(path),
                line=number,
            )
        keys.add(key)
    if not keys:
        raise SettingError(f"{path} must hold API keys, one a line.")
    return keys


def _digest(key: str) -> bytes:
    """Keys are looked up by hash, so the time that it takes tells nothing about them."""
    return hashlib.sha256(key.encode()).digest()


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
