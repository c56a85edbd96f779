"""`gnusnode fleet`: see and change every device from any member."""

import typer

from gnusnode.cli.commands import fleet_status

app = typer.Typer(help="See and change every device from any member.", no_args_is_help=True)
app.command()(fleet_status.status)
