"""Schemas as clients write them. A row is a schema, values that fit it, and values that do not."""

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
COLOUR = {"enum": ["red", "green", "blue"], "type": "string"}


def with_property(schema):
    return {"type": "object", "properties": {"p": schema}, "required": ["p"]}


def matching(pattern):
    return TEXT | {"pattern": pattern}


LOOSE = [
    ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, [0.5, 1e-09], [0, -1]),
    ({"type": "integer", "maximum": 5, "exclusiveMaximum": False}, [5, -7], [6]),
    ({"type": "integer", "minimum": "1", "maximum": 3.0, "default": None}, [1, 3], [0, 4]),
    ({"type": "integer", "divisibleBy": 5}, [15], [16]),
    (COUNT | {"description": None, "enum": None, "format": None, "required": None}, [1], ["a"]),
    ({"properties": {"a": COUNT | {"required": True}, "b": COUNT}}, [{"a": 1}], [{"b": 1}]),
    ({"type": "object", "properties": [], "required": "a"}, [{"a": 1}], [{"b": 1}]),
    ({"type": "array", "items": [COUNT, TEXT]}, [[1, "a"]], [["a", 1]]),
    ({"type": "array", "items": [COUNT]}, [[], [1, 2]], [[1, "a"]]),
    ({"type": "array", "items": [TEXT], "additionalItems": COUNT}, [["a", 1]], [["a", "b"]]),
    ({"type": "array", "items": "integer"}, [[1]], [["a"]]),
    ({"type": "array"}, [[1, "a"]], [1]),
    ({"type": "integer, boolean"}, [1, True], [1.5]),
    ({"type": ["integer", "null"]}, [1, None], [1.5]),
    ({"type": "list", "items": {"type": "FLOAT"}}, [[1.5]], [["a"]]),
    ({"type": "any"}, [1, "a", [None]], []),
    ({}, [1, "a"], []),
    (COLOUR | {"nullable": True}, ["red", None], ["pink"]),
    ({"type": "string", "enum": [1, 2]}, [1], [3]),
    ({"anyOf": [{"not": {}}, COLOUR]}, ["red"], ["urgent"]),
    ({"$ref": "#/$defs/c", "$defs": {"c": COLOUR}}, ["red"], ["pink"]),
    ({"items": {"$ref": "#c"}, "definitions": {"c": COLOUR | {"id": "#c"}}}, [["red"]], [["a"]]),
    ({"items": [COLOUR, {"$ref": "#/properties/p/items/0"}]}, [["red"] * 2], [["red", "a"]]),
    (
        {"properties": {"a": COUNT, "b": COUNT}, "anyOf": [{"required": [k]} for k in "ab"]},
        [{"a": 1}, {"b": 1}, {"a": 1, "b": 2}],
        [{}],
    ),
]

_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
PATTERNS = [
    (matching(r"^[\w-.]+$"), ["a-b.c"], ["a b", "é"]),
    (matching(r"^[a-z[\]]{1,8}$"), ["a[b]"], ["A", "a" * 9]),
    (matching("^a[^]$"), ["ab", "a\n", 'a"'], ["a"]),
    (matching(r"^a\0?[]?\cI?\/\-{$"), ["a/-{", "a\0\t/-{"], ["a0/-{"]),
    (matching(r"^[^\s\d&&~~]\u00e9\ud83e\udd8a\u{41}$"), ["\\é🦊A"], ["1é🦊A", "&é🦊A"]),
    (matching(r"^(?=.*\p{L})(?!.*--).{3}$"), ["1é2"], ["123", "a--"]),
    (matching(r"^(?<year>\d{4})(?:T(?=\d)(\d+H)?)?$"), ["2020", "2020T1H"], ["2020T"]),
    (matching(r"(?i)\A(?P<a>[[:alpha:]]x)\Z"), ["aX"], ["1x"]),
    (matching(r"""^(["'])\w+\1$"""), ['"a"', "'a'"], ['"a', "a"]),
    (matching(r"\bb|^c|d$"), ["a b", "ca", "ad"], ["ac", "da"]),
    (matching(_DECIMAL + r"\d*\.?\d*$"), ["14.20", "-1"], ["$14.20", "", "."]),
    (matching(r"^(?:[01]\d|2[0-3]):[0-5]\d$") | {"format": "time"}, ["07:30"], ["24:00"]),
    (matching("^a") | {"minLength": 2, "maxLength": 3}, ["aé", "a\n\\"], ["a", "abcd", "ba"]),
]

_BY_COLOUR = {"type": "object", "additionalProperties": COUNT, "propertyNames": COLOUR}
_THREE = {"properties": dict.fromkeys("abc", COUNT)}
CONTAINERS = [
    (_BY_COLOUR, [{}, {"blue": 1, "red": 2}], [{"pink": 1}, {"red": "a"}]),
    (_BY_COLOUR | {"required": ["red"]}, [{"blue": 1, "red": 2}], [{"blue": 1}]),
    (_BY_COLOUR | {"propertyNames": {"pattern": r"^\d$"}}, [{"1": 1, "2": 2}], [{"a": 1}]),
    (_BY_COLOUR | {"propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    (
        {"patternProperties": {"^n": COUNT}, "additionalProperties": TEXT, "type": "object"},
        [{"n1": 1, "s": "a"}],
        [{"n1": "a"}, {"s": 1}],
    ),
    (_THREE | {"additionalProperties": TEXT}, [{"a": 1, "z": "a"}], [{"a": "a"}]),
    (
        _THREE | {"required": ["c"], "minProperties": 2, "maxProperties": 2},
        [{"a": 1, "c": 1}],
        [{"c": 1}, dict.fromkeys("abc", 1)],
    ),
    (
        {"type": "object", "minProperties": 1, "maxProperties": 1},
        [{"a": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    ({"items": COLOUR, "uniqueItems": True, "minItems": 1}, [["blue", "red"]], [[], ["red"] * 2]),
    ({"prefixItems": [COUNT, COUNT], "minItems": 1}, [[1], [1, 2]], [[], [1, "a"]]),
    ({"allOf": [COUNT | {"minimum": 2}, {"enum": [1, 2, "a"]}]}, [2], [1, "a"]),
    ({"type": "array", "items": {"$ref": "#/properties/p"}}, [[[], [[]]]], [[[1]]]),
    ({"type": "number", "minimum": -90, "exclusiveMaximum": 90}, [-90, 59.91], [90, -90.5]),
]

# These are valid, but would let a model run on, or are not what the schema's author meant.
NARROWED = [
    ({"type": "number"}, [3.141592653589793, 6.02e23, -0.00012, 0], [10**30]),
    ({"type": "integer"}, [2**63 - 1, -1], [10**20]),
    ({"type": "integer", "minimum": 1}, [2**40], [10**20]),
    ({"type": "number", "minimum": 1}, [3.141592653589793], [10**30]),
    (matching(r"^\d+$"), ["1" * 22], ["1" * 40]),
    (TEXT | {"format": "time"}, ["07:30:00.123Z"], [f"07:30:00.{'1' * 20}Z"]),
    (
        TEXT | {"format": "date-time"},
        ["2024-02-29T07:30:00+01:00"],
        [f"2024-02-29T07:30:00.{'1' * 20}Z"],
    ),
    (TEXT | {"format": "duration"}, ["PT1H30M"], [f"P{'1' * 20}D"]),
    (
        matching(_DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"),
        ["14.20", "140"],
        ["$14.20", "14.205", "1400"],
    ),
    ({"prefixItems": [COUNT, TEXT]}, [[1, "a"]], [[1], [1, "a", 2]]),
]
