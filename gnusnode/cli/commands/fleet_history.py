"""`gnusnode fleet history`."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gnusnode.cli.options import HomeOption, JsonOption
from gnusnode.cli.terminal import columns, escape_controls
from gnusnode.constants import Json
from gnusnode.home import Home

if TYPE_CHECKING:
    from gnusnode.fleet.manifest.document import Entry, Stage


def history(
    home: HomeOption = None,
    as_json: JsonOption = False,
    # Not needed. It is taken so that a script can pass the same flags to every fleet command.
    operator_key: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Show the latest changes, and what the manifest holds now."""
    from gnusnode.cli.operator import FleetView
    from gnusnode.fleet.manifest import changes

    fleet = FleetView(Home.find(home))
    listed = [
        {"number": each.number, "time": each.time, "change": each.summary, "lost": each.lost}
        | _stage(each.stage)
        for each in changes.history(fleet.heads)
    ]
    entries = [_entry(each) | _stage(each.stage) for each in fleet.entries]
    number = fleet.heads[0].number if fleet.heads else 0
    if as_json:
        typer.echo(json.dumps({"number": number, "history": listed, "entries": entries}, indent=2))
    elif not listed:
        typer.echo("The fleet has no manifest yet. `gnusnode fleet set KEY=VALUE` makes one.")
    else:
        _print_table(("NUMBER", "WHEN", "FOR", "CHANGE"), list(map(_change_row, listed)))
        typer.echo(f"\nManifest {number} holds{':' if entries else ' nothing.'}")
        rows = [(each["key"], _audience(each), each["value"] or "(unset)") for each in entries]
        _print_table(("KEY", "FOR", "VALUE"), rows)


def _entry(entry: "Entry") -> Json:
    if model := entry.model:
        return {"key": entry.key, "value": model.name, "hash": model.file.hash}
    if taught := entry.specialist:
        value = f"v{taught.version}"
        return {"key": f"specialist {taught.name}", "value": value, "hash": taught.file.hash}
    return {"key": entry.key, "value": entry.text}


def _stage(stage: "Stage | None") -> Json:
    return {"percent": (stage and stage.percent) or None, "label": (stage and stage.label) or None}


def _audience(row: Json) -> str:
    return (
        f"{row['percent']}%"
        if row["percent"]
        else f"label {row['label']}"
        if row["label"]
        else "all"
    )


def _change_row(change: Json) -> tuple[str, ...]:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(change["time"]))
    lost = " (lost in a conflict with another change, and not in effect)" * change["lost"]
    return str(change["number"]), when, _audience(change), change["change"] + lost


def _print_table(heading: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    if rows:
        typer.echo(escape_controls(columns([heading, *rows])))
