"""Finds and loads the compiled kernels."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec

VERSION = 3  # `kernels_version` in c/cpu.c
_SIGNATURES = {
    "kernels_name": (c_char_p, []),
    "matrix_size": (c_size_t, [c_int, c_int, c_int]),
    "matrix_pack": (None, [c_void_p, c_int, c_int, c_int, c_void_p]),
    "matrix_line": (None, [c_void_p, c_int, c_void_p]),
    "matrix_apply": (c_bool, [c_void_p, c_void_p, c_int, c_void_p]),
    "head_guess": (None, [c_void_p, c_char_p, c_int, c_int, c_int, c_int]),
    "plan_new": (c_void_p, [c_int, c_int, c_int, c_size_t, c_bool]),
    "plan_weight_index": (c_int, [c_void_p, c_char_p]),
    "plan_free": (None, [c_void_p]),
}


class NoKernels(Exception):
    """Our kernels cannot be used. The message is the cause, fit for a status line."""


@cache
def load() -> ctypes.CDLL:
    found = find_spec("gnusnode.model.kernels._native")
    if found is None or found.origin is None:
        raise NoKernels("they were not built: that needs a C compiler, on x86-64 or 64-bit Arm")
    try:
        library = ctypes.CDLL(found.origin)
        if c_int.in_dll(library, "kernels_version").value != VERSION:
            raise NoKernels("they were built from other sources: install gnusnode again")
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError, ValueError) as error:
        raise NoKernels(f"their library does not load: {error}") from None
    if library.kernels_name() is None:
        raise NoKernels("this CPU has neither AVX2 nor NEON dot products")
    return library
