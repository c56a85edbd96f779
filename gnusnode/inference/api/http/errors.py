"""Errors, as clients expect them."""

from dataclasses import dataclass

from starlette.responses import JSONResponse

from gnusnode.base import errors, failures
from gnusnode.base.constants import Json


class Unauthorized(errors.RequestError):
    """The API key is missing or unknown."""


class NotFound(errors.RequestError):
    """No such route, model or command."""


class WrongMethod(errors.RequestError):
    """The route exists, for another method."""


class TooSlow(errors.RequestError):
    """The body did not arrive in time."""


class TooLarge(errors.RequestError):
    """The body is over the limit."""


# The first row that fits gives the status, OpenAI's `type`, and a `code` if the error has none.
_KINDS: tuple[tuple[type[Exception], int, str, str | None], ...] = (
    (Unauthorized, 401, "authentication_error", "invalid_api_key"),
    (errors.Forbidden, 403, "permission_error", "forbidden"),
    (NotFound, 404, "invalid_request_error", "not_found"),
    (WrongMethod, 405, "invalid_request_error", "method_not_allowed"),
    (TooSlow, 408, "invalid_request_error", "request_timeout"),
    (TooLarge, 413, "invalid_request_error", "request_too_large"),
    (errors.VerificationFailed, 422, "invalid_answer_error", "verification_failed"),
    (errors.Busy, 429, "rate_limit_error", "queue_full"),
    (errors.Unavailable, 503, "server_error", "unavailable"),
    (errors.DeadlineExceeded, 504, "server_error", "deadline_exceeded"),
    (errors.RequestError, 400, "invalid_request_error", None),
    (errors.GnusError, 500, "server_error", None),
)
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
    504: {"X-Should-Retry": "false"},  # OpenAI's clients would wait out the deadline twice more
}


@dataclass(frozen=True)
class ErrorResponse:
    """An error's HTTP status, and its body in OpenAI's shape."""

    status: int
    body: Json

    @classmethod
    def of(cls, error: BaseException) -> "ErrorResponse":
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not isinstance(error, errors.GnusError):
            failures.record("a request", error)
            error = errors.GnusError("The node failed on this request. Its log says where.")
        _, status, kind, code = next(row for row in _KINDS if isinstance(error, row[0]))
        details = {
            "message": str(error).encode(errors="replace").decode(),
            "type": kind,
            "param": getattr(error, "param", None),
            "code": getattr(error, "code", None) or code,
        }
        return cls(status, {"error": details})

    @property
    def brief_body(self) -> Json:
        """Ollama's shape."""
        error = self.body["error"]
        too_long = error["code"] == "context_length_exceeded" and error["param"] == "messages"
        return {"error": error["message"] + (" `num_ctx` has no effect here." if too_long else "")}

    def response(self, path: str) -> JSONResponse:
        body = self.brief_body if path.startswith("/api/") else self.body
        return JSONResponse(body, self.status, _HEADERS.get(self.status))
