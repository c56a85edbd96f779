"""Whether a request's schema or tool is the one that was taught, as a client library rewrote it.

Libraries drop keywords, add titles, move parts to `$defs`, and for strict mode make every optional
property a required one that may be null. The walk follows the taught schema, which bounds it.
"""

import json
from enum import Enum, auto
from typing import Any

from gnusnode.inference.model.messages import Schema, Tool
from gnusnode.teaching.specialists.wording import IsWord, Wording

MAX_WRAPPERS = 4  # of `$ref` and `anyOf` around one schema
MAX_DESCRIPTION = 4000
_WALKED = {"type", "enum", "const", "properties", "required", "items", "nullable"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}


class Likeness(Enum):
    OTHER = auto()
    EDITED = auto()  # the same job, but it allows or asks for more, such as another enum value
    SAME = auto()  # an answer to the taught one will do, given null for what it leaves out


def compare_tools(taught: Tool, given: Tool, is_word: IsWord) -> Likeness:
    if not _described_alike(taught.description, given.description, is_word):
        return Likeness.OTHER
    return compare_schemas(taught.parameters, given.parameters, is_word)


def compare_schemas(taught: Schema, given: Schema, is_word: IsWord) -> Likeness:
    likeness, seen = Likeness.SAME, set()
    pairs: list[tuple[Any, Any]] = [(taught, given)]
    while pairs:
        node, other = pairs.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        old, new, is_root = _unwrapped(node, taught), _unwrapped(other, given), node is taught
        olds, news = _part(old, "properties", dict), _part(new, "properties", dict)
        if (is_root or (olds and news)) and olds.keys() != news.keys():
            return Likeness.OTHER
        if not _same_kind(old, new, is_word):
            return Likeness.OTHER
        nullable = {name for name in olds if _unwrapped(news.get(name), given).get("nullable")}
        if _asks_more(old, new, padded=nullable if is_root else set()):
            likeness = Likeness.EDITED
        pairs += [(olds[name], news[name]) for name in olds if name in news]
        if "items" in old and "items" in new:
            pairs.append((old["items"], new["items"]))
    return likeness


def _same_kind(old: Schema, new: Schema, is_word: IsWord) -> bool:
    if "type" in old and "type" in new and _set(old, "type") != _set(new, "type"):
        return False
    olds, news = _set(old, "enum"), _set(new, "enum")
    few_added = olds <= news and len(news - olds) <= (max(2, len(olds) // 4) if olds else 0)
    if not few_added and (news or "type" in new):
        return False
    descriptions = _part(old, "description", str), _part(new, "description", str)
    return _described_alike(*descriptions, is_word)


def _asks_more(old: Schema, new: Schema, padded: set[str]) -> bool:
    """`padded` are the properties that can be given as null where the answer leaves them out."""
    if old.get("properties"):  # The grammar allows no others, unless the schema says so.
        old = {"additionalProperties": False} | old
    if any(new[key] != old.get(key) for key in new.keys() - _WALKED - _ANNOTATIONS):
        return True
    if _set(new, "enum") - _set(old, "enum") or new.keys() - old.keys() & {"properties", "items"}:
        return True
    was, now = _set(old, "required"), _set(new, "required")
    return "properties" in new and was != now - set(map(json.dumps, padded))


def _described_alike(old: str, new: str, is_word: IsWord) -> bool:
    """A library may drop a description, or wrap it with the rest of a docstring."""
    if old == new or not (old and new):
        return True
    one, other = Wording.of(old[:MAX_DESCRIPTION]), Wording.of(new[:MAX_DESCRIPTION])
    return f"<summary>{old}</summary>" in new or one.says_the_same(other, is_word)


def _unwrapped(node: Any, root: Schema) -> Schema:
    """With references followed, and with `nullable` for each way to say that it may be null."""
    plain = dict(node) if isinstance(node, dict) else {}
    for _ in range(MAX_WRAPPERS):
        options = _part(plain, "anyOf", list) or _part(plain, "allOf", list)
        others = [each for each in options if each != {"type": "null"}]
        if len(others) == 1 and isinstance(others[0], dict):
            plain.pop("anyOf" if "anyOf" in plain else "allOf")
            plain = others[0] | plain | {"nullable": len(options) > 1}
        elif isinstance(plain.get("$ref"), str):
            section, _, name = plain.pop("$ref").removeprefix("#/").partition("/")
            plain = _part(_part(root, section, dict), name, dict) | plain
    if "const" in plain:
        plain["enum"] = [plain["const"]]
    if "null" in _part(plain, "type", list):
        plain["nullable"] = True
    return plain


def _part(node: Schema, keyword: str, kind: type) -> Any:
    """Empty if it is missing or malformed. The grammar's compiler refuses what is malformed."""
    value = node.get(keyword)
    return value if isinstance(value, kind) else kind()


def _set(node: Schema, keyword: str) -> set[str]:
    """A keyword's values as JSON, without null."""
    value = node.get(keyword)
    values = value if isinstance(value, list) else [value]
    return {json.dumps(each) for each in values} - {"null", '"null"' if keyword == "type" else ""}
