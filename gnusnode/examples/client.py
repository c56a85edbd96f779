"""A client of any OpenAI-compatible server."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from gnusnode.constants import Json
from gnusnode.errors import GnusError

COMPLETIONS = "/chat/completions"
FIRST_WAIT_S = 1.0  # before a retry; each later wait is twice the last
MAX_RETRY_AFTER_S = 60

_TIMEOUT = httpx.Timeout(1800, connect=10)
_PASSING = (408, 429, 500, 502, 503, 504)  # statuses that may not recur


class ServerError(GnusError):
    """The server cannot be reached, or does not speak the API."""


class RequestFailed(ServerError):
    """The server is up, and gave this request no answer."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class ChatClient:
    """An HTTP client for chat completions. It is thread-safe."""

    def __init__(self, address: str, key: str | None = None, retries: int = 2) -> None:
        """`address` is a URL, with or without its `/v1`, or the path of a Unix socket."""
        self.address = address
        self._retries = retries
        headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        if address.startswith(("http://", "https://")):
            base, socket = address.rstrip("/").removesuffix(COMPLETIONS).removesuffix("/v1"), None
        else:
            base, socket = "http://localhost", address.removeprefix("unix:")
        transport = httpx.HTTPTransport(uds=socket)
        with self.as_server_errors():
            self._http = httpx.Client(
                base_url=base, headers=headers, transport=transport, timeout=_TIMEOUT
            )

    def close(self) -> None:
        self._http.close()

    def get(self, path: str) -> Json:
        with self.as_server_errors():
            reply: Json = checked(self._http.get(path)).json()
        return reply

    def post(self, path: str, body: Json) -> None:
        with self.as_server_errors():
            checked(self._http.post(path, json=body))

    def complete(self, body: Json) -> Json:
        """The whole response. A busy server, or a dropped connection, is tried again."""
        with self.as_server_errors():
            for wait_s in (FIRST_WAIT_S * 2**retry for retry in range(self._retries)):
                try:
                    response = self._post(body)
                except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError):
                    time.sleep(wait_s)
                    continue
                final = response.headers.get("X-Should-Retry") == "false"
                if final or response.status_code not in _PASSING:
                    break
                asked = response.headers.get("Retry-After", "")
                time.sleep(min(int(asked), MAX_RETRY_AFTER_S) if asked.isdecimal() else wait_s)
            else:
                response = self._post(body)
            reply: Json = checked(response).json()
        return reply

    def _post(self, body: Json) -> httpx.Response:
        unstreamed = {key: value for key, value in body.items() if not key.startswith("stream")}
        return self._http.post(f"/v1{COMPLETIONS}", json=unstreamed)

    @contextmanager
    def as_server_errors(self) -> Iterator[None]:
        """Around a request, or the reading of its response."""
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            hint = " A URL starts with http://." * (
                ":" in self.address and "//" not in self.address
            )
            cause = str(error) or repr(error)
            raise ServerError(f"No answer from {self.address}: {cause}.{hint}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ServerError(
                f"{self.address} does not answer as OpenAI does: {error!r}."
            ) from None


def checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    try:
        cause = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        cause = response.text[:200]
    raise RequestFailed(f"{response.status_code} {cause}", response.status_code)
