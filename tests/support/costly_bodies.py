"""A seeded generator of bodies that are under the size limit, and ask for as much work as fits."""

import json
import random
from contextlib import suppress
from functools import reduce

from gnusnode.inference.api.bodies import MAX_SCHEMA_BYTES
from gnusnode.inference.api.http.middleware import MAX_BODY_BYTES
from tests.support.apis import APIS, OLLAMA_CHAT, RESPONSES, Ask, tool_turns
from tests.support.http_clients import CHAT, WEATHER, function, user

SIZES = (30, 120, 500, 2000, 10_000, 45_000, 450_000, 1_900_000)
UNITS = ("a", " ", "\n", "sea ", "9", "🦊", "\u0301", "\0", '"', "[", "{{", "<|im_end|>", "\ud83d")
TEXT = {"type": "string"}


def _object(properties, **more):
    return {"type": "object", "properties": properties, "required": list(properties)} | more


def _nested(wrap, depth):
    return reduce(lambda inner, _: wrap(inner), range(depth), TEXT)


def _chain(link, count):
    """Definitions of which each refers to the one before, so that they multiply when expanded."""
    links = {f"d{i + 1}": link({"$ref": f"#/$defs/d{i}"}) for i in range(count)}
    return {"$ref": f"#/$defs/d{count}", "$defs": {"d0": TEXT} | links}


def _names(count):
    return [f"p{i}" for i in range(count)]


def _either(i):
    return {"anyOf": [_object({f"a{i}": TEXT}), _object({f"b{i}": TEXT})]}


SCHEMAS = {
    "constants": lambda n: {"type": "array", "items": {"const": 0}, "minItems": n},
    "arrays": lambda n: _nested(lambda s: {"type": "array", "items": s, "minItems": n}, 4),
    "max-items": lambda n: {"type": "array", "items": TEXT, "maxItems": n},
    "unique": lambda n: {"type": "array", "items": TEXT, "minItems": n, "uniqueItems": True},
    "long-const": lambda n: {"const": "sea " * n},
    "length": lambda n: TEXT | {"minLength": n, "maxLength": 2 * n},
    "enum": lambda n: {"enum": _names(n)},
    "enums": lambda n: {"allOf": [{"enum": list(range(n))}, {"enum": list(range(1, n))}]},
    "required": lambda n: _object(dict.fromkeys(_names(n), TEXT)),
    "optional": lambda n: _object(dict.fromkeys(_names(n), TEXT), required=[]),
    "open": lambda n: _object({name: {} for name in _names(n)}, additionalProperties=True),
    "min-properties": lambda n: {"type": "object", "minProperties": n},
    "keys": lambda n: {"type": "object", "propertyNames": {"enum": _names(n)}},
    "key-patterns": lambda n: {"patternProperties": {f"^{name}$": TEXT for name in _names(n)}},
    "any-of": lambda n: {"anyOf": [_object({name: TEXT}) for name in _names(n)]},
    "one-of": lambda n: {"oneOf": [{"const": name} for name in _names(n)]},
    "all-of": lambda n: {"allOf": [_either(i) for i in range(n)]},
    "doubling": lambda n: _chain(lambda ref: _object({"a": ref, "b": ref}), n),
    "doubling-all": lambda n: _chain(lambda ref: {"allOf": [ref, ref]}, n),
    "doubling-any": lambda n: _chain(lambda ref: {"anyOf": [ref, ref]}, n),
    "references": lambda n: _chain(lambda ref: ref, n),
    "cycle": lambda n: {"anyOf": [{"$ref": "#"}] * n},
    "deep": lambda n: _nested(lambda s: {"anyOf": [s, {"type": "null"}]}, min(n, 30)),
    "repeats": lambda n: TEXT | {"pattern": f"^((a{{{n}}}){{{n}}}){{{n}}}$"},
    "states": lambda n: TEXT | {"pattern": f"^[ab]*a[ab]{{{n}}}$", "minLength": n},
    "letters": lambda n: TEXT | {"pattern": "^" + r"\p{L}\w" * n + "$"},
    "groups": lambda n: TEXT | {"pattern": "(" * n + "a" + ")*" * n},
    "look-aheads": lambda n: TEXT | {"pattern": "^" + "".join(f"(?=.*{p})" for p in _names(n))},
    "backtracking": lambda n: TEXT | {"pattern": r"^(a+)+\1b$", "const": "a" * n},
    "multiple": lambda n: {"type": "integer", "multipleOf": n + 1, "minimum": 10 ** min(n, 300)},
    "range": lambda n: {"type": "number", "minimum": 1 / n**40, "maximum": float(n) ** 40},
}


def _tools(ask, n, text):
    ask.tools = [function(f"t{i}", text, a=TEXT | {"description": text}) for i in range(128)]


def _results(ask, n, text):
    call, result = tool_turns("get_weather", {"city": text}, "")
    ask.messages += [call, *[result] * min(n, 2000)]


def _calls(ask, n, text):
    call, result = tool_turns("get_weather", {}, text)
    ask.messages += [call | {"tool_calls": call["tool_calls"] * 128}, result] * min(n, 1000)


