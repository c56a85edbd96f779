"""`gnusnode feedback`: get out the examples that this node has kept."""

from pathlib import Path
from typing import Annotated

import typer

from gnusnode.cli.client import NoNode, call, refuse_if_service_stopped
from gnusnode.cli.options import HomeOption, SetOption
from gnusnode.constants import DEFAULT_TENANT, Json
from gnusnode.home import Home

app = typer.Typer(help="Corrections and unsure answers that this node keeps.", no_args_is_help=True)


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="A new file, of JSON Lines.")],
    tenant: Annotated[str, typer.Option(help="Whose examples.")] = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Write a tenant's kept examples to a file for `gnusnode teach`."""
    from gnusnode.examples.files import write_examples

    lines = _export(Home.find(home), overrides or [], {"tenant": tenant})["lines"]
    if not lines:
        typer.echo(f"Nothing has been kept for {tenant} yet.")
        return
    write_examples(file, lines)
    unsure = sum("answer" not in line for line in lines)
    typer.echo(f"Wrote {file}. Corrections: {len(lines) - unsure:,}. Unsure answers: {unsure:,}.")
    if unsure:
        typer.echo("To teach from an unsure one, give its line an `answer`, or use --teacher.")


def _export(home: Home, overrides: list[str], arguments: Json) -> Json:
    try:
        return call(home, "feedback/export", arguments)
    except NoNode:
        refuse_if_service_stopped(home)
        import trio

        from gnusnode.admin.feedback import feedback_controls
        from gnusnode.config import load_config
        from gnusnode.feedback.store import FeedbackStore

    with home.lock():
        store = FeedbackStore(home, load_config(home, overrides).tenants)
        return trio.run(feedback_controls(store)["feedback/export"], arguments)
