"""Giving freed memory back to the system."""

import ctypes
from contextlib import suppress


def trim_heap() -> None:
    """glibc holds on to what was freed in the middle of its heaps. Others lack this call."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