def _turns(ask, n, text):
    ask.messages += [{"role": "assistant", "content": ""}, *user(text)] * min(n, 1000)


def _stops(ask, n, text):
    ask.samplers["stop"] = [f"{text[:250]}{i}" for i in range(16)]


SHAPES = {shape.__name__[1:]: shape for shape in (_tools, _results, _calls, _turns, _stops)}
EXTRAS = {
    CHAT: {
        "prediction": {"content": "Snow."},
        "logit_bias": {"500": 1},
        "chat_template_kwargs": {"note": "a"},
        "stop": ["x"],
    },
    RESPONSES: {"instructions": "Be brief.", "metadata": {"a": "b"}, "include": [""]},
    OLLAMA_CHAT: {"logprobs": True, "top_logprobs": 20},
}
OTHER_ROUTES = {
    "/v1/completions": {"prompt": ["Hello"], "echo": True, "stop": ["x"], "max_tokens": 8},
    "/v1/embeddings": {"input": ["Hello"]},
    "/v1/feedback": {"request": {"messages": user("Hi"), "tools": [WEATHER]}, "answer": "Hello"},
    "/api/generate": {"prompt": "Hi", "system": "Be brief.", "context": [538991963]},
    "/api/embed": {"input": ["Hello"]},
    "/api/show": {"model": "any"},
}


def costly_body(seed, gnus):
    """A label, a route and a body. Its size is drawn, and then lowered until the body fits."""
    for size in reversed(SIZES[: random.Random(seed).randint(1, len(SIZES) + 2)]):
        with suppress(TooLarge):
            label, route, body = _draw(random.Random(f"body {seed}"), size)
            return f"{label} x{size}", route, _encoded(body | {"gnus": gnus}, MAX_BODY_BYTES)
    return costly_body(f"{seed}'", gnus)


class TooLarge(Exception):
    """A plain refusal by size would be all that the body tests."""


def _encoded(value, limit):
    text = bytearray()
    for piece in json.JSONEncoder(separators=(",", ":")).iterencode(value):
        text += piece.encode()
        if len(text) > limit:
            raise TooLarge
    return bytes(text)


def _draw(chance, size):
    unit, route = chance.choice(UNITS), chance.choice((CHAT, *APIS))
    ask = Ask(user("Weather in Oslo?"), max_tokens=chance.choice((8, -1)))
    ask.stream = chance.random() < 0.5
    kind = chance.choice(("schema", "schema", "shape", "field", "field"))
    if kind == "schema":
        label = _with_schema(ask, chance, size)
    else:
        ask.tools = [WEATHER] * chance.randint(0, 1)
        ask.messages += tool_turns("get_weather", {"city": "Oslo"}, "Snow.") * len(ask.tools)
    if kind == "shape":
        label = f"{(name := chance.choice(list(SHAPES)))} of {unit!a}"
        SHAPES[name](ask, size, unit * chance.choice((1, 100, 10_000)))
    body = ask.body(route)
    if route == CHAT and chance.random() < 0.5:
        body |= {"n": 16, "logprobs": True, "top_logprobs": 20}
    if kind == "field":
        if chance.random() < 0.4:
            route, body = chance.choice(list(OTHER_ROUTES.items()))
        label, body = _with_one_inflated(body | EXTRAS.get(route, {}), chance, size, unit)
    return f"{label}, n={body.get('n', 1)}", route, body


def _with_schema(ask, chance, size):
    name, tools = chance.choice(list(SCHEMAS)), chance.choice((0, 0, 1, 16, 128))
    schema = SCHEMAS[name](min(size, 45_000))
    _encoded(schema, MAX_SCHEMA_BYTES - 100)
    ask.schema = None if tools else schema
    # They differ, so that no cache can serve one for another.
    ask.tools = [function(f"t{i}", **{f"a{i}": schema}) for i in range(tools)]
    for tool in ask.tools:
        tool["function"]["parameters"]["$defs"] = schema.get("$defs", {})
    return f"{name} in {tools} tools" if tools else name


def _with_one_inflated(parent, chance, size, unit):
    """One place in a valid body, made long, wide or deep. The label is its path."""
    key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    copy = parent.copy()
    label, copy[key] = _inflated(parent[key], chance, size, unit)
    return f"{key}.{label}", copy


def _inflated(value, chance, size, unit):
    if isinstance(value, dict | list) and value and chance.random() < 0.75:
        return _with_one_inflated(value, chance, size, unit)
    match value, chance.random() < 0.75:
        case str(), True:
            return ascii(unit), unit * size
        case list(), True:
            return "repeated", (value or [unit]) * size
        case dict(), True:
            return "keys", value | dict.fromkeys(_names(min(size, 450_000)), 0)
        case int(), True:
            return "number", size**3
    return chance.choice(
        (
            ("parts", [{"type": "text", "text": ""}] * size),
            ("empty objects", [{}] * size),
            ("texts", [unit * 200] * size),
            ("deep", _nested(lambda inner: [inner], min(size, 190))),
        )
    )
