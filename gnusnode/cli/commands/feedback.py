"""`gnusnode feedback`: get out the examples that this node has kept."""

from pathlib import Path
from typing import Annotated

import typer

from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.home import Home
from gnusnode.cli.client import call
from gnusnode.cli.options import HomeOption, SetOption, TenantOption
from gnusnode.cli.terminal import report_written

app = typer.Typer(help="Corrections and unsure answers that this node keeps.", no_args_is_help=True)


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="A new file, of JSON Lines.")],
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Write a tenant's kept examples to a file for `gnusnode teach`."""
    from gnusnode.teaching.examples.files import write_examples

    lines = call(Home.find(home), "feedback/export", {"tenant": tenant}, overrides)["lines"]
    if not lines:
        typer.echo(f"Nothing has been kept for {tenant} yet.")
        return
    write_examples(file, lines)
    unsure = sum("answer" not in line for line in lines)
    report_written(
        file, f"Wrote {file}. Corrections: {len(lines) - unsure:,}. Unsure answers: {unsure:,}."
    )
    if unsure:
        report_written(
            file, "To teach from an unsure one, give its line an `answer`, or use --teacher."
        )
