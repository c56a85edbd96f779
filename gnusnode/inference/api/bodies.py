"""Reads a request's body into a checked shape, with a bound on the work that this takes."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic_core
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest

MAX_VALUES = 100_000
MAX_SCHEMA_BYTES = 128_000
MAX_SCHEMA_DEPTH = 64

_BRANCHES = ("str", "constrained-str", "bool")
_SURROGATE = re.compile(rb"\\ud[89a-f]", re.IGNORECASE)
_HIGH, _LOW = rb"\\ud[89ab][0-9a-f]{2}", rb"\\ud[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|(?<!%b)%b" % (_HIGH, _LOW, _HIGH, _LOW), re.IGNORECASE)


def read_json(body: bytes) -> Json:
    text = _with_whole_characters(body.removeprefix(codecs.BOM_UTF8))
    try:
        data = pydantic_core.from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(data, dict):
        raise BadRequest("The body must be a JSON object.", code="invalid_json")
    values = 0
    for level in _levels(data):
        values += sum(map(len, level))
        if values > MAX_VALUES:
            message = f"The body may hold {MAX_VALUES} JSON values at most."
            raise BadRequest(message, code="too_many_values")
    return data


def _with_whole_characters(text: bytes) -> bytes:
    """JavaScript that cuts a string inside an emoji sends half of it. That becomes U+FFFD."""
    if not _SURROGATE.search(text):
        return text
    # With escaped backslashes spelt another way, every backslash begins an escape.
    return _LONE_SURROGATE.sub("\ufffd".encode(), text.replace(b"\\\\", b"\\u005c"))


def _levels(data: Json) -> Iterator[list[Any]]:
    """The objects and arrays at each depth."""
    level: list[Any] = [data]
    while level:
        yield level
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]


def _bounded(schema: Json) -> Json:
    if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"A schema may take {MAX_SCHEMA_BYTES} bytes at most")
    if any(islice(_levels(schema), MAX_SCHEMA_DEPTH, None)):
        raise ValueError(f"A schema may nest {MAX_SCHEMA_DEPTH} deep at most")
    return schema


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_integer(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_json_text(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


T = TypeVar("T")
# Without fail_fast, a long list of wrong items would be described item by item.
Items = Annotated[list[T], Field(fail_fast=True)]
WHOLE = BeforeValidator(_as_integer)  # some languages write 100 as 100.0
Schema = Annotated[Json, AfterValidator(_bounded)]
Arguments = Annotated[str, BeforeValidator(_as_json_text)]


class StrictModel(BaseModel):
    """A JSON object in which null means the same as leaving a field out."""

    model_config: ClassVar[ConfigDict] = ConfigDict(strict=True, allow_inf_nan=False)

    # Fields that cannot change an answer.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # Features that this node lacks, each with the values at which it does nothing.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        ignored, neutral = cls.ignored, cls.neutral
        return {
            key: value
            for key, value in data.items()
            if value is not None and key not in ignored and value not in neutral.get(key, ())
        }


M = TypeVar("M", bound=StrictModel)


def read_body(shape: type[M], body: bytes) -> M:
    return validate(shape, read_json(body))


def validate(shape: type[M], data: Json) -> M:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False, include_context=False)[0]) from None


def _refusal(error: pydantic_core.ErrorDetails) -> BadRequest:
    # Pydantic also names the branch of a union that it tried, in brackets or by its type.
    named = (s for s in error["loc"] if "[" not in str(s) and s not in _BRANCHES)
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in named)
    param = "".join(steps).removeprefix(".")[:200]
    match error["type"]:
        case "extra_forbidden" | "none_required":
            message, code = f"This node does not support `{param}`.", "unsupported_parameter"
        case "missing":
            message, code = f"`{param}` is required.", "missing_required_parameter"
        case "model_type":
            message, code = f"`{param}` must be an object.", "invalid_type"
        case _:
            given = error["input"]
            shown = f", not {given!r}" if len(str(given)) <= 40 else ""
            cause = error["msg"].removeprefix("Value error, ")[:200]
            message, code = f"`{param}`: {cause}{shown}.", "invalid_value"
    return BadRequest(message, param=param, code=code)
