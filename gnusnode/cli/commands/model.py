"""`gnusnode model`: pull, list and remove models."""

import json
from typing import Annotated

import typer

from gnusnode.base.constants import MB
from gnusnode.cli.options import HomeOption, JsonOption
from gnusnode.cli.progress import progress_bars
from gnusnode.cli.terminal import columns
from gnusnode.inference.model.settings import AUTO

app = typer.Typer(help="Manage the cache of models, which all homes share.", no_args_is_help=True)

Name = Annotated[
    str, typer.Argument(help="A known name, hub id or folder; add :PRECISION or :FILE.")
]


@app.command()
def pull(name: Name = AUTO, home: HomeOption = None) -> None:
    """Fetch and convert a model, or check the one in the cache. Prints its file.

    With no name, it is the model that the home last ran, or else the default.
    """
    from gnusnode.base.home import Home
    from gnusnode.inference.model.default import choose_model
    from gnusnode.inference.model.files import cache
    from gnusnode.inference.model.settings import ModelSettings

    name = choose_model(ModelSettings(name=name), Home.find(home)).name
    with progress_bars() as progress:
        path = cache.repair(name, progress)
    typer.echo(path)


@app.command("list")
def list_models(as_json: JsonOption = False) -> None:
    """Show what the cache holds."""
    from gnusnode.inference.model.files import cache

    models = [
        {
            "name": entry.fact("name"),
            "bytes": entry.size_bytes,
            "complete": entry.path.exists(),
            "origin": entry.fact("origin"),
            "sha256": entry.fact("sha256"),
            "path": str(entry.path),
        }
        for entry in cache.entries()
    ]
    if as_json:
        typer.echo(json.dumps(models, indent=2))
    elif not models:
        typer.echo(f"No models in {cache.cache_folder()}. Fetch one with `gnusnode model pull`.")
    else:
        rows = [("Name", "MB", "From")]
        for entry in cache.entries():
            origin = entry.fact("origin") if entry.path.exists() else "interrupted; pull it again"
            rows.append((entry.fact("name"), f"{entry.size_bytes / MB:.0f}", origin))
        typer.echo(columns(rows))


@app.command()
def remove(name: Name) -> None:
    """Delete a model, or an interrupted pull, from the cache."""
    from gnusnode.inference.model.files import cache

    typer.echo(f"Removed {name}, freeing {cache.remove(name) / MB:.0f} MB.")
