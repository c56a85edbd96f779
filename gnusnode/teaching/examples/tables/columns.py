"""What a table's columns hold, judged by their cells. An output's type is a JSON Schema."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from gnusnode.base.constants import Json
from gnusnode.base.numerals import number
from gnusnode.teaching.examples.judge import normalised

WORDS = "x-words"  # in the schema of a yes or no: how the table writes no, and how yes
POINT = "x-point"  # in the schema of a number: the decimal mark, if the table's is a comma
MAX_LABELS = 1000

_NO = ("no", "false", "n", "nein", "falsch", "non", "faux", "falso", "não", "nee", "nej", "нет")
_YES = ("yes", "true", "y", "ja", "wahr", "oui", "vrai", "sí", "sì", "verdadero", "sim", "да")
_TRUTH = dict.fromkeys(_NO, False) | dict.fromkeys(_YES, True)
_ANSWER_NAMES = ("answer", "reply", "response", "output", "completion", "target", "summary")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T]\d\d?:\d\d.*)?")
_WORD = re.compile(r"[1-9]\d*|[^\W\d_]{3,}")
_PROSE = re.compile(r"[^\W\d]\S*\s|\s[^\W\d]|[\u0e00-\uffff]{2}")  # Some scripts have no spaces.
_LABEL_WORDS, _LABEL_BYTES = 3, 40


def decimal_marks(cells: Sequence[str]) -> list[str]:
    """Those with which every filled cell is a number."""
    filled = set(cells) - {""}
    return [point for point in ".," if all(number(cell, point) is not None for cell in filled)]


def input_column(columns: Mapping[str, Sequence[str]]) -> str | None:
    """The column of free text, unless there are several that could be it."""
    if len(columns) == 1:
        return next(iter(columns))
    variety = {
        name: len(set(cells) - {""})
        for name, cells in columns.items()
        if fmean(bool(_PROSE.search(cell)) for cell in cells) >= 0.25
        and name.casefold() not in _ANSWER_NAMES
    }
    if not variety:
        return None
    varied = [name for name, count in variety.items() if count > 0.75 * max(variety.values())]
    length = {name: fmean(map(len, columns[name])) for name in varied}
    longest, *rivals = sorted(varied, key=length.__getitem__, reverse=True)
    for rival in rivals:
        pair = columns[rival], columns[longest]
        is_short = length[rival] < length[longest] / 2
        is_figure = all(re.search(r"^$|\d", cell) for cell in columns[rival])  # such as a date
        if not (_is_copied(*pair) or (is_short and (is_figure or not _is_related(*pair)))):
            return None
    return longest


def why_unlearnable(name: str, cells: Sequence[str], inputs: Sequence[str]) -> str | None:
    filled = [cell for cell in cells if cell]
    if not filled:
        return "it is empty"
    if name.casefold() == "confidence":
        return "`apply` writes a column of that name"
    if len(set(map(normalised, cells))) == 1:
        return "every row has the same value"
    if _is_related(cells, inputs) or name.casefold() in _ANSWER_NAMES:
        return None
    if len(filled) == 1:
        return "only one row has a value"
    if all(map(_DATE.fullmatch, filled)):
        return "its dates are not in the input"
    if len(set(filled)) > max(0.9 * len(filled), 3):
        return "its values hardly repeat, and are not in the input"
    return None


def type_of(cells: Sequence[str], inputs: Sequence[str], *, is_numeric: bool) -> Json:
    """Its narrowest form. `widened` adds the labels, and allows for fractions and empty cells."""
    filled = [cell for cell in cells if cell]
    counts = Counter(map(normalised, filled))
    if filled and counts.keys() <= _TRUTH.keys():
        words = {_TRUTH[normalised(word)]: word for word, _ in Counter(filled).most_common()[::-1]}
        return {"type": "boolean", WORDS: [words.get(False, "no"), words.get(True, "yes")]}
    if filled and is_numeric:
        return {"type": "integer"}
    if _is_copied(cells, inputs):
        # The share of values that were seen once is the chance that the next one is new.
        is_choice = list(counts.values()).count(1) < 0.03 * len(filled)
    else:
        is_choice = len(counts) <= (0.8 if len(filled) < 30 else 0.5) * len(filled)
        is_choice = is_choice or _are_labels(cells, inputs)
    if filled and is_choice and len(counts) <= MAX_LABELS:
        return {"type": "string", "enum": []}
    return {"type": "string"}


def kind_of(field: Json) -> str:
    """`choice`, `boolean`, `number` or `text`."""
    types = _types(field)
    if types & {"integer", "number"}:
        return "number"
    return "boolean" if "boolean" in types else "choice" if "enum" in field else "text"


def values_of(field: Json, cells: Sequence[str], point: str | None = None) -> list[Any]:
    """What each cell means. One that the type cannot hold stays text."""
    kind, counts = kind_of(field), Counter(filter(None, cells))
    # A new label takes its commonest spelling, and of equally common ones the plainest.
    spellings = sorted(counts, key=lambda cell: (-counts[cell], cell != normalised(cell)))
    labels = {normalised(label): label for label in field.get("enum", ()) if isinstance(label, str)}
    values: dict[str, Any] = {"": None if kind in ("number", "boolean") else ""}
    for cell in spellings:
        value: Any = None
        if kind == "boolean":
            value = (_TRUTH | {"0": False, "1": True}).get(normalised(cell))
        elif kind == "number":
            value = number(cell, point or ".")
        elif kind == "choice" and cell not in field["enum"]:
            value = labels.setdefault(normalised(cell), " ".join(cell.split()))
        values[cell] = cell if value is None else value
    return [values[cell] for cell in cells]


def widened(field: Json, values: Sequence[Any]) -> Json:
    """So that it allows these values too, which are of its kind."""
    if "enum" in field:
        new = sorted({value for value in values if value not in field["enum"]}, key=str)
        field = field | {"enum": [*field["enum"], *new]}
    types = _types(field)
    if not types:
        return field
    if None in values:
        types.add("null")
    if any(isinstance(value, float) for value in values):
        types = types - {"integer"} | {"number"}
    if types == _types(field):
        return field
    listed = sorted(types, key=lambda name: name == "null")
    return field | {"type": listed if len(listed) > 1 else listed[0]}


def may_be_empty(field: Json) -> bool:
    if "enum" in field:
        return "" in field["enum"] or None in field["enum"]
    return kind_of(field) == "text" or "null" in _types(field)


def _types(field: Json) -> set[str]:
    types = field.get("type") or [each.get("type", "") for each in field.get("anyOf", ())]
    return {types} if isinstance(types, str) else set(types)


def _is_copied(cells: Sequence[str], inputs: Sequence[str]) -> bool:
    pairs = zip(cells, inputs, strict=True)
    found = [cell.casefold() in text.casefold() for cell, text in pairs if cell]
    return sum(found) >= 0.8 * len(found)


def _are_labels(cells: Sequence[str], inputs: Sequence[str]) -> bool:
    """Short names, of which most are neither figures nor their input's words in another order."""

    def is_derived(cell: str, text: str) -> bool:
        is_reordered = all(word in text.casefold() for word in re.findall(r"\w+", cell.casefold()))
        return is_reordered or any(map(str.isdigit, cell))

    derived = [is_derived(cell, text) for cell, text in zip(cells, inputs, strict=True) if cell]
    are_short = (len(c.split()) <= _LABEL_WORDS and len(c.encode()) <= _LABEL_BYTES for c in cells)
    return all(are_short) and 2 * sum(derived) < len(derived)


def _is_related(cells: Sequence[str], inputs: Sequence[str]) -> bool:
    """Whether the cells often share a word or a number with their rows' inputs."""
    shared = [
        not set(_WORD.findall(cell.casefold())).isdisjoint(_WORD.findall(text.casefold()))
        for cell, text in zip(cells, inputs, strict=True)
        if cell
    ]
    return sum(shared) >= 0.3 * len(shared) or _is_copied(cells, inputs)
