"""The files of a transformers checkpoint."""

import json
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
from safetensors import SafetensorError, safe_open

from gnusnode.base.constants import Json
from gnusnode.base.errors import ModelError, explained

open_shard: Callable[[Path, str], Any] = safe_open


def read_json(path: Path, shape: type = dict) -> Any:
    try:
        with explained(f"Cannot read {path}", ModelError):
            contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON: {error}.") from None
    if not isinstance(contents, shape):
        raise ModelError(f"{path} does not hold a JSON {'list' if shape is list else 'object'}.")
    return contents


def read_optional(path: Path) -> Json:
    """The object in a JSON file that a checkpoint need not have."""
    contents: Json = read_json(path) if path.exists() else {}
    return contents


def unsupported(what: str) -> ModelError:
    return ModelError(
        f"Cannot convert {what}. Name a GGUF file or a GGUF repository of it instead."
    )


@contextmanager
def damage_explained(subject: str) -> Iterator[None]:
    """Report a missing key or a value of the wrong kind as a fault of the files."""
    try:
        yield
    except KeyError as error:
        raise ModelError(f"{subject} does not define {error}.") from None
    except (
        SafetensorError,
        re.error,
        struct.error,
        ArithmeticError,
        AttributeError,
        IndexError,
        TypeError,
        ValueError,
    ) as error:
        raise ModelError(f"{subject} is damaged: {error}") from None
