"""Build docs/limits.md from the rows in scripts/limits/ and the values that the code enforces.

A row's `limit` names its figures in braces, in one of three ways:

    {api.max_tokens}                         a setting: shown with its default
    {api.http.middleware.MAX_BODY_BYTES|MB}  a constant under `gnusnode`, with an optional unit
    {model/kernels/c/plan.h:MAX_STAGES}      a member of an enum in a C header
"""

import pkgutil
import re
import tomllib
from pathlib import Path

from gnusnode.config import entries

ROOT = Path(__file__).parents[1]
INTRODUCTION = """\
# Limits

Everything in a node has a budget. Those with a key are [settings](configuration.md), shown with
their defaults. `python -m scripts.reference` writes this page from the code.
"""
FIGURE = re.compile(r"\{([^{}|]+)(?:\|([^{}]+))?\}")
UNITS = {"KB": 1e3, "MB": 1e6, "GB": 1e9, "KiB": 2**10, "MiB": 2**20}
UNITS |= {"s": 1, "min": 60, "h": 3600, "days": 86_400}


def constant(name):
    if ".h:" in name:
        header, member = name.split(":")
        [value] = re.findall(rf"\b{member} = (\d+)", (ROOT / "gnusnode" / header).read_text())
        return int(value)
    return pkgutil.resolve_name(f"gnusnode.{name}")


def figure(name, unit=None):
    defaults = {".".join(entry.key): entry.default for entry in entries()}
    if name in defaults:
        return f"`{name}`" + ("" if defaults[name] is None else f" ({defaults[name]:,g})")
    try:
        value = constant(name)
    except (ImportError, AttributeError, OSError, ValueError):
        raise LookupError(f"scripts/limits names {name}, which is not in the code.") from None
    if unit == "%":
        return f"{value:.0%}"
    if unit == "count":
        return str(len(value))
    return f"{value / UNITS[unit]:,g} {unit}" if unit else f"{value:,.10g}"


def row(what, limit, beyond):
    if re.search(r"\d", FIGURE.sub("", limit)):
        raise ValueError(f"The limit of {what!r} has a bare number. Name its constant instead.")
    cells = (FIGURE.sub(lambda match: figure(*match.groups()), c) for c in (what, limit, beyond))
    return f"| {' | '.join(cells)} |\n"


def section(path):
    part = tomllib.loads(path.read_text())
    heading = f"\n## {part['title']}\n\n| What | Limit | Beyond it |\n|---|---|---|\n"
    return heading + "".join(row(**each) for each in part["row"])


def page():
    return INTRODUCTION + "".join(map(section, sorted(ROOT.glob("scripts/limits/*.toml"))))
