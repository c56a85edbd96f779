"""llama.cpp's log: silent, but for the errors that explain a failure."""

import ctypes
from collections import deque

import llama_cpp

_ERROR = 4  # GGML_LOG_LEVEL_ERROR
_errors: deque[bytes] = deque(maxlen=8)


def _keep_errors(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level == _ERROR:
        _errors.append(text)


_callback = llama_cpp.llama_log_callback(_keep_errors)


def listen() -> None:
    """Take over the log, and forget earlier errors."""
    llama_cpp.llama_log_set(_callback, ctypes.c_void_p())
    _errors.clear()


def cause() -> str:
    """The first error since `listen` or the last call: later ones only say that it failed."""
    text = _errors[0].decode(errors="replace") if _errors else "llama.cpp gave no cause"
    _errors.clear()
    function, _, rest = text.partition(": ")
    return (rest if rest and " " not in function else text).strip().rstrip(".")
