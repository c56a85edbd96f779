"""Write the commands, the settings, the example configuration and the limits from the code."""

import itertools
import json
import textwrap
from pathlib import Path

from gnusnode.node.config import FORMAT, NAME, entries
from scripts import commands_page, limits_page

ROOT = Path(__file__).parents[1]
MARK = "### Most used\n"
MOST_USED = (
    "model.name",
    "model.threads",
    "model.context",
    "api.port",
    "api.host",
    "tenants.NAME.api_key_file",
    "node.name",
    "swarm.listen",
    "swarm.bootstrap",
    "swarm.key_file",
)


def sections():
    return itertools.groupby(entries(), key=lambda entry: entry.key[:-1])


def allowed(entry):
    low, high = entry.rule.low, entry.rule.high
    if low is None:
        return "" if entry.choices == entry.default else ", ".join(entry.choices)
    return f"≥{low}" if high is None else f"{low}-{high}"


def table(settings):
    rows = ["| Key | Default | Meaning (values) |", "|---|---|---|"]
    for entry in settings:
        default = "" if entry.default in (None, (), "") else f"`{json.dumps(entry.default)}`"
        key = f"`{entry.name}`" + "†" * entry.rule.manifest
        values = allowed(entry) and f" ({allowed(entry)})"
        rows.append(f"| {key} | {default} | {entry.rule.doc}{values} |")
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
    by_name = {entry.name: entry for entry in entries()}
    first = [by_name.pop(name) for name in MOST_USED]
    return {
        manual: f"{prose}{MARK}\n{table(first)}\n### The rest\n\n{table(by_name.values())}",
        ROOT / "deploy/config.example.toml": example(),
        ROOT / "docs/commands.md": commands_page.page(),
        ROOT / "docs/limits.md": limits_page.page(),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
