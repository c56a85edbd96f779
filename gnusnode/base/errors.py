"""Errors that are not bugs. Each message names the cause and, where there is one, the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class GnusError(Exception):
    """Shown to a person as it is, with no traceback."""


class SettingError(GnusError):
    """The operator's flags, variables, configuration or key files are wrong."""


class ModelError(GnusError):
    """A model or a head cannot be fetched, read or run."""


class StorageError(GnusError):
    """Something in the home cannot be used, and was left as it is."""


class RequestError(GnusError):
    """One request cannot be answered. The node goes on."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class BadRequest(RequestError):
    """The client asked for something malformed or impossible."""


class Forbidden(RequestError):
    """The client has no right to what it asked for."""


class Busy(RequestError):
    """The queue is full. The same request may pass later."""


class Unavailable(RequestError):
    """Nobody can answer now: no model, no peer, or the node is stopping."""


class DeadlineExceeded(RequestError):
    """The request ran out of time."""


class VerificationFailed(RequestError):
    """The answer failed a verifier, and the client asked for an error in that case."""


@contextmanager
def explained(failure: str, kind: type[GnusError] = StorageError) -> Iterator[None]:
    """Turn an `OSError` into a message such as `Cannot read PATH: Permission denied.`"""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror or error}.") from None


def first_error(error: BaseException) -> GnusError | None:
    """The `GnusError` in an exception, which trio may have wrapped. None if there is a bug."""
    if isinstance(error, BaseExceptionGroup):
        errors = [first_error(inner) for inner in error.exceptions]
        return None if None in errors else errors[0]
    return error if isinstance(error, GnusError) else None
