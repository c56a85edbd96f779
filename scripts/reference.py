"""Write the settings' reference, the example configuration and the limits from the code."""

import itertools
import json
import textwrap
from pathlib import Path
from typing import Literal, get_args, get_origin

from gnusnode.config import FORMAT, NAME, entries
from gnusnode.fleet.manifest.allowed import ALLOWED
from scripts import limits_page

ROOT = Path(__file__).parents[1]
MARK = "## Settings\n"


def sections():
    return itertools.groupby(entries(), key=lambda entry: entry.key[:-1])


def allowed(entry):
    low, high = entry.rule.low, entry.rule.high
    if get_origin(entry.kind) is Literal:
        return ", ".join(get_args(entry.kind))
    if low is None:
        return ""
    return f"{low} or more" if high is None else f"{low} to {high}"


def table():
    rows = ["| Key | Default | Values | Manifest | Meaning |", "|---|---|---|---|---|"]
    for entry in entries():
        default = "" if entry.default is None else f"`{json.dumps(entry.default)}`"
        key = ".".join(entry.key)
        cells = f"`{key}`", default, allowed(entry), "yes" * (key in ALLOWED), entry.rule.doc
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


def example():
    lines = [
        "# gnusnode's config.toml. Each line that starts with a bare # shows a default.",
        f"format = {FORMAT}",
    ]
    by_section = {}
    for section, members in sections():
        by_section.setdefault(section, []).extend(members)
    for section, members in by_section.items():
        if section:
            named = any(NAME in entry.key for entry in members)
            lines += ["", f"{'# ' * named}[{'.'.join(section)}]"]
        for entry in members:
            values = allowed(entry) and f" ({allowed(entry)})"
            lines += ["# " + line for line in textwrap.wrap(entry.rule.doc + values, 96)]
            if entry.default is None or NAME in entry.key:
                lines.append(f"# {entry.key[-1]} = ...")
            else:
                lines.append(f"#{entry.key[-1]} = {json.dumps(entry.default)}")
    return "\n".join(lines) + "\n"


def pages():
    manual = ROOT / "docs/configuration.md"
    prose = manual.read_text().partition(MARK)[0]
    return {
        manual: f"{prose}{MARK}\n{table()}",
        ROOT / "deploy/config.example.toml": example(),
        ROOT / "docs/limits.md": limits_page.page(),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
