"""Build docs/limits.md from scripts/limits.md and the values that the code enforces.

The template names each figure in braces, and never by its module, so that files can move:

    {api.max_tokens}          a setting: shown with its default
    {MAX_MESSAGES}            a constant of any module in the package
    {responses/MAX_BYTES|MB}  one whose name recurs, after a word of its path; with a unit
"""

import functools
import importlib
import re
from collections import defaultdict
from pathlib import Path

from gnusnode.node.config import entries

ROOT = Path(__file__).parents[1]
FIGURE = re.compile(r"\{([^{}|]+)(?:\|([^{}]+))?\}")
ASSIGNMENT = re.compile(r"^([A-Z_][A-Z_0-9, ]*)(?::[^=\n]+)? = ", re.MULTILINE)
UNITS = {"KB": 1e3, "MB": 1e6, "GB": 1e9, "KiB": 2**10, "MiB": 2**20}
UNITS |= {"s": 1, "min": 60, "h": 3600, "days": 86_400}


@functools.cache
def modules_by_constant():
    modules = defaultdict(list)
    for path in ROOT.glob("gnusnode/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for names in ASSIGNMENT.findall(path.read_text()):
            for name in names.split(", "):
                modules[name].append(module)
    return modules


def constant(reference):
    word, _, name = reference.rpartition("/")
    modules = [module for module in modules_by_constant()[name] if word in module]
    if not modules:
        raise LookupError(f"scripts/limits.md names {reference}, which is not in the code.")
    if len(modules) > 1:
        raise LookupError(f"{reference} is in {' and '.join(modules)}. Add a word of its path.")
    return getattr(importlib.import_module(modules[0]), name)


def figure(name, unit=None):
    defaults = {".".join(entry.key): entry.default for entry in entries()}
    if name in defaults:
        return f"`{name}`" + ("" if defaults[name] is None else f" ({defaults[name]:,g})")
    value = constant(name)
    if unit == "%":
        return f"{value:.0%}"
    return f"{value / UNITS[unit]:,g} {unit}" if unit else f"{value:,.10g}"


def fill(line):
    if line.startswith("|"):
        what, limit, _ = FIGURE.sub("", line).strip("|\n").split("|")
        if re.search(r"\d", limit):
            raise ValueError(f"The limit of {what.strip()!r} has a bare number. Name its constant.")
    return FIGURE.sub(lambda match: figure(*match.groups()), line)


def page():
    template = (ROOT / "scripts/limits.md").read_text()
    return "".join(map(fill, template.splitlines(keepends=True)))
