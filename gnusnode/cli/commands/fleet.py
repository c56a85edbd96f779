"""`gnusnode fleet`: see and change every device from any member."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gnusnode.base.constants import DEFAULT_TENANT, Json
from gnusnode.base.home import Home
from gnusnode.cli.commands import fleet_status, fleet_teach
from gnusnode.cli.options import (
    HomeOption,
    JsonOption,
    LabelOption,
    OperatorKeyOption,
    PercentOption,
)
from gnusnode.cli.terminal import columns, escape_controls

if TYPE_CHECKING:
    from gnusnode.cli.manifest_editor import ManifestEditor
    from gnusnode.fleet.manifest.document import Entry, Stage

app = typer.Typer(help="See and change every device from any member.", no_args_is_help=True)
app.command()(fleet_status.status)
app.command()(fleet_status.forget)
app.command()(fleet_teach.teach)
app.command()(fleet_teach.examples)


@app.command("set")
def set_(
    settings: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...")],
    operator_key: OperatorKeyOption = None,
    percent: PercentOption = None,
    label: LabelOption = None,
    home: HomeOption = None,
) -> None:
    """Change settings on every device that does not set them itself."""
    _editor(home, operator_key, percent, label).set(settings)


@app.command()
def unset(
    keys: Annotated[list[str], typer.Argument(metavar="KEY...")],
    operator_key: OperatorKeyOption = None,
    percent: PercentOption = None,
    label: LabelOption = None,
    home: HomeOption = None,
) -> None:
    """Take settings out of the manifest. `model.name` takes the model out."""
    _editor(home, operator_key, percent, label).unset(keys)


@app.command()
def model(
    name: Annotated[str, typer.Argument(metavar="NAME|FILE")],
    operator_key: OperatorKeyOption = None,
    percent: PercentOption = None,
    label: LabelOption = None,
    home: HomeOption = None,
) -> None:
    """Have the devices run a model, which they fetch from each other."""
    _editor(home, operator_key, percent, label).model(name)


@app.command()
def publish(
    specialist: Annotated[str, typer.Argument(help="One that this node serves, or a file of one.")],
    operator_key: OperatorKeyOption = None,
    percent: PercentOption = None,
    label: LabelOption = None,
    tenant: Annotated[str, typer.Option(help="Whose specialist.")] = DEFAULT_TENANT,
    remove: Annotated[bool, typer.Option("--remove", help="Take it off the devices.")] = False,
    home: HomeOption = None,
) -> None:
    """Give a specialist to every device that holds its tenant's key."""
    editor = _editor(home, operator_key, percent, label)
    (editor.withdraw if remove else editor.publish)(specialist, tenant)


@app.command()
def rollback(
    operator_key: OperatorKeyOption = None,
    to: Annotated[
        int | None, typer.Option(metavar="NUMBER", help="Undo every change after this manifest.")
    ] = None,
    home: HomeOption = None,
) -> None:
    """Undo the last change, with all of its stages. A second rollback undoes the first."""
    _editor(home, operator_key).roll_back(to)


def _editor(
    home: Path | None, key: Path | None, percent: int | None = None, label: str | None = None
) -> "ManifestEditor":
    from gnusnode.cli.manifest_editor import ManifestEditor
    from gnusnode.cli.operator import Operator

    return ManifestEditor(Operator(Home.find(home), key, to_change=True), percent, label)


@app.command()
def history(
    home: HomeOption = None,
    as_json: JsonOption = False,
    # Not needed. It is taken so that a script can pass the same flags to every fleet command.
    operator_key: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Show the latest changes, and what the manifest holds now."""
    from gnusnode.cli.operator import FleetView

    fleet = FleetView(Home.find(home))
    listed = [
        {"number": each.number, "time": each.time, "change": each.summary, "lost": each.lost}
        | _stage(each.stage)
        for each in (fleet.manifest.history if fleet.manifest else ())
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
        if any("hash" in each for each in entries):
            typer.echo(f"\n{escape_controls(fleet.handover())}")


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
    if row["percent"]:
        return f"{row['percent']}%"
    return f"label {row['label']}" if row["label"] else "all"


def _change_row(change: Json) -> tuple[str, ...]:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(change["time"]))
    lost = " (lost in a conflict with another change, and not in effect)" * change["lost"]
    return str(change["number"]), when, _audience(change), change["change"] + lost


def _print_table(heading: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    if rows:
        typer.echo(escape_controls(columns([heading, *rows])))
