"""`gnusnode model`: pull, list and remove models."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from gnusnode.constants import MB
from gnusnode.model.progress import Progress
from gnusnode.model.settings import ModelSettings

_DEFAULT = ModelSettings().name

app = typer.Typer(help="Manage the cache of models, which all homes share.", no_args_is_help=True)

Name = Annotated[
    str, typer.Argument(help="A known name, hub id or folder; add :PRECISION or :FILE.")
]


@app.command()
def pull(name: Name = _DEFAULT) -> None:
    """Fetch and convert a model, or check the one in the cache. Prints its file."""
    from gnusnode.model.files import cache

    with progress_bars() as progress:
        path = cache.repair(name, progress)
    typer.echo(path)


@app.command("list")
def list_models(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what the cache holds."""
    from rich.console import Console
    from rich.table import Column, Table

    from gnusnode.model.files import cache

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
        columns = Column("Name", overflow="fold"), Column("MB", justify="right")
        table = Table(*columns, Column("From", overflow="fold"), box=None)
        for entry in cache.entries():
            origin = entry.fact("origin") if entry.path.exists() else "interrupted; pull it again"
            table.add_row(entry.fact("name"), f"{entry.size_bytes / MB:.0f}", origin)
        Console(markup=False, emoji=False).print(table)


@app.command()
def remove(name: Name) -> None:
    """Delete a model, or an interrupted pull, from the cache."""
    from gnusnode.model.files import cache

    typer.echo(f"Removed {name}, freeing {cache.remove(name) / MB:.0f} MB.")


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar on a terminal for the stage in progress; elsewhere, a line as each stage starts."""
    from rich import progress as rich
    from rich.console import Console

    console = Console(stderr=True, markup=False)
    bars = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,  # a benchmark shares the CPU with its bar
        redirect_stdout=False,
    )
    running: dict[str, rich.TaskID] = {}

    def show(stage: str, done: int, total: int) -> None:
        if stage not in running:
            while running:
                bars.remove_task(running.popitem()[1])
            running[stage] = bars.add_task(stage, total=total, completed=done)
            if console.is_terminal:
                bars.start()
            else:
                console.print(stage, highlight=False, soft_wrap=True)
        bars.update(running[stage], completed=done)
        if done >= total and bars.live.is_started:
            bars.stop()  # the caller may go on for hours, and log

    try:
        yield show
    finally:
        if bars.live.is_started:
            bars.stop()
