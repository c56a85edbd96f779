"""JSON: parse it, validate it against a whole JSON Schema, or repair it."""

import json
from functools import lru_cache
from typing import Any, NoReturn

import jsonschema_rs

from gnusnode.inference.schemas.dialects import modern
from gnusnode.inference.verifiers.verifier import CheckResult


def check_json(text: str, schema: str) -> CheckResult:
    try:
        value = json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        return CheckResult(False, f"Not JSON: {error}.", "json syntax")
    if not schema:
        return CheckResult(True, "Valid JSON.")
    try:
        validator = _validator(schema)
    except ValueError as error:
        return CheckResult.unchecked(f"the schema cannot be used: {_first_line(error)}")
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded):
            return CheckResult.unchecked("a pattern takes too long to match")
        place = "".join(f"/{step}" for step in error.instance_path) or "the top"
        rule = "/".join(map(str, error.schema_path))
        return CheckResult(False, f"At {place}: {error.message}.", f"json {rule}")
    except ValueError as error:
        return CheckResult(False, f"Not JSON: {_first_line(error)}.", "json syntax")
    return CheckResult(True, "Valid against the schema.")


def mend_json(text: str) -> str:
    """The nearest JSON text; empty if there is none."""
    import json_repair  # most nodes never repair, and need not hold it

    return str(json_repair.repair_json(text, ensure_ascii=False))


@lru_cache(maxsize=32)
def _validator(text: str) -> Any:
    schema = modern(json.loads(text))
    return jsonschema_rs.Draft202012Validator(schema, validate_formats=True, offline=True)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
