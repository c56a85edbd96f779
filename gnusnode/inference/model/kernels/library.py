"""Finds the compiled kernels, and loads those of the fastest instruction set that works here."""

import ctypes
from collections.abc import Mapping
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from importlib.util import find_spec
from itertools import count, takewhile
from typing import Any

import structlog

log = structlog.get_logger()

VERSION = 5  # `KERNELS_VERSION` in c/library.h
DIGEST = 0xD41F46D69EDDCBF0  # of c/self_test.c's results, on every instruction set
_SIGNATURES = {
    "kernels_digest": (c_uint64, []),
    "matrix_size": (c_size_t, [c_int, c_int, c_int]),
    "matrix_pack": (None, [c_void_p, c_int, c_int, c_int, c_void_p]),
    "matrix_line": (None, [c_void_p, c_int, c_void_p]),
    "matrix_apply": (c_bool, [c_void_p, c_void_p, c_int, c_void_p]),
    "head_guess": (None, [c_void_p, c_char_p, c_int, c_int, c_int, c_int]),
    "plan_new": (c_void_p, [c_int, c_int, c_int, c_size_t, c_bool]),
    "plan_weight_index": (c_int, [c_void_p, c_char_p]),
    "plan_search": (c_int, [c_void_p, c_int, c_void_p]),
    "release_pages": (None, [c_void_p, c_size_t]),
    "plan_free": (None, [c_void_p]),
}


class NoKernels(Exception):
    """Our kernels cannot be used. The message is the cause, fit for a status line."""


class Library(ctypes.CDLL):
    """The kernels of one instruction set. Each set packs matrices its own way."""

    name: str


def cpu_sets() -> list[str]:
    """The instruction sets that this machine can run, fastest first."""
    names = map(_open("cpu", {"cpu_set": (c_char_p, [c_int])}).cpu_set, count())
    return [name.decode() for name in takewhile(bool, names)]


def states_filter() -> Any:
    """The function in c/states.c, which any CPU runs."""
    return _open("states", {"states_filter": (c_bool, None)}).states_filter


@cache
def load(wanted: str = "auto") -> Library:
    """The set of that name, or for `auto` the fastest that was built and passes its self-test."""
    cause = f"this CPU lacks {'AVX2' if wanted == 'auto' else wanted}"
    for name in cpu_sets():
        if wanted in (name, "auto"):
            try:
                return _tested(_open(name, _SIGNATURES))
            except NoKernels as error:
                cause = str(error)
                log.warning("kernels passed over", kernels=name, cause=cause)
    raise NoKernels(cause)


def _tested(library: Library) -> Library:
    if library.kernels_digest() != DIGEST:
        raise NoKernels("they failed the self-test: their arithmetic is not the other sets'")
    return library


def _open(name: str, signatures: Mapping[str, tuple[Any, Any]]) -> Library:
    found = find_spec(f"gnusnode.inference.model.kernels._{name.replace('-', '_')}")
    if found is None or found.origin is None:
        raise NoKernels("they were not built: that needs a C compiler, on x86-64 or 64-bit Arm")
    try:
        library = Library(found.origin)
        if c_int.in_dll(library, "kernels_version").value != VERSION:
            raise NoKernels("they were built from other sources: install gnusnode again")
        for symbol, (result, arguments) in signatures.items():
            function = getattr(library, symbol)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError, ValueError) as error:
        raise NoKernels(f"their library does not load: {error}") from None
    library.name = name
    return library
