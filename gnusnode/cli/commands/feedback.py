"""`gnusnode feedback`: get out the examples that this node has kept."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gnusnode.base.constants import DEFAULT_TENANT, Json
from gnusnode.base.home import Home, is_standard_output
from gnusnode.cli.client import Overrides, downloaded
from gnusnode.cli.options import HomeOption, SetOption, TenantOption
from gnusnode.cli.terminal import escape_controls, report_written

if TYPE_CHECKING:
    from gnusnode.teaching.feedback_log import KeptReader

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
    from gnusnode.teaching.feedback_log import KeptReader

    reader = KeptReader()
    lines = kept_lines(Home.find(home), tenant, overrides, reader)
    if first := next(lines, None):
        write_examples(file, chain([first], lines))
        report_written(file, f"Wrote {file}. {reader.totals}")
    else:
        typer.echo(f"Nothing has been kept for {tenant} yet.", err=is_standard_output(file))
    for note in reader.notes():
        typer.echo(escape_controls(note), err=True)
    if reader.unsure:
        report_written(
            file, "To teach from an unsure one, give its line an `answer`, or use --teacher."
        )


def kept_lines(
    home: Home, tenant: str, overrides: Overrides, reader: "KeptReader"
) -> Iterator[Json]:
    with downloaded(home, "feedback/export", {"tenant": tenant}, overrides) as (file, _):
        yield from reader.lines(file, "this node")
